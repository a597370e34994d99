/* Checks the provider through libfabric's own interface.
 *
 *   fabric SOCKET SOCKET         the services of two endpoints in this process; they may be the same
 *   fabric SOCKET SOCKET lost    waits for the second service to end, and none to return
 */
#include "fabric.h"

static void test_hints(void) {
  struct fi_info *hints, *result;
#define CHECK_REJECTED(field, value) \
  hints = fi_allocinfo(), hints->field = value, assert(get_info(hints, &result) == -FI_ENODATA)
  CHECK_REJECTED(caps, FI_MSG | FI_MULTICAST);
  CHECK_REJECTED(ep_attr->type, FI_EP_MSG);
  CHECK_REJECTED(tx_attr->iov_limit, 5);
  CHECK_REJECTED(tx_attr->inject_size, 8193);
  CHECK_REJECTED(tx_attr->msg_order, FI_ORDER_RAW);
  CHECK_REJECTED(domain_attr->cq_data_size, 9);
  CHECK_REJECTED(addr_format, FI_SOCKADDR_IN);
  hints = fi_allocinfo();
  hints->caps = FI_TAGGED;
  hints->tx_attr->inject_size = 8192;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->av_type = FI_AV_MAP;
  CHECK_OK(get_info(hints, &result));
  assert(result->caps == (FI_TAGGED | FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM));
  assert(result->domain_attr->threading == FI_THREAD_DOMAIN && result->domain_attr->av_type == FI_AV_MAP);
  assert(result->ep_attr->mem_tag_format >> 63 && result->ep_attr->max_msg_size > 1ULL << 32);
  assert(result->tx_attr->inject_size == 8192 && info->tx_attr->inject_size == 4096);
  fi_freeinfo(result);
}

static void test_matching(void) {
  CHECK_OK(fi_trecv(second.ep, recv_buffer, 8, NULL, SELF, 0, ~0ULL, CONTEXT(1)));
  CHECK_OK(fi_recv(second.ep, recv_buffer, 8, NULL, FI_ADDR_UNSPEC, CONTEXT(2)));
  CHECK_OK(fi_trecv(second.ep, recv_buffer, LARGE_BYTES, NULL, PEER, 1ULL << 63, 0xff, CONTEXT(3)));
  CHECK_OK(fi_tsenddata(first.ep, send_buffer, LARGE_BYTES, NULL, ~0ULL, PEER, 1ULL << 63 | 7, CONTEXT(4)));
  struct fi_cq_err_entry entry = expect_completion(&second, 3, 0);
  assert(entry.flags == (FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA) && entry.data == ~0ULL);
  assert(entry.tag == (1ULL << 63 | 7) && entry.len == LARGE_BYTES && !memcmp(recv_buffer, send_buffer, LARGE_BYTES));
  assert(expect_completion(&first, 4, 0).flags == (FI_TAGGED | FI_SEND));
  CHECK_OK(fi_send(first.ep, send_buffer, 20, NULL, PEER, CONTEXT(5)));
  entry = expect_completion(&second, 2, FI_ETRUNC);
  assert(entry.len == 8 && entry.olen == 12);
  expect_completion(&first, 5, 0);
  CHECK_OK(fi_cancel(&second.ep->fid, CONTEXT(1)));
  expect_completion(&second, 1, FI_ECANCELED);
  assert(fi_tinject(first.ep, send_buffer, 8193, PEER, 0) == -FI_EMSGSIZE);
  assert(fi_tsend(first.ep, send_buffer, 1, NULL, 99, 0, NULL) == -FI_EINVAL);
}

static void test_peek(void) {
  CHECK_OK(fi_trecvmsg(second.ep, build_message(NULL, 0, 5, 1), FI_PEEK | FI_COMPLETION));
  expect_completion(&second, 1, FI_ENOMSG);
  uint64_t sent_count = fi_cntr_read(first.counter);
  CHECK_OK(fi_tsendmsg(first.ep, build_message(send_buffer, LARGE_BYTES, 5, 2), 0));
  CHECK_OK(fi_tsendmsg(first.ep, build_message(send_buffer, 10, 5, 3), FI_MATCH_COMPLETE | FI_COMPLETION));
  CHECK_OK(fi_tsendmsg(first.ep, build_message(send_buffer, 0, 6, 4), FI_DELIVERY_COMPLETE | FI_COMPLETION));
  expect_completion(&first, 4, 0);
  expect_no_completion(&first);
  CHECK_OK(fi_trecvmsg(second.ep, build_message(NULL, 0, 5, 5), FI_PEEK | FI_CLAIM | FI_COMPLETION));
  assert(expect_completion(&second, 5, 0).len == LARGE_BYTES);
  CHECK_OK(fi_trecvmsg(second.ep, build_message(NULL, 0, 5, 6), FI_PEEK | FI_DISCARD | FI_COMPLETION));
  assert(expect_completion(&second, 6, 0).len == 10);
  expect_completion(&first, 3, 0);
  CHECK_OK(fi_trecvmsg(second.ep, build_message(memset(recv_buffer, 0, LARGE_BYTES), LARGE_BYTES, 0, 5),
                       FI_CLAIM | FI_COMPLETION));
  assert(expect_completion(&second, 5, 0).len == LARGE_BYTES && !memcmp(recv_buffer, send_buffer, LARGE_BYTES));
  CHECK_OK(fi_cntr_wait(first.counter, sent_count + 3, -1));
  assert(fi_cntr_wait(first.counter, sent_count + 4, 1) == -FI_ETIMEDOUT);
  expect_no_completion(&first);
}

static void test_multi_receive(void) {
  CHECK_OK(fi_setopt(&second.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){30}, sizeof(size_t)));
  for (int i = 0; i < 2; i++) {
    struct fi_msg buffer = {&(struct iovec){recv_buffer + 100 * i, 100}, NULL, 1, FI_ADDR_UNSPEC, CONTEXT(i + 1)};
    CHECK_OK(fi_recvmsg(second.ep, &buffer, FI_MULTI_RECV | FI_COMPLETION));
  }
  for (int i = 0; i < 5; i++) CHECK_OK(fi_inject(first.ep, send_buffer + i, 25, PEER));
  for (int i = 0; i < 5; i++) {
    struct fi_cq_err_entry entry = expect_completion(&second, i / 3 + 1, 0);
    assert(entry.buf == recv_buffer + i / 3 * 100 + i % 3 * 25 && !memcmp(entry.buf, send_buffer + i, 25));
    assert(!!(entry.flags & FI_MULTI_RECV) == (i == 2));
  }
  CHECK_OK(fi_cancel(&second.ep->fid, CONTEXT(2)));
  assert(expect_completion(&second, 2, FI_ECANCELED).flags & FI_MULTI_RECV);
}

/* Injects until FI_EAGAIN, and continues while the receiver drains the messages. */
static void test_backpressure(void) {
  int sent_count = 0, received_count = 0;
  while (fi_tinject(first.ep, &sent_count, sizeof sent_count, PEER, 9) == 0) sent_count++;
  for (int value, total_count = sent_count + 1000; received_count < total_count;) {
    while (sent_count < total_count && fi_tinject(first.ep, &sent_count, sizeof sent_count, PEER, 9) == 0) sent_count++;
    if (received_count == sent_count) continue;
    CHECK_OK(fi_trecv(second.ep, &value, sizeof value, NULL, PEER, 9, 0, CONTEXT(1)));
    expect_completion(&second, 1, 0);
    assert(value == received_count++);
  }
}

static void *read_until_signaled(void *unused) {
  struct fi_cq_tagged_entry entry;
  assert(fi_cq_sread(second.cq, &entry, 1, NULL, -1) == 1 && entry.op_context == CONTEXT(1));
  CHECK_OK(fi_tinject(second.ep, NULL, 0, PEER, 2));
  assert(fi_cq_sread(second.cq, &entry, 1, NULL, -1) == -FI_EAGAIN);
  return unused;
}

static void test_blocking_read(void) {
  pthread_t reader;
  struct fi_cq_tagged_entry entry;
  CHECK_OK(pthread_create(&reader, NULL, read_until_signaled, NULL));
  usleep(20000);
  CHECK_OK(fi_trecv(second.ep, NULL, 0, NULL, PEER, 1, 0, CONTEXT(1)));
  CHECK_OK(fi_trecv(first.ep, NULL, 0, NULL, PEER, 2, 0, CONTEXT(2)));
  CHECK_OK(fi_tinject(first.ep, NULL, 0, PEER, 1));
  assert(fi_cq_sread(first.cq, &entry, 1, NULL, -1) == 1);
  CHECK_OK(fi_cq_signal(second.cq));
  CHECK_OK(pthread_join(reader, NULL));
}

/* The target makes no call until its MR closes. */
static void test_rma(void) {
  static uint64_t words[LARGE_BYTES / 8 + 1];
  struct fid_mr *region, *duplicate;
  uint64_t success_count = fi_cntr_read(first.counter), error_count = fi_cntr_readerr(first.counter);
  uint64_t previous, access = FI_REMOTE_READ | FI_REMOTE_WRITE;
  CHECK_OK(fi_mr_reg(second.domain, words, sizeof words, access, 0, 0, 0, &region, NULL));
  assert(fi_mr_reg(second.domain, recv_buffer, 8, access, 0, 0, 0, &duplicate, NULL) == -FI_ENOKEY);
  CHECK_OK(fi_write(first.ep, send_buffer, LARGE_BYTES, NULL, PEER, 8, 0, CONTEXT(1)));
  CHECK_OK(fi_inject_writedata(first.ep, &(uint64_t){40}, 8, 77, PEER, 0, 0));
  CHECK_OK(fi_cntr_wait(first.counter, success_count + 2, -1));
  assert(expect_completion(&first, 1, 0).flags == (FI_RMA | FI_WRITE) && !memcmp(words + 1, send_buffer, LARGE_BYTES));
  struct fi_cq_err_entry entry = expect_completion(&second, 0, 0);
  assert(entry.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && entry.data == 77);
  CHECK_OK(fi_read(first.ep, memset(recv_buffer, 0, LARGE_BYTES), LARGE_BYTES, NULL, PEER, 8, 0, CONTEXT(2)));
  expect_completion(&first, 2, 0);
  assert(!memcmp(recv_buffer, send_buffer, LARGE_BYTES));
  CHECK_OK(fi_inject_atomic(first.ep, &(uint64_t){2}, 1, PEER, 0, 0, FI_UINT64, FI_SUM));
  CHECK_OK(fi_compare_atomic(first.ep, &(uint64_t){5}, 1, NULL, &(uint64_t){42}, NULL, &previous, NULL, PEER, 0, 0,
                             FI_UINT64, FI_CSWAP, CONTEXT(3)));
  expect_completion(&first, 3, 0);
  assert(previous == 42 && words[0] == 5);
  size_t count;
  assert(fi_atomicvalid(first.ep, FI_DOUBLE, FI_BOR, &count) == -FI_EOPNOTSUPP);
  CHECK_OK(fi_write(first.ep, send_buffer, 16, NULL, PEER, sizeof words - 8, 0, CONTEXT(4)));
  expect_completion(&first, 4, FI_EACCES);
  CHECK_OK(fi_close(&region->fid));
  CHECK_OK(fi_read(first.ep, recv_buffer, 8, NULL, PEER, 0, 0, CONTEXT(5)));
  expect_completion(&first, 5, FI_EACCES);
  assert(fi_cntr_readerr(first.counter) == error_count + 2);
}

static void test_dead_peer(const char *socket) {
  int pipe_fds[2];
  char name[FI_NAME_MAX], text[200];
  CHECK_OK(pipe(pipe_fds));
  pid_t child = fork();
  if (child == 0) {
    open_stack(&second, socket, FI_AV_TABLE);
    assert(write(pipe_fds[1], second.name, sizeof name) == sizeof name);
    alarm(60);
    pause();
  }
  assert(read(pipe_fds[0], name, sizeof name) == sizeof name);
  fi_addr_t dead_peer_addr = insert_address(&first, name);
  CHECK_OK(fi_trecv(first.ep, recv_buffer, 8, NULL, dead_peer_addr, 0, 0, CONTEXT(1)));
  CHECK_OK(fi_tsend(first.ep, send_buffer, LARGE_BYTES, NULL, dead_peer_addr, 0, CONTEXT(1)));
  /* Above the eager limit, but short enough to be pushed: its copy is not a delivery. */
  struct fi_msg_tagged *pushed_message = build_message(send_buffer, 20000, 0, 1);
  pushed_message->addr = dead_peer_addr;
  CHECK_OK(fi_tsendmsg(first.ep, pushed_message, FI_DELIVERY_COMPLETE | FI_COMPLETION));
  struct fi_msg_tagged *last_message = build_message(send_buffer, 1, 0, 2);
  last_message->addr = dead_peer_addr;
  CHECK_OK(fi_tsendmsg(first.ep, last_message, FI_DELIVERY_COMPLETE | FI_COMPLETION));
  expect_completion(&first, 2, 0);
  kill(child, SIGKILL);
  waitpid(child, NULL, 0);
  for (int i = 0; i < 2; i++) expect_completion(&first, 1, FI_ECONNRESET);
  struct fi_cq_err_entry entry = expect_completion(&first, 1, FI_ECONNRESET);
  assert(strstr(fi_cq_strerror(first.cq, entry.prov_errno, entry.err_data, text, sizeof text), "has died"));
  assert(fi_tinject(first.ep, NULL, 0, dead_peer_addr, 0) == -FI_ECONNRESET);
  CHECK_OK(fi_av_remove(first.av, &dead_peer_addr, 1, 0));
  assert(insert_address(&first, second.name) == dead_peer_addr);
  CHECK_OK(fi_tinject(first.ep, NULL, 0, dead_peer_addr, 0));
}

static void expect_error_text(EndpointStack *stack, uintptr_t context, int code, const char *expected) {
  char text[400];
  struct fi_cq_err_entry entry = expect_completion(stack, context, code);
  const char *actual = fi_cq_strerror(stack->cq, entry.prov_errno, entry.err_data, text, sizeof text);
  if (!strstr(actual, expected)) fprintf(stderr, "expected %s in: %s\n", expected, actual), abort();
}

/* The second endpoint loses its service, so the first loses that node. */
static void test_lost_service(void) {
  CHECK_OK(fi_trecv(first.ep, recv_buffer, 8, NULL, PEER, 0, 0, CONTEXT(1)));
  CHECK_OK(fi_trecv(second.ep, recv_buffer, 8, NULL, FI_ADDR_UNSPEC, 1, 0, CONTEXT(2)));
  CHECK_OK(fi_tsend(first.ep, send_buffer, LARGE_BYTES, NULL, PEER, 0, CONTEXT(1)));
  CHECK_OK(fi_tsendmsg(first.ep, build_message(send_buffer, 1, 0, 3), FI_DELIVERY_COMPLETE | FI_COMPLETION));
  expect_completion(&first, 3, 0);
  puts("waiting");
  fflush(stdout);
  expect_error_text(&second, 2, FI_EIO, "restart_timeout");
  assert(fi_tinject(second.ep, NULL, 0, PEER, 0) == -FI_EIO);
  for (int i = 0; i < 2; i++) expect_error_text(&first, 1, FI_EHOSTUNREACH, "link_timeout");
  assert(fi_tinject(first.ep, NULL, 0, PEER, 0) == -FI_EHOSTUNREACH);
}

int main(int argc, char **argv) {
  assert(argc == 3 || argc == 4);
  open_fabric(argv[1], fi_allocinfo());
  test_hints();
  open_pair(argv + 1);
  assert(fi_av_insert(first.av, recv_buffer, 1, NULL, 0, NULL) == 0);
  if (argc == 4) {
    test_lost_service();
  } else {
    test_matching();
    test_peek();
    test_multi_receive();
    test_backpressure();
    test_blocking_read();
    test_dead_peer(argv[2]);
    test_rma();
  }
  close_stack(&first);
  close_stack(&second);
  CHECK_OK(fi_close(&fabric->fid));
  fi_freeinfo(info);
  printf("passed on libfabric %d\n", FI_MAJOR(fi_version()));
}
