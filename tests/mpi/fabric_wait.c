/* Checks FI_WAIT_FD on CQs, counters and EQs. */
#include <poll.h>

#include "fabric.h"

enum { IDLE_MILLISECONDS = 100, TIMEOUT_MILLISECONDS = 30000 };

static int is_readable(struct fid *object, int milliseconds) {
  struct pollfd request = {.events = POLLIN};
  enum fi_wait_obj kind;
  CHECK_OK(fi_control(object, FI_GETWAIT, &request.fd));
  assert(fi_control(object, FI_GETWAITOBJ, &kind) == 0 && kind == FI_WAIT_FD);
  return poll(&request, 1, milliseconds);
}

static void expect_idle(struct fid *object) {
  CHECK_OK(fi_trywait(fabric, &object, 1));
  assert(!is_readable(object, IDLE_MILLISECONDS));
}

static void expect_event(struct fid *object) {
  assert(is_readable(object, TIMEOUT_MILLISECONDS));
  assert(fi_trywait(fabric, &object, 1) == -FI_EAGAIN);
}

/* Between posting and poll(2), this process makes no call that could advance a transfer. */
static void test_descriptors(char **sockets) {
  wait_object = FI_WAIT_FD;
  open_fabric(sockets[0], fi_allocinfo());
  open_pair(sockets);
  struct fid *cq = &second.cq->fid, *counter = &first.counter->fid;
  char name[FI_NAME_MAX];
  struct fid_ep *receivers[] = {second.ep, open_endpoint(&second)};
  CHECK_OK(fi_getname(&receivers[1]->fid, name, &(size_t){sizeof name}));
  fi_addr_t addresses[] = {PEER, insert_address(&first, name)};
  for (int i = 0; i < 4; i++) {
    size_t len = i < 2 ? 8 : LARGE_BYTES;
    CHECK_OK(fi_recv(receivers[i % 2], memset(recv_buffer, 0, len), len, NULL, FI_ADDR_UNSPEC, CONTEXT(1)));
    expect_idle(cq);
    CHECK_OK(fi_trywait(fabric, &counter, 1));
    struct fi_msg message = {&(struct iovec){send_buffer, len}, NULL, 1, addresses[i % 2]};
    CHECK_OK(fi_sendmsg(first.ep, &message, FI_DELIVERY_COMPLETE));
    expect_event(counter);
    expect_event(cq);
    expect_completion(&second, 1, 0);
    assert(fi_cntr_read(first.counter) == i + 1 && !memcmp(recv_buffer, send_buffer, len));
  }

  CHECK_OK(fi_recv(second.ep, recv_buffer, 1, NULL, PEER, CONTEXT(2)));
  expect_idle(cq);
  CHECK_OK(fi_inject(first.ep, send_buffer, 2, PEER));
  expect_event(cq);
  expect_completion(&second, 2, FI_ETRUNC);
  expect_idle(cq);
  CHECK_OK(fi_cq_signal(second.cq));
  expect_event(cq);

  struct fid_eq *eq;
  uint32_t kind;
  CHECK_OK(fi_eq_open(fabric, &(struct fi_eq_attr){.flags = FI_WRITE, .wait_obj = FI_WAIT_FD}, &eq, NULL));
  expect_idle(&eq->fid);
  assert(fi_eq_write(eq, FI_NOTIFY, "event", 6, 0) == 6);
  expect_event(&eq->fid);
  assert(fi_eq_read(eq, &kind, name, 5, 0) == -FI_ETOOSMALL && fi_eq_read(eq, &kind, name, 6, FI_PEEK) == 6);
  assert(fi_eq_sread(eq, &kind, name, sizeof name, -1, 0) == 6 && kind == FI_NOTIFY && !strcmp(name, "event"));
  assert(fi_eq_sread(eq, &kind, name, sizeof name, 1, 0) == -FI_EAGAIN);
  expect_idle(&eq->fid);
}

int main(int argc, char **argv) { return run_case(argc, argv, (TestCase[]){{"descriptors", test_descriptors}, {0}}); }
