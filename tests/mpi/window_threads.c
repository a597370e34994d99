/* One thread creates windows of all ranks while another creates windows of each node's ranks. */
#include <assert.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>

enum { ROUND_COUNT = 10 };

static void *use_windows(void *argument) {
  MPI_Comm communicator = *(MPI_Comm *)argument;
  int rank_count;
  MPI_Comm_size(communicator, &rank_count);
  for (int round = 0; round < ROUND_COUNT; round++) {
    int sum = 0;
    MPI_Win window;
    MPI_Win_create(&sum, sizeof sum, 1, MPI_INFO_NULL, communicator, &window);
    MPI_Win_fence(0, window);
    for (int rank = 0; rank < rank_count; rank++) MPI_Accumulate(&round, 1, MPI_INT, rank, 0, 1, MPI_INT, MPI_SUM, window);
    MPI_Win_fence(0, window);
    assert(sum == round * rank_count);
    MPI_Win_free(&window);
  }
  return NULL;
}

int main(int argc, char **argv) {
  int thread_level;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &thread_level);
  assert(thread_level == MPI_THREAD_MULTIPLE);
  MPI_Comm world = MPI_COMM_WORLD, node;
  MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  pthread_t thread;
  assert(pthread_create(&thread, NULL, use_windows, &node) == 0);
  use_windows(&world);
  assert(pthread_join(thread, NULL) == 0);
  puts("passed");
  return MPI_Finalize();
}
