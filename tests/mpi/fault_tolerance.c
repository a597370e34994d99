/* Under Open MPI 5's `--with-ft ulfm`, the last rank dies and the others continue without it. */
#include <assert.h>
#include <mpi.h>
#include <mpi-ext.h>
#include <signal.h>
#include <stdio.h>

int main(int argc, char **argv) {
  int rank, rank_count, error_class, one = 1, survivor_count;
  MPI_Comm survivors;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  int failed_rank = rank_count - 1;
  if (rank == failed_rank) {
    for (int peer = 0; peer < failed_rank; peer++)
      MPI_Recv(NULL, 0, MPI_INT, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    raise(SIGKILL);
  }
  MPI_Send(NULL, 0, MPI_INT, failed_rank, 0, MPI_COMM_WORLD);
  MPI_Error_class(MPI_Recv(NULL, 0, MPI_INT, failed_rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE), &error_class);
  assert(error_class == MPIX_ERR_PROC_FAILED);
  assert(MPIX_Comm_shrink(MPI_COMM_WORLD, &survivors) == MPI_SUCCESS);
  assert(MPI_Allreduce(&one, &survivor_count, 1, MPI_INT, MPI_SUM, survivors) == MPI_SUCCESS);
  if (rank == 0) printf("%d ranks survived\n", survivor_count);
  MPI_Comm_free(&survivors);
  return MPI_Finalize();
}
