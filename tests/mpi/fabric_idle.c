/* Counts how often a thread sleeps while it polls an empty completion queue. */
#include "fabric.h"

#include <sched.h>
#include <sys/resource.h>

enum { POLL_COUNT = 20000 };

static long count_sleeps(void) {
  struct rusage usage;
  CHECK_OK(getrusage(RUSAGE_THREAD, &usage));
  return usage.ru_nvcsw;
}

/* Confines the job to one CPU, and opens an endpoint with a posted receive. */
static void open_on_one_cpu(const char *socket) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(sched_getcpu(), &cpus);
  CHECK_OK(sched_setaffinity(0, sizeof cpus, &cpus));
  open_fabric(socket, fi_allocinfo());
  open_stack(&first, socket, FI_AV_TABLE);
  CHECK_OK(fi_trecv(first.ep, recv_buffer, 8, NULL, FI_ADDR_UNSPEC, 0, 0, CONTEXT(1)));
}

static long poll_and_count_sleeps(int poll_count) {
  long initial_count = count_sleeps();
  for (int i = 0; i < poll_count; i++) assert(fi_cq_read(first.cq, recv_buffer, 1) == -FI_EAGAIN);
  return count_sleeps() - initial_count;
}

static void test_own_cpu(char **sockets) {
  open_on_one_cpu(sockets[0]);
  /* A first use of code may wait for its page. */
  poll_and_count_sleeps(POLL_COUNT);
  for (int round = 0; round < 20; round++) assert(poll_and_count_sleeps(POLL_COUNT) == 0);
  close_stack(&first);
}

/* A second rank attaches after the first has begun to poll, and no message ever arrives. */
static void test_shared_cpu(char **sockets) {
  int attached[2], finished[2];
  open_on_one_cpu(sockets[0]);
  poll_and_count_sleeps(10);
  CHECK_OK(pipe(attached) || pipe(finished));
  pid_t child = fork();
  if (child == 0) {
    close(finished[1]);
    open_stack(&second, sockets[0], FI_AV_TABLE);
    assert(write(attached[1], "", 1) == 1);
    _exit(read(finished[0], recv_buffer, 1));
  }
  assert(read(attached[0], recv_buffer, 1) == 1);
  /* It gives up the CPU, but most calls return without doing so. */
  long sleep_count = 0, poll_count = 0;
  for (; sleep_count < 200; poll_count += 100) {
    assert(poll_count < 1000 * POLL_COUNT);
    sleep_count += poll_and_count_sleeps(100);
  }
  fprintf(stderr, "%ld sleeps in %ld polls\n", sleep_count, poll_count);
  assert(poll_count >= 10 * sleep_count);
  close(finished[1]);
  assert(waitpid(child, NULL, 0) == child);
  close_stack(&first);
}

int main(int argc, char **argv) {
  return run_case(argc, argv, (TestCase[]){{"own_cpu", test_own_cpu}, {"shared_cpu", test_shared_cpu}, {0}});
}
