/* Checks transfers with several buffers, with unusual flags, and with FI_FENCE. */
#include "fabric.h"

enum { KEY = 1, GAP = 3 };
static char target[LARGE_BYTES], expected[LARGE_BYTES];

static void open_pair_with_target(char **sockets, uint64_t caps) {
  struct fid_mr *region;
  struct fi_info *hints = fi_allocinfo();
  hints->caps = caps | FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
  open_fabric(sockets[0], hints);
  open_pair(sockets);
  CHECK_OK(fi_mr_reg(second.domain, target, sizeof target, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0, &region, NULL));
}

/* The first `len` bytes of `send_buffer`, in four buffers of which one is empty. */
static struct iovec *split_source(size_t len) {
  static struct iovec parts[4];
  size_t ends[] = {1, 1, len / 2, len};
  for (size_t i = 0, start = 0; i < 4; start = ends[i++]) parts[i] = (struct iovec){send_buffer + start, ends[i] - start};
  return parts;
}

/* Two buffers of `capacity` bytes in total with a gap between them, of which `len` are to be filled. */
static struct iovec *split_destination(size_t capacity, size_t len) {
  static struct iovec parts[2];
  parts[0] = (struct iovec){memset(recv_buffer, -1, LARGE_BYTES), 5};
  parts[1] = (struct iovec){recv_buffer + 5 + GAP, capacity - 5};
  memcpy(memset(expected, -1, LARGE_BYTES), send_buffer, 5);
  memcpy(expected + 5 + GAP, send_buffer + 5, len - 5);
  return parts;
}

static void check_destination(void) { assert(!memcmp(recv_buffer, expected, LARGE_BYTES)); }

static void check_vectors(size_t len) {
  CHECK_OK(fi_trecvv(second.ep, split_destination(len + 9, len), NULL, 2, PEER, 7, 0, CONTEXT(1)));
  CHECK_OK(fi_tsendv(first.ep, split_source(len), NULL, 4, PEER, 7, CONTEXT(2)));
  assert(expect_completion(&second, 1, 0).len == len);
  expect_completion(&first, 2, 0);
  check_destination();

  CHECK_OK(fi_sendv(first.ep, split_source(len), NULL, 4, PEER, CONTEXT(2)));
  CHECK_OK(fi_recvv(second.ep, split_destination(len - 2, len - 2), NULL, 2, PEER, CONTEXT(1)));
  assert(expect_completion(&second, 1, FI_ETRUNC).olen == 2);
  expect_completion(&first, 2, 0);
  check_destination();

  /* This receive waits behind a multi-receive buffer. */
  struct fi_msg multi_recv = {&(struct iovec){target, 8}, NULL, 1, PEER, CONTEXT(3)};
  CHECK_OK(fi_recvmsg(second.ep, &multi_recv, FI_MULTI_RECV | FI_COMPLETION));
  CHECK_OK(fi_recvv(second.ep, split_destination(len, len), NULL, 2, PEER, CONTEXT(1)));
  CHECK_OK(fi_inject(first.ep, send_buffer, 8, PEER));
  struct fi_msg message = {split_source(len), NULL, 4, PEER, CONTEXT(2)};
  CHECK_OK(fi_sendmsg(first.ep, &message, FI_DELIVERY_COMPLETE | FI_COMPLETION));
  expect_completion(&second, 3, 0);
  expect_completion(&second, 1, 0);
  expect_completion(&first, 2, 0);
  check_destination();

  CHECK_OK(fi_writev(first.ep, split_source(len), NULL, 4, PEER, 1, KEY, CONTEXT(4)));
  expect_completion(&first, 4, 0);
  assert(!memcmp(target + 1, send_buffer, len));
  CHECK_OK(fi_readv(first.ep, split_destination(len, len), NULL, 2, PEER, 1, KEY, CONTEXT(5)));
  expect_completion(&first, 5, 0);
  check_destination();
}

static void test_vectors(char **sockets) {
  open_pair_with_target(sockets, 0);
  assert(info->tx_attr->iov_limit == 4 && info->rx_attr->iov_limit == 4);
  check_vectors(20);
  check_vectors(20000);
  check_vectors(LARGE_BYTES - 100);
  assert(fi_sendv(first.ep, (struct iovec[5]){0}, NULL, 5, PEER, NULL) == -FI_EINVAL);
  CHECK_OK(fi_trecvv(second.ep, split_destination(20, 5), NULL, 2, PEER, 7, 0, CONTEXT(1)));
  CHECK_OK(fi_cancel(&second.ep->fid, CONTEXT(1)));
  assert(expect_completion(&second, 1, FI_ECANCELED).buf == recv_buffer);
  assert(recv_buffer[0] == (char)-1);
}

static void test_flags(char **sockets) {
  open_pair_with_target(sockets, 0);
  const uint64_t levels[] = {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE};
  for (int i = 0; i < 4; i++) {
    CHECK_OK(fi_trecvmsg(second.ep, build_message(recv_buffer, 8, 7, 1), levels[i] | FI_COMPLETION));
    CHECK_OK(fi_tinject(first.ep, send_buffer, 8, PEER, 7));
    expect_completion(&second, 1, 0);
  }
  CHECK_OK(fi_control(&second.ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_RECV | FI_COMPLETION | FI_DELIVERY_COMPLETE}));

  /* Writes with only CQ data: one with no target, and one with an unknown key. */
  struct fi_msg_rma write = {.addr = PEER, .context = CONTEXT(2), .data = 11};
  CHECK_OK(fi_writemsg(first.ep, &write, FI_REMOTE_CQ_DATA | FI_COMPLETION));
  expect_completion(&first, 2, 0);
  assert(expect_completion(&second, 0, 0).data == 11);
  CHECK_OK(fi_writedata(first.ep, NULL, 0, NULL, 12, PEER, 0, KEY + 1, CONTEXT(3)));
  expect_completion(&first, 3, 0);
  assert(expect_completion(&second, 0, 0).data == 12);

  assert(fi_tsendmsg(first.ep, build_message(send_buffer, 8, 7, 1), FI_FENCE) == -FI_EBADFLAGS);
}

/* An unmatched send stays outstanding for as long as the test needs. */
static void test_fence(char **sockets) {
  open_pair_with_target(sockets, FI_FENCE);
  const uint64_t synchronous = FI_MATCH_COMPLETE | FI_COMPLETION;
  char value = 5;
  struct fi_msg_rma write = {&(struct iovec){&value, 1}, NULL, 1, PEER, &(struct fi_rma_iov){0, 1, KEY}, 1, CONTEXT(2)};
  CHECK_OK(fi_tsendmsg(first.ep, build_message(send_buffer, 8, 1, 1), synchronous));
  CHECK_OK(fi_writemsg(first.ep, &write, FI_FENCE | FI_INJECT | FI_COMPLETION));
  value = 6;
  assert(fi_tinject(first.ep, &value, 1, PEER, 2) == -FI_EAGAIN);
  assert(fi_tsendmsg(first.ep, build_message(&value, 1, 2, 8), FI_INJECT | FI_COMPLETION) == -FI_EAGAIN);
  assert(fi_inject_write(first.ep, &value, 1, PEER, 0, KEY) == -FI_EAGAIN);
  CHECK_OK(fi_tsendmsg(first.ep, build_message(send_buffer + 6, 1, 2, 8), 0));
  CHECK_OK(fi_tsendmsg(first.ep, build_message(send_buffer, 8, 3, 3), synchronous));
  struct fi_msg_atomic sum = {&(struct fi_ioc){&value, 1}, NULL, 1, PEER, &(struct fi_rma_ioc){0, 1, KEY}, 1,
                              FI_INT8, FI_SUM, CONTEXT(4)};
  CHECK_OK(fi_atomicmsg(first.ep, &sum, FI_FENCE | FI_INJECT | FI_COMPLETION));
  value = 0;
  CHECK_OK(fi_trecv(second.ep, recv_buffer, 1, NULL, PEER, 2, 0, CONTEXT(5)));

  /* Another peer is not delayed. */
  CHECK_OK(fi_trecv(first.ep, expected, 8, NULL, SELF, 9, 0, CONTEXT(9)));
  CHECK_OK(fi_tinject(first.ep, send_buffer, 8, SELF, 9));
  expect_completion(&first, 9, 0);
  expect_no_completion(&first);
  expect_no_completion(&second);
  assert(target[0] == 0);

  CHECK_OK(fi_trecv(second.ep, expected, 8, NULL, PEER, 1, 0, CONTEXT(6)));
  expect_completion(&second, 6, 0);
  expect_completion(&second, 5, 0);
  expect_completion(&first, 1, 0);
  expect_completion(&first, 2, 0);
  expect_no_completion(&first);
  assert(target[0] == 5 && recv_buffer[0] == 6);

  CHECK_OK(fi_trecv(second.ep, expected, 8, NULL, PEER, 3, 0, CONTEXT(7)));
  expect_completion(&second, 7, 0);
  expect_completion(&first, 3, 0);
  expect_completion(&first, 4, 0);
  assert(target[0] == 11);

  /* A deferred operation fails with its peer. */
  CHECK_OK(fi_tsendmsg(first.ep, build_message(send_buffer, 8, 1, 1), synchronous));
  CHECK_OK(fi_writemsg(first.ep, &write, FI_FENCE | FI_COMPLETION));
  CHECK_OK(fi_close(&second.ep->fid));
  second.ep = NULL;
  expect_completion(&first, 1, FI_ESHUTDOWN);
  expect_completion(&first, 2, FI_ESHUTDOWN);
}

int main(int argc, char **argv) {
  return run_case(argc, argv, (TestCase[]){{"vectors", test_vectors}, {"flags", test_flags}, {"fence", test_fence}, {0}});
}
