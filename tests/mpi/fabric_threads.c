/* Makes control calls on several threads under FI_THREAD_DOMAIN, while one more makes data calls. */
#include "fabric.h"

#include <stdatomic.h>

enum { THREAD_COUNT = 4, BATCH_SIZE = 64, ROUND_COUNT = 100 };

static atomic_int running_count;

/* Each batch grows and shrinks the domain's tables. */
static void *make_control_calls(void *thread_index) {
  for (int round = 0; round < ROUND_COUNT; round++) {
    struct fid_mr *regions[BATCH_SIZE];
    struct fid_cq *cqs[BATCH_SIZE];
    struct fid_cntr *counters[BATCH_SIZE];
    fi_addr_t addresses[BATCH_SIZE];
    for (int i = 0; i < BATCH_SIZE; i++) {
      uint64_t key = (uintptr_t)thread_index * BATCH_SIZE + i;
      CHECK_OK(fi_mr_reg(first.domain, send_buffer, 8, FI_REMOTE_READ, 0, key, 0, &regions[i], NULL));
      CHECK_OK(fi_cq_open(first.domain, &(struct fi_cq_attr){0}, &cqs[i], NULL));
      CHECK_OK(fi_cntr_open(first.domain, &(struct fi_cntr_attr){0}, &counters[i], NULL));
      addresses[i] = insert_address(&first, second.name);
    }
    if (round % 20 == 0) CHECK_OK(fi_close(&open_endpoint(&first)->fid));
    for (int i = 0; i < BATCH_SIZE; i++) {
      char name[FI_NAME_MAX];
      CHECK_OK(fi_av_lookup(first.av, addresses[i], name, &(size_t){sizeof name}));
      CHECK_OK(memcmp(name, second.name, sizeof name));
      CHECK_OK(fi_getname(&first.ep->fid, name, &(size_t){sizeof name}));
      CHECK_OK(fi_av_remove(first.av, &addresses[i], 1, 0));
      CHECK_OK(fi_close(&regions[i]->fid));
      CHECK_OK(fi_close(&cqs[i]->fid));
      CHECK_OK(fi_close(&counters[i]->fid));
    }
  }
  running_count--;
  return NULL;
}

static void run_threads(char **sockets, uint64_t capabilities) {
  struct fi_info *hints = fi_allocinfo();
  hints->caps = capabilities;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  wait_object = FI_WAIT_NONE;
  open_fabric(sockets[0], hints);
  open_pair(sockets);
  pthread_t threads[THREAD_COUNT];
  running_count = THREAD_COUNT;
  for (int i = 0; i < THREAD_COUNT; i++) CHECK_OK(pthread_create(&threads[i], NULL, make_control_calls, CONTEXT(i)));
  for (long sent = 0, received; running_count > 0; sent++) {
    CHECK_OK(fi_trecv(first.ep, &received, sizeof received, NULL, FI_ADDR_UNSPEC, 0, 0, CONTEXT(1)));
    CHECK_OK(fi_tinject(first.ep, &sent, sizeof sent, SELF, 0));
    expect_completion(&first, 1, 0);
    assert(received == sent);
  }
  for (int i = 0; i < THREAD_COUNT; i++) CHECK_OK(pthread_join(threads[i], NULL));
  close_stack(&first);
  close_stack(&second);
}

/* No progress thread starts, so data calls never have to take the mutex. */
static void test_messages(char **sockets) { run_threads(sockets, FI_TAGGED); }

/* MRs are exposed by endpoints that other threads are closing. */
static void test_windows(char **sockets) { run_threads(sockets, FI_TAGGED | FI_RMA); }

int main(int argc, char **argv) {
  return run_case(argc, argv, (TestCase[]){{"messages", test_messages}, {"windows", test_windows}, {0}});
}
