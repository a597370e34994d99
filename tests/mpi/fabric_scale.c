/* Has COUNT operations or objects of each kind outstanding at once: fabric_scale SOCKET SOCKET COUNT */
#include "fabric.h"

static uintptr_t operation_count;

static void post_receive(uintptr_t context) {
  CHECK_OK(fi_trecv(second.ep, NULL, 0, NULL, PEER, context, 0, CONTEXT(context)));
}

static void cancel_receive(uintptr_t context) {
  CHECK_OK(fi_cancel(&second.ep->fid, CONTEXT(context)));
  expect_completion(&second, context, FI_ECANCELED);
}

/* Each cancellation follows a new receive, or finds nothing. */
static void test_cancel(void) {
  for (uintptr_t i = 1; i <= operation_count; i++) post_receive(i);
  for (uintptr_t i = operation_count + 1; i <= 2 * operation_count; i++) {
    post_receive(i);
    cancel_receive(i);
    assert(fi_cancel(&second.ep->fid, CONTEXT(i)) == -FI_ENOENT);
  }
  for (uintptr_t i = operation_count; i >= 1; i--) cancel_receive(i);
}

static void post_multi_receive(fi_addr_t source, uintptr_t context) {
  struct fi_msg buffer = {&(struct iovec){recv_buffer, 64}, NULL, 1, source, CONTEXT(context)};
  CHECK_OK(fi_recvmsg(second.ep, &buffer, FI_MULTI_RECV | FI_COMPLETION));
}

/* Receives queue behind a multi-receive buffer, and those for another source pass them. */
static void test_multi_receive(void) {
  post_multi_receive(PEER, 1);
  for (uintptr_t i = 2; i <= operation_count; i++) {
    if (i % 4 == 0)
      post_multi_receive(PEER, i);
    else
      CHECK_OK(fi_recv(second.ep, recv_buffer, 8, NULL, PEER, CONTEXT(i)));
  }
  CHECK_OK(fi_recv(second.ep, recv_buffer, 8, NULL, SELF, CONTEXT(operation_count + 1)));
  CHECK_OK(fi_recv(second.ep, recv_buffer, 8, NULL, FI_ADDR_UNSPEC, CONTEXT(operation_count + 2)));
  CHECK_OK(fi_recv(second.ep, recv_buffer, 8, NULL, SELF, CONTEXT(operation_count + 3)));
  for (int i = 0; i < 2; i++) CHECK_OK(fi_inject(second.ep, send_buffer, 8, SELF));
  expect_completion(&second, operation_count + 1, 0);
  cancel_receive(operation_count + 2);
  expect_completion(&second, operation_count + 3, 0);
  for (uintptr_t i = operation_count; i > operation_count / 2; i--) cancel_receive(i);
  for (uintptr_t i = 1; i <= operation_count / 2; i++) {
    /* The sender reads its acknowledgements only when a call finds its window full. */
    ssize_t result;
    while ((result = fi_inject(first.ep, send_buffer, 8, PEER)) == -FI_EAGAIN) fi_cq_read(second.cq, NULL, 0);
    CHECK_OK(result);
    expect_completion(&second, i, 0);
  }
}

/* Sends with receipts, all unexpected, are claimed and then received in reverse order. */
static void test_claim(void) {
  for (uintptr_t i = 1; i <= operation_count; i++)
    CHECK_OK(fi_tsendmsg(first.ep, build_message(send_buffer, 8, i, i), FI_DELIVERY_COMPLETE | FI_COMPLETION));
  for (uintptr_t i = 1; i <= operation_count; i++) {
    fi_cq_read(second.cq, NULL, 0);
    expect_completion(&first, i, 0);
  }
  post_receive(operation_count + 1);
  CHECK_OK(fi_tinject(first.ep, NULL, 0, PEER, operation_count + 1));
  expect_completion(&second, operation_count + 1, 0);
  for (uintptr_t i = operation_count; i >= 1; i--) {
    CHECK_OK(fi_trecvmsg(second.ep, build_message(NULL, 0, i, i), FI_PEEK | FI_CLAIM));
    expect_completion(&second, i, 0);
  }
  for (uintptr_t i = 1; i <= operation_count; i++) {
    CHECK_OK(fi_trecvmsg(second.ep, build_message(recv_buffer, 8, i, i), FI_CLAIM | FI_COMPLETION));
    assert(expect_completion(&second, i, 0).tag == i);
  }
}

static void test_objects(void) {
  struct fid_mr **regions = calloc(operation_count, sizeof *regions);
  for (uintptr_t i = 0; i < operation_count; i++) {
    CHECK_OK(fi_mr_reg(first.domain, send_buffer, 8, FI_REMOTE_READ, 0, i, 0, &regions[i], NULL));
    assert(insert_address(&first, second.name) == i + 2);
    CHECK_OK(fi_trecv(first.ep, NULL, 0, NULL, i + 2, 0, 0, CONTEXT(1)));
  }
  for (fi_addr_t i = 0; i < operation_count; i++) {
    CHECK_OK(fi_close(&regions[i]->fid));
    CHECK_OK(fi_av_remove(first.av, &(fi_addr_t){i + 2}, 1, 0));
  }
}

int main(int argc, char **argv) {
  assert(argc == 4);
  operation_count = atol(argv[3]);
  open_fabric(argv[1], fi_allocinfo());
  open_pair(argv + 1);
  test_cancel();
  test_multi_receive();
  test_claim();
  test_objects();
  close_stack(&first);
  close_stack(&second);
  puts("passed");
}
