/* Closes endpoints and MRs while their peers make no calls, and reads error entries. */
#include "fabric.h"

#include <sys/mman.h>

/* More than staging holds, so a transfer needs many calls on both sides. */
enum { HUGE_BYTES = 32 << 20 };

static char *map_buffer(int value) {
  char *buffer = mmap(NULL, HUGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert(buffer != MAP_FAILED);
  return memset(buffer, value, HUGE_BYTES);
}

/* Any later access by the provider is a segmentation fault. */
static void revoke_buffer(char *buffer) { CHECK_OK(mprotect(buffer, HUGE_BYTES, PROT_NONE)); }

/* Polls until a message from `sender` has arrived, so `receiver` has handled all earlier ones. */
static void synchronize_endpoints(EndpointStack *sender, EndpointStack *receiver) {
  struct fi_cq_tagged_entry entry;
  CHECK_OK(fi_trecv(receiver->ep, NULL, 0, NULL, PEER, 99, 0, CONTEXT(99)));
  CHECK_OK(fi_tinject(sender->ep, NULL, 0, PEER, 99));
  assert(fi_cq_sread(receiver->cq, &entry, 1, NULL, -1) == 1 && entry.op_context == CONTEXT(99));
}

/* Every kind of operation is outstanding, and the peer is a stopped process. */
static void test_stopped_peer(char **sockets) {
  int pipe_fds[2], status;
  char name[FI_NAME_MAX];
  open_fabric(sockets[0], fi_allocinfo());
  CHECK_OK(pipe(pipe_fds));
  pid_t child = fork();
  if (child == 0) {
    struct fid_mr *region;
    open_stack(&second, sockets[1], FI_AV_TABLE);
    CHECK_OK(
        fi_mr_reg(second.domain, recv_buffer, LARGE_BYTES, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    assert(write(pipe_fds[1], second.name, sizeof name) == sizeof name);
    raise(SIGSTOP);
    _exit(0);
  }
  assert(read(pipe_fds[0], name, sizeof name) == sizeof name);
  assert(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
  open_stack(&first, sockets[0], FI_AV_TABLE);
  assert(insert_address(&first, name) == PEER);
  char *buffer = map_buffer(1);
  CHECK_OK(fi_tsend(first.ep, buffer, HUGE_BYTES, NULL, PEER, 0, CONTEXT(1)));
  CHECK_OK(fi_tsendmsg(first.ep, build_message(buffer, 8, 0, 2), FI_MATCH_COMPLETE));
  CHECK_OK(fi_write(first.ep, buffer, LARGE_BYTES, NULL, PEER, 0, 0, CONTEXT(3)));
  CHECK_OK(fi_read(first.ep, buffer, LARGE_BYTES, NULL, PEER, 0, 0, CONTEXT(4)));
  CHECK_OK(fi_fetch_atomic(first.ep, send_buffer, 1, NULL, buffer, NULL, PEER, 0, 0, FI_UINT64, FI_SUM, CONTEXT(5)));
  CHECK_OK(fi_inject_write(first.ep, buffer, 8, PEER, 0, 0));
  for (int i = 0; i < 5000; i++) CHECK_OK(fi_tsend(first.ep, buffer, 4096, NULL, PEER, 0, CONTEXT(6)));
  close_stack(&first);
  revoke_buffer(buffer);
  kill(child, SIGCONT);
  assert(waitpid(child, NULL, 0) == child);
}

/* The sender closes and exits before the receiver's first call, with all queues between them full. */
static void test_completed_sends(char **sockets) {
  int pipe_fds[2], status, sent_count = 0, payload[1024];
  open_fabric(sockets[0], fi_allocinfo());
  open_stack(&second, sockets[1], FI_AV_TABLE);
  CHECK_OK(pipe(pipe_fds));
  pid_t child = fork();
  if (child == 0) {
    open_stack(&first, sockets[0], FI_AV_TABLE);
    assert(insert_address(&first, second.name) == PEER);
    char *buffer = map_buffer(1);
    CHECK_OK(fi_tsend(first.ep, buffer, HUGE_BYTES, NULL, PEER, 1, CONTEXT(1)));
    for (int retry_count = 0; retry_count < 200;) {
      payload[0] = sent_count;
      if (fi_tinject(first.ep, payload, sizeof payload, PEER, 0) == 0)
        sent_count++;
      else
        retry_count++, usleep(1000);
    }
    CHECK_OK(fi_tsend(first.ep, buffer, 4096, NULL, PEER, 2, CONTEXT(2)));
    close_stack(&first);
    revoke_buffer(buffer);
    assert(write(pipe_fds[1], &sent_count, sizeof sent_count) == sizeof sent_count);
    exit(0);
  }
  assert(read(pipe_fds[0], &sent_count, sizeof sent_count) == sizeof sent_count && sent_count > 0);
  for (int i = 0; i < sent_count; i++) {
    CHECK_OK(fi_trecv(second.ep, payload, sizeof payload, NULL, FI_ADDR_UNSPEC, 0, 0, CONTEXT(1)));
    expect_completion(&second, 1, 0);
    assert(payload[0] == i);
  }
  /* The large send was discarded, which the receive that matches it must learn. */
  CHECK_OK(fi_trecv(second.ep, map_buffer(0), HUGE_BYTES, NULL, FI_ADDR_UNSPEC, 1, 0, CONTEXT(2)));
  expect_completion(&second, 2, FI_ESHUTDOWN);
  close_stack(&second);
  assert(waitpid(child, &status, 0) == child && status == 0);
}

/* The receiver closes in the middle of a message whose sender has stopped polling. */
static void test_partial_receive(char **sockets) {
  open_fabric(sockets[0], fi_allocinfo());
  open_pair(sockets);
  char *buffer = map_buffer(0);
  CHECK_OK(fi_trecv(second.ep, buffer, HUGE_BYTES, NULL, PEER, 0, 0, CONTEXT(1)));
  CHECK_OK(fi_tsend(first.ep, map_buffer(1), HUGE_BYTES, NULL, PEER, 0, CONTEXT(2)));
  synchronize_endpoints(&first, &second);
  synchronize_endpoints(&second, &first);
  close_stack(&second);
  revoke_buffer(buffer);
  expect_completion(&first, 2, FI_ESHUTDOWN);
  close_stack(&first);
}

/* An MR closes in the middle of a read and a write whose initiator has stopped polling. */
static void test_mr_close(char **sockets) {
  struct fid_mr *region;
  struct fi_cq_err_entry entry = {0};
  open_fabric(sockets[0], fi_allocinfo());
  open_pair(sockets);
  char *window = map_buffer(7), *copy = map_buffer(0);
  CHECK_OK(fi_mr_reg(second.domain, window, HUGE_BYTES, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
  CHECK_OK(fi_read(first.ep, copy, HUGE_BYTES / 2, NULL, PEER, 0, 0, CONTEXT(1)));
  CHECK_OK(fi_write(first.ep, map_buffer(1), HUGE_BYTES / 2, NULL, PEER, HUGE_BYTES / 2, 0, CONTEXT(2)));
  synchronize_endpoints(&first, &second);
  CHECK_OK(fi_close(&region->fid));
  revoke_buffer(window);
  while (fi_cntr_read(first.counter) < 2 || fi_cntr_readerr(first.counter) < 1) fi_cq_read(second.cq, NULL, 0);
  assert(fi_cq_readerr(first.cq, &entry, 0) == 1 && entry.op_context == CONTEXT(2) && entry.err == FI_EACCES);
  expect_completion(&first, 1, 0);
  for (int i = 0; i < HUGE_BYTES / 2; i++) assert(copy[i] == 7);
  close_stack(&first);
  close_stack(&second);
}

static void read_cancellation(struct fi_cq_err_entry *entry) {
  CHECK_OK(fi_trecv(first.ep, recv_buffer, 8, NULL, FI_ADDR_UNSPEC, 0, 0, CONTEXT(1)));
  CHECK_OK(fi_cancel(&first.ep->fid, CONTEXT(1)));
  assert(fi_cq_readerr(first.cq, entry, 0) == 1 && entry->err == FI_ECANCELED);
  assert(strstr(fi_cq_strerror(first.cq, entry->prov_errno, entry->err_data, NULL, 0), "cancelled"));
}

static void test_error_data(char **sockets) {
  struct fi_cq_err_entry entry;
  open_fabric(sockets[0], fi_allocinfo());
  open_stack(&first, sockets[0], FI_AV_TABLE);
  read_cancellation(memset(&entry, 0x55, sizeof entry));
  assert(entry.err_data == CONTEXT(0x5555555555555555) && entry.err_data_size == 0);
  read_cancellation(&entry);
  assert(strstr(entry.err_data, "cancelled") && entry.err_data_size == strlen(entry.err_data) + 1);
  close_stack(&first);

  /* Before version 1.5 the structure ends with err_data. */
  info->fabric_attr->api_version = FI_VERSION(1, 4);
  CHECK_OK(fi_fabric(info->fabric_attr, &fabric, NULL));
  open_stack(&first, sockets[0], FI_AV_TABLE);
  read_cancellation(memset(&entry, 0x55, sizeof entry));
  assert(strstr(entry.err_data, "cancelled") && entry.err_data_size == 0x5555555555555555);
  close_stack(&first);
}

int main(int argc, char **argv) {
  return run_case(argc, argv,
                  (TestCase[]){{"stopped_peer", test_stopped_peer},
                               {"completed_sends", test_completed_sends},
                               {"partial_receive", test_partial_receive},
                               {"mr_close", test_mr_close},
                               {"error_data", test_error_data},
                               {0}});
}
