/* Paced, verified MPI traffic for the fault-injection test.
 *
 *   fault_traffic KEY HAS_WINDOW FINISH_FILE
 *
 * Each round exchanges messages with every other rank, accesses the next rank's window if
 * HAS_WINDOW is 1, and ends with an allreduce. The rounds end once FINISH_FILE exists. An error
 * aborts the job, as MPI does by default; a wrong result prints "wrong result" first.
 * Waits sleep between tests, so that a job that a fault has stalled leaves the CPUs to the others. */
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
  MESSAGES_PER_PEER = 2,
  MAX_WORDS = 40000,
  WINDOW_WORDS = 6000,
  MAX_SECONDS = 300,
};

static int rank, rank_count;
static uint64_t key;

static uint64_t mix_hash(uint64_t value, uint64_t other) {
  value = (value ^ other) * 0x9e3779b97f4a7c15u + 1;
  return value ^ value >> 29;
}

static uint64_t derive_seed(int sender, int receiver, int sequence) {
  return mix_hash(mix_hash(mix_hash(key, sender), receiver), sequence);
}

/* Lengths for the eager and the rendezvous protocols of every library. */
static int derive_word_count(uint64_t seed) {
  static const int limits[8] = {4, 4, 200, 200, 2000, 4000, 12000, MAX_WORDS};
  return (seed >> 8) % limits[seed % 8];
}

static void fill_words(uint64_t *words, int count, uint64_t seed) {
  for (int index = 0; index < count; index++) words[index] = mix_hash(seed, index);
}

static void verify_value(uint64_t actual, uint64_t expected, const char *name, int round) {
  if (actual == expected) return;
  fprintf(stderr, "rank %d: wrong result in round %d: %s is %#" PRIx64 ", expected %#" PRIx64 "\n",
          rank, round, name, actual, expected);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static void verify_words(const uint64_t *words, int count, uint64_t seed, const char *name,
                         int round) {
  for (int index = 0; index < count; index++)
    verify_value(words[index], mix_hash(seed, index), name, round);
}

static void wait_for_request(MPI_Request *request, MPI_Status *status) {
  for (int is_complete, delay = 500;; delay += delay < 10000 ? delay / 4 : 0) {
    MPI_Test(request, &is_complete, status);
    if (is_complete) return;
    usleep(delay);
  }
}

static void exchange_messages(int round, int destination, int source) {
  static uint64_t sent[MESSAGES_PER_PEER][MAX_WORDS], received[MESSAGES_PER_PEER][MAX_WORDS];
  MPI_Request sends[MESSAGES_PER_PEER], receives[MESSAGES_PER_PEER];
  int first_sequence = round * MESSAGES_PER_PEER;
  for (int index = 0; index < MESSAGES_PER_PEER; index++) {
    uint64_t seed = derive_seed(rank, destination, first_sequence + index);
    int count = derive_word_count(seed);
    fill_words(sent[index], count, seed);
    (seed >> 40 & 3 ? MPI_Isend : MPI_Issend)(sent[index], count, MPI_UINT64_T, destination,
                                              first_sequence + index, MPI_COMM_WORLD, &sends[index]);
  }
  /* Some messages are then unexpected. */
  usleep(derive_seed(rank, rank, round) % 20000);
  for (int index = 0; index < MESSAGES_PER_PEER; index++)
    MPI_Irecv(received[index], MAX_WORDS, MPI_UINT64_T, source, MPI_ANY_TAG, MPI_COMM_WORLD,
              &receives[index]);
  for (int index = 0; index < MESSAGES_PER_PEER; index++) {
    uint64_t seed = derive_seed(source, rank, first_sequence + index);
    MPI_Status status;
    int count;
    wait_for_request(&receives[index], &status);
    MPI_Get_count(&status, MPI_UINT64_T, &count);
    verify_value(status.MPI_TAG, first_sequence + index, "a sequence number", round);
    verify_value(count, derive_word_count(seed), "a message's length", round);
    verify_words(received[index], count, seed, "a word of a message", round);
  }
  for (int index = 0; index < MESSAGES_PER_PEER; index++)
    wait_for_request(&sends[index], MPI_STATUS_IGNORE);
}

/* Word 0 of a window counts the rounds of the one rank that accesses it. The rest is constant. */
static void access_window(int round, MPI_Win window) {
  static uint64_t words[WINDOW_WORDS];
  int target = (rank + 1) % rank_count;
  int count = 1 + derive_word_count(derive_seed(rank, target, -round)) % WINDOW_WORDS;
  uint64_t one = 1, previous;
  MPI_Request request;
  memset(words, 0, count * sizeof *words);
  MPI_Rget(words, count, MPI_UINT64_T, target, 1, count, MPI_UINT64_T, window, &request);
  wait_for_request(&request, MPI_STATUS_IGNORE);
  verify_words(words, count, mix_hash(key, target), "a word of a get", round);
  MPI_Rget_accumulate(&one, 1, MPI_UINT64_T, &previous, 1, MPI_UINT64_T, target, 0, 1,
                      MPI_UINT64_T, MPI_SUM, window, &request);
  wait_for_request(&request, MPI_STATUS_IGNORE);
  verify_value(previous, round, "a counter", round);
}

/* Returns whether any rank is finishing. The call blocks because Open MPI 4 hangs, instead of
 * aborting, when a message of MPI_Iallreduce fails. */
static int reduce_finish_flags(int round, int is_finishing) {
  uint64_t values[2] = {is_finishing, derive_seed(rank, rank_count, round)}, sums[2], expected = 0;
  MPI_Allreduce(values, sums, 2, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  for (int other = 0; other < rank_count; other++) expected += derive_seed(other, rank_count, round);
  verify_value(sums[1], expected, "an allreduce", round);
  return sums[0] != 0;
}

int main(int argc, char **argv) {
  static uint64_t window_words[1 + WINDOW_WORDS];
  MPI_Win window = MPI_WIN_NULL;
  alarm(MAX_SECONDS);
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
  if (argc != 4) {
    fprintf(stderr, "usage: fault_traffic KEY HAS_WINDOW FINISH_FILE\n");
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  key = strtoull(argv[1], NULL, 10);
  if (atoi(argv[2])) {
    fill_words(window_words + 1, WINDOW_WORDS, mix_hash(key, rank));
    MPI_Win_create(window_words, sizeof window_words, sizeof *window_words, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
  }
  reduce_finish_flags(0, 0);
  printf("rank %d in process %d is ready\n", rank, getpid());
  fflush(stdout);

  int round = 0;
  do {
    for (int distance = 1; distance < rank_count; distance++)
      exchange_messages(round, (rank + distance) % rank_count, (rank + rank_count - distance) % rank_count);
    if (window != MPI_WIN_NULL) access_window(round, window);
  } while (!reduce_finish_flags(round++, access(argv[3], F_OK) == 0));

  if (window != MPI_WIN_NULL) {
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    verify_value(window_words[0], round, "the final counter", round);
  }
  MPI_Finalize();
  printf("rank %d finished %d rounds\n", rank, round);
  return 0;
}
