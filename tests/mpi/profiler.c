/* A PMPI profiler, for linking into a program or as a shared library. It counts MPI_Allreduce. */
#include <mpi.h>
#include <stdio.h>

static int call_count;

int MPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  call_count++;
  return PMPI_Allreduce(input, output, count, type, op, comm);
}

int MPI_Finalize(void) {
  fprintf(stderr, "profiler saw %d\n", call_count);
  return PMPI_Finalize();
}
