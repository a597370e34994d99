/* MPI programs that exercise edge cases, and one that aborts. The argument names one. */
#define _GNU_SOURCE
#include <assert.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
static int rank, rank_count, last_rank;

static void check_null_buffers(void) {
  MPI_Request requests[2];
  MPI_Irecv(NULL, 0, MPI_INT, (rank + last_rank) % rank_count, 0, WORLD, &requests[0]);
  MPI_Issend(NULL, 0, MPI_INT, (rank + 1) % rank_count, 0, WORLD, &requests[1]);
  MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
  MPI_Bcast(NULL, 0, MPI_INT, 0, WORLD);
  MPI_Win window;
  MPI_Win_create(NULL, 0, 1, MPI_INFO_NULL, WORLD, &window);
  MPI_Win_fence(0, window);
  MPI_Put(NULL, 0, MPI_INT, last_rank - rank, 0, 0, MPI_INT, window);
  MPI_Win_fence(0, window);
  MPI_Win_free(&window);
}

/* Every rank sends before any receives, far more than the rings hold. */
static void check_send_flood(void) {
  enum { COUNT = 20000 };
  static int values[COUNT];
  static MPI_Request requests[COUNT];
  for (int i = 0; i < COUNT; i++) {
    values[i] = i;
    MPI_Isend(&values[i], 1, MPI_INT, last_rank - rank, i % 7, WORLD, &requests[i]);
  }
  for (int i = 0, value; i < COUNT; i++) {
    MPI_Recv(&value, 1, MPI_INT, last_rank - rank, MPI_ANY_TAG, WORLD, IGNORE);
    assert(value == i);
  }
  MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
}

static void check_forked_child(void) {
  pid_t child = fork();
  if (child == 0) exit(0);
  int status;
  assert(waitpid(child, &status, 0) == child && status == 0);
  MPI_Barrier(WORLD);
}

/* The last rank sends and finalizes at once. Rank 0 receives late, and still probes for more. */
static void check_early_finalize(void) {
  static char large_message[1 << 20];
  int small_message = 7, found;
  MPI_Request request;
  MPI_Status status;
  if (rank == last_rank) {
    memset(large_message, 3, sizeof large_message);
    MPI_Send(large_message, sizeof large_message, MPI_BYTE, 0, 1, WORLD);
    MPI_Send(&small_message, 1, MPI_INT, 0, 2, WORLD);
  } else if (rank == 0) {
    MPI_Irecv(NULL, 0, MPI_INT, last_rank, 3, WORLD, &request);
    MPI_Recv(large_message, sizeof large_message, MPI_BYTE, last_rank, 1, WORLD, IGNORE);
    usleep(300000);
    for (int i = 0; i < 10; i++) {
      MPI_Iprobe(last_rank, 4, WORLD, &found, IGNORE);
      assert(!found);
    }
    MPI_Recv(&found, 1, MPI_INT, last_rank, 2, WORLD, IGNORE);
    assert(found == small_message && large_message[sizeof large_message - 1] == 3);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &found);
    assert(found);
  }
}

/* All ranks increment a word of each window flavor, under its lock and by atomics. */
static void check_window_flavors(void) {
  enum { CREATED, ALLOCATED, DYNAMIC };
  for (int flavor = CREATED; flavor <= DYNAMIC; flavor++) {
    long local_words[2], *words = local_words, one = 1, value;
    MPI_Aint base = 0;
    MPI_Win window;
    if (flavor == CREATED) MPI_Win_create(local_words, sizeof local_words, 1, MPI_INFO_NULL, WORLD, &window);
    if (flavor == ALLOCATED) MPI_Win_allocate(sizeof local_words, 1, MPI_INFO_NULL, WORLD, &words, &window);
    if (flavor == DYNAMIC) {
      MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
      MPI_Win_attach(window, local_words, sizeof local_words);
      MPI_Get_address(local_words, &base);
      MPI_Bcast(&base, 1, MPI_AINT, last_rank, WORLD);
    }
    words[0] = words[1] = 0;
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, last_rank, 0, window);
    MPI_Get(&value, 1, MPI_LONG, last_rank, base, 1, MPI_LONG, window);
    MPI_Win_flush(last_rank, window);
    value++;
    MPI_Put(&value, 1, MPI_LONG, last_rank, base, 1, MPI_LONG, window);
    MPI_Win_unlock(last_rank, window);
    MPI_Barrier(WORLD);
    MPI_Win_fence(0, window);
    MPI_Fetch_and_op(&one, &value, MPI_LONG, last_rank, base + sizeof one, MPI_SUM, window);
    MPI_Win_fence(0, window);
    assert(rank != last_rank || (words[0] == rank_count && words[1] == rank_count));
    if (flavor == DYNAMIC) MPI_Win_detach(window, local_words);
    MPI_Win_free(&window);
  }
}

static void check_huge_message(void) {
  int count = (1 << 28) + 1000;
  uint64_t *words = malloc(count * sizeof *words);
  if (rank == 0) {
    for (int i = 0; i < count; i++) words[i] = i;
    MPI_Send(words, count, MPI_UINT64_T, last_rank, 0, WORLD);
  } else if (rank == last_rank) {
    MPI_Status status;
    int received;
    MPI_Recv(words, count, MPI_UINT64_T, 0, 0, WORLD, &status);
    MPI_Get_count(&status, MPI_UINT64_T, &received);
    assert(received == count);
    for (int i = 0; i < count; i++) assert(words[i] == (uint64_t)i);
  }
  free(words);
}

/* Keeps the job running until rank 0's input ends. */
static void wait_for_stdin(void) {
  MPI_Barrier(WORLD);
  if (rank == 0) {
    puts("waiting");
    fflush(stdout);
    while (getchar() != EOF) {
    }
  }
  MPI_Barrier(WORLD);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &rank_count);
  last_rank = rank_count - 1;
  const char *name = argc > 1 ? argv[1] : "";
  if (!strcmp(name, "edge_cases")) {
    check_null_buffers();
    check_send_flood();
    check_forked_child();
    check_early_finalize();
  } else if (!strcmp(name, "huge"))
    check_huge_message();
  else if (!strcmp(name, "windows"))
    check_window_flavors();
  else if (!strcmp(name, "wait"))
    wait_for_stdin();
  else {
    MPI_Barrier(WORLD);
    if (rank == last_rank) MPI_Abort(WORLD, 42);
    MPI_Recv(NULL, 0, MPI_INT, last_rank, 0, WORLD, IGNORE);
  }
  MPI_Finalize();
  if (rank == 0) puts("passed");
}
