/* Shared by the tests of libfabric's interface: two endpoints, and checks of their completions. */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK_OK(call) assert((call) == 0)
#define CONTEXT(number) ((void *)(uintptr_t)(number))
enum { LARGE_BYTES = 300000 };

/* Each AV holds its own endpoint at index 0, and the other endpoint at index 1. */
enum { SELF, PEER };

/* An endpoint with its own domain, AV, CQ and counter. */
typedef struct {
  struct fid_domain *domain;
  struct fid_av *av;
  struct fid_cq *cq;
  struct fid_cntr *counter;
  struct fid_ep *ep;
  char name[FI_NAME_MAX];
} EndpointStack;

static struct fi_info *info;
static struct fid_fabric *fabric;
static enum fi_wait_obj wait_object = FI_WAIT_UNSPEC;
static EndpointStack first, second;
static char send_buffer[LARGE_BYTES], recv_buffer[LARGE_BYTES];

static int get_info(struct fi_info *hints, struct fi_info **result) {
  hints->fabric_attr->prov_name = strdup("trunkline");
  int code = fi_getinfo(fi_version(), NULL, NULL, 0, hints, result);
  fi_freeinfo(hints);
  return code;
}

static void open_stack(EndpointStack *stack, const char *socket, enum fi_av_type av_type) {
  setenv("TRUNKLINE_SOCKET", socket, 1);
  CHECK_OK(fi_domain(fabric, info, &stack->domain, NULL));
  CHECK_OK(fi_av_open(stack->domain, &(struct fi_av_attr){.type = av_type}, &stack->av, NULL));
  struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = wait_object};
  CHECK_OK(fi_cq_open(stack->domain, &cq_attr, &stack->cq, NULL));
  struct fi_cntr_attr counter_attr = {.wait_obj = wait_object == FI_WAIT_FD ? FI_WAIT_FD : FI_WAIT_UNSPEC};
  CHECK_OK(fi_cntr_open(stack->domain, &counter_attr, &stack->counter, NULL));
  CHECK_OK(fi_endpoint(stack->domain, info, &stack->ep, NULL));
  assert(fi_enable(stack->ep) == -FI_ENOAV);
  CHECK_OK(fi_ep_bind(stack->ep, &stack->av->fid, 0));
  CHECK_OK(fi_ep_bind(stack->ep, &stack->cq->fid, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION));
  CHECK_OK(fi_ep_bind(stack->ep, &stack->counter->fid, FI_SEND | FI_READ | FI_WRITE));
  CHECK_OK(fi_enable(stack->ep));
  size_t len = 0;
  assert(fi_getname(&stack->ep->fid, NULL, &len) == -FI_ETOOSMALL && len == FI_NAME_MAX);
  CHECK_OK(fi_getname(&stack->ep->fid, stack->name, &len));
  assert(fi_av_insert(stack->av, stack->name, 1, NULL, 0, NULL) == 1);
}

static void close_stack(EndpointStack *stack) {
  assert(fi_close(&stack->cq->fid) == -FI_EBUSY);
  struct fid *objects[] = {&stack->ep->fid, &stack->av->fid, &stack->cq->fid, &stack->counter->fid,
                           &stack->domain->fid};
  for (int i = 0; i < 5; i++) CHECK_OK(fi_close(objects[i]));
  stack->ep = NULL;
}

static fi_addr_t insert_address(EndpointStack *stack, const char *name) {
  fi_addr_t index;
  assert(fi_av_insert(stack->av, name, 1, &index, 0, NULL) == 1);
  return index;
}

/* Returns the next CQ entry, which must have `context` and the error `code`. */
static struct fi_cq_err_entry expect_completion(EndpointStack *stack, uintptr_t context, int code) {
  struct fi_cq_err_entry entry = {0};
  ssize_t result;
  EndpointStack *peer_stack = stack == &first ? &second : &first;
  while ((result = fi_cq_read(stack->cq, &entry, 1)) == -FI_EAGAIN)
    if (peer_stack->ep) fi_cq_read(peer_stack->cq, NULL, 0);
  if (result == -FI_EAVAIL) result = fi_cq_readerr(stack->cq, &entry, 0);
  if (entry.op_context != CONTEXT(context) || entry.err != code)
    fprintf(stderr, "expected %zu with error %d, got %p with %d\n", context, code, entry.op_context, entry.err),
        abort();
  assert(result == 1);
  return entry;
}

static void expect_no_completion(EndpointStack *stack) {
  assert(fi_cq_sread(stack->cq, recv_buffer, 1, NULL, 20) == -FI_EAGAIN);
}

static struct fi_msg_tagged *build_message(void *buffer, size_t len, uint64_t tag, int context) {
  static struct iovec iov;
  static struct fi_msg_tagged message;
  iov = (struct iovec){buffer, len};
  message = (struct fi_msg_tagged){&iov, NULL, 1, PEER, tag, 0, CONTEXT(context), 0};
  return &message;
}

/* Opens the fabric for `hints`, which it frees. */
static void open_fabric(const char *socket, struct fi_info *hints) {
  for (int i = 0; i < LARGE_BYTES; i++) send_buffer[i] = i % 251;
  setenv("TRUNKLINE_SOCKET", socket, 1);
  /* Forked children join the same job, so that they use shared memory on one node. */
  setenv("TRUNKLINE_JOB", "fabric", 1);
  hints->tx_attr->op_flags = hints->rx_attr->op_flags = FI_COMPLETION;
  CHECK_OK(get_info(hints, &info));
  CHECK_OK(fi_fabric(info->fabric_attr, &fabric, NULL));
}

/* Opens `first` on the service at sockets[0], and `second` on the one at sockets[1]. */
static void open_pair(char **sockets) {
  open_stack(&first, sockets[0], FI_AV_TABLE);
  open_stack(&second, sockets[1], FI_AV_MAP);
  assert(insert_address(&first, second.name) == PEER && insert_address(&second, first.name) == PEER);
}

/* Opens another endpoint on the domain, AV and CQ of `stack`. */
static struct fid_ep *open_endpoint(EndpointStack *stack) {
  struct fid_ep *endpoint;
  CHECK_OK(fi_endpoint(stack->domain, info, &endpoint, NULL));
  CHECK_OK(fi_ep_bind(endpoint, &stack->av->fid, 0));
  CHECK_OK(fi_ep_bind(endpoint, &stack->cq->fid, FI_SEND | FI_RECV));
  CHECK_OK(fi_enable(endpoint));
  return endpoint;
}

typedef struct {
  const char *name;
  void (*run)(char **sockets);
} TestCase;

/* The main function of `PROGRAM SOCKET SOCKET CASE`. `cases` ends with an empty element. */
static int run_case(int argc, char **argv, const TestCase *cases) {
  assert(argc >= 4);
  while (cases->name && strcmp(cases->name, argv[3])) cases++;
  assert(cases->name);
  cases->run(argv + 1);
  puts("passed");
  return 0;
}
