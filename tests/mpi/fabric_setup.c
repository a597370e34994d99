/* Checks fi_getinfo's versions and addresses, and the rules for enabling and closing objects. */
#include <arpa/inet.h>

#include "fabric.h"

static void test_versions(char **sockets) {
  setenv("TRUNKLINE_SOCKET", sockets[0], 1);
  const uint32_t versions[] = {0, FI_VERSION(1, 0), FI_VERSION(1, 4), FI_VERSION(1, 5)};
  for (int i = 0; i < 4; i++) {
    CHECK_OK(fi_getinfo(versions[i], NULL, NULL, 0, NULL, &info));
    assert(info->domain_attr->mr_mode == (i < 3 ? FI_MR_SCALABLE : 0));
    assert(info->src_addr && info->src_addrlen == FI_NAME_MAX && !info->dest_addr);
    assert(info->addr_format & FI_PROV_SPECIFIC && info->domain_attr->av_type == FI_AV_UNSPEC);
    struct fi_info *result;
    CHECK_OK(fi_getinfo(versions[i], NULL, NULL, 0, info, &result));
  }
}

static void test_objects(char **sockets) {
  struct fid_ep *endpoint;
  struct fid_mr *region;
  struct fid_domain *domain;
  struct fi_info *hints = fi_allocinfo();
  hints->caps = FI_MSG | FI_RMA;
  open_fabric(sockets[0], hints);
  open_stack(&first, sockets[0], FI_AV_TABLE);
  CHECK_OK(fi_endpoint(first.domain, info, &endpoint, NULL));
  CHECK_OK(fi_ep_bind(endpoint, &first.av->fid, 0));
  assert(fi_enable(endpoint) == -FI_ENOCQ);
  CHECK_OK(fi_ep_bind(endpoint, &first.cq->fid, FI_SEND));
  assert(fi_enable(endpoint) == -FI_ENOCQ);
  CHECK_OK(fi_ep_bind(endpoint, &first.cq->fid, FI_RECV));
  /* Programs bind these flags whether or not they have requested FI_RMA_EVENT. */
  CHECK_OK(fi_ep_bind(endpoint, &first.counter->fid, FI_REMOTE_READ | FI_REMOTE_WRITE));
  CHECK_OK(fi_enable(endpoint));
  CHECK_OK(fi_close(&endpoint->fid));
  assert(fi_close(&first.domain->fid) == -FI_EBUSY);
  close_stack(&first);

  CHECK_OK(fi_domain(fabric, info, &domain, NULL));
  struct fi_mr_attr attributes = {.mr_iov = &(struct iovec){recv_buffer, 8}, .iov_count = 1, .access = FI_SEND, .iface = FI_HMEM_CUDA};
  assert(fi_mr_regattr(domain, &attributes, 0, &region) == -FI_ENOSYS);
  attributes.iface = FI_HMEM_SYSTEM;
  CHECK_OK(fi_mr_regattr(domain, &attributes, 0, &region));
  assert(fi_close(&domain->fid) == -FI_EBUSY && fi_close(&fabric->fid) == -FI_EBUSY);
  CHECK_OK(fi_close(&region->fid));
  CHECK_OK(fi_close(&domain->fid));
  CHECK_OK(fi_close(&fabric->fid));
}

static void *answer_with_zeros(void *listener) {
  int stream = accept(*(int *)listener, NULL, NULL);
  assert(write(stream, (char[FI_NAME_MAX]){0}, FI_NAME_MAX) == FI_NAME_MAX);
  return NULL;
}

/* The test has its own network namespace, so these ports are free. */
static void test_names(char **sockets) {
  struct fi_info *client_info, *unused_info;
  struct fid_ep *duplicate;
  fi_addr_t address;
  char text[100];
  open_fabric(sockets[0], fi_allocinfo());
  assert(fi_getinfo(fi_version(), "127.0.0.1", "65536", 0, NULL, &unused_info) == -FI_ENODATA);
  assert(fi_getinfo(fi_version(), "localhost", "4000", FI_NUMERICHOST, NULL, &unused_info) == -FI_ENODATA);
  CHECK_OK(fi_getinfo(fi_version(), "localhost", "4000", 0, info, &client_info));
  open_stack(&first, sockets[0], FI_AV_TABLE);
  assert(!strcmp(fi_av_straddr(first.av, client_info->dest_addr, text, &(size_t){sizeof text}), "127.0.0.1:4000"));
  assert(fi_av_insert(first.av, client_info->src_addr, 1, &address, 0, NULL) == 0);
  CHECK_OK(fi_getinfo(fi_version(), "127.0.0.1", "4000", FI_SOURCE, client_info, &info));
  /* The second server reuses the port of the first. */
  for (int round = 0; round < 2; round++) {
    open_stack(&second, sockets[1], FI_AV_TABLE);
    assert(fi_endpoint(second.domain, info, &duplicate, NULL) == -FI_EADDRINUSE);
    if (round == 0) address = insert_address(&first, client_info->dest_addr);
    else assert(fi_av_insertsvc(first.av, "127.0.0.1", "4000", &address, 0, NULL) == 1);
    CHECK_OK(fi_recv(second.ep, recv_buffer, 8, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
    CHECK_OK(fi_inject(first.ep, send_buffer, 8, address));
    assert(expect_completion(&second, 1, 0).len == 8);
    close_stack(&second);
  }

  int code, listener = socket(AF_INET, SOCK_STREAM, 0);
  struct sockaddr_in port = {AF_INET, htons(4001), {htonl(INADDR_LOOPBACK)}};
  pthread_t thread;
  CHECK_OK(bind(listener, (struct sockaddr *)&port, sizeof port));
  CHECK_OK(listen(listener, 1));
  CHECK_OK(pthread_create(&thread, NULL, answer_with_zeros, &listener));
  assert(fi_av_insertsvc(first.av, "127.0.0.1", "4001", &address, FI_SYNC_ERR, &code) == 0);
  assert(code == FI_EADDRNOTAVAIL && address == FI_ADDR_NOTAVAIL);
}

int main(int argc, char **argv) {
  return run_case(argc, argv, (TestCase[]){{"versions", test_versions}, {"objects", test_objects}, {"names", test_names}, {0}});
}
