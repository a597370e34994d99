/* Jobs that an administrator has to diagnose.
 *
 *   incidents stuck|deadlock|stream|get STOP_FILE
 *
 * Each runs until STOP_FILE exists, except for the deadlock. Rank 0 prints "started". */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { BUFFER_BYTES = 1 << 20, STREAM_BYTES = 2000, STUCK_RANK = 2 };

static char sent[BUFFER_BYTES], received[BUFFER_BYTES];
static int rank, size;
static const char *stop_file;

/* Rank 0 exchanges a message with each other rank, and those exchange none with each other. The
 * first byte tells them whether to stop. */
static int exchange_with_root(int bytes) {
  sent[0] = rank == 0 && access(stop_file, F_OK) == 0;
  for (int peer = 0; peer < size; peer++) {
    if ((rank == 0) == (peer == 0)) continue;
    MPI_Sendrecv(sent, bytes, MPI_CHAR, peer, 0, received, bytes, MPI_CHAR, peer, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
  }
  return rank == 0 ? sent[0] : received[0];
}

static void receive_from(int source) {
  MPI_Recv(received, 1, MPI_CHAR, source, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* The ranks below the stuck one wait for it in a chain of receives, and the others in a barrier. */
static void run_stuck(void) {
  while (rank == STUCK_RANK && access(stop_file, F_OK) != 0) usleep(20000);
  if (rank < STUCK_RANK) receive_from(rank + 1);
  if (rank > 0 && rank <= STUCK_RANK) MPI_Send(sent, 1, MPI_CHAR, rank - 1, 1, MPI_COMM_WORLD);
  MPI_Barrier(MPI_COMM_WORLD);
}

/* Rank 0 reads the last rank's window. */
static void run_get(void) {
  char *memory;
  MPI_Win window;
  MPI_Win_allocate(BUFFER_BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
  MPI_Win_lock_all(0, window);
  while (rank == 0 && access(stop_file, F_OK) != 0) {
    MPI_Get(received, BUFFER_BYTES, MPI_CHAR, size - 1, 0, BUFFER_BYTES, MPI_CHAR, window);
    MPI_Win_flush(size - 1, window);
  }
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (argc != 3) MPI_Abort(MPI_COMM_WORLD, 2);
  stop_file = argv[2];
  /* A large message makes Open MPI expose memory, which starts the provider's progress thread. */
  exchange_with_root(BUFFER_BYTES);
  if (rank == 0) {
    puts("started");
    fflush(stdout);
  }
  if (strcmp(argv[1], "stuck") == 0) {
    run_stuck();
  } else if (strcmp(argv[1], "deadlock") == 0) {
    receive_from((rank + 1) % size);
  } else if (strcmp(argv[1], "get") == 0) {
    run_get();
  } else {
    while (!exchange_with_root(STREAM_BYTES)) continue;
  }
  MPI_Finalize();
  return 0;
}
