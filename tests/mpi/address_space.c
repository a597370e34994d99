/* Prints the largest address space of any rank, in KiB, after all pairs have exchanged 1 MiB. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BLOCK_BYTES = 1 << 20 };

int main(int argc, char **argv) {
  int rank, size;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  char *sent = calloc(size, BLOCK_BYTES), *received = calloc(size, BLOCK_BYTES), line[256];
  MPI_Alltoall(sent, BLOCK_BYTES, MPI_BYTE, received, BLOCK_BYTES, MPI_BYTE, MPI_COMM_WORLD);

  long kib = 0, max_kib;
  FILE *status = fopen("/proc/self/status", "r");
  while (status && fgets(line, sizeof line, status)) sscanf(line, "VmSize: %ld", &kib);
  if (kib == 0) MPI_Abort(MPI_COMM_WORLD, 1);
  MPI_Reduce(&kib, &max_kib, 1, MPI_LONG, MPI_MAX, 0, MPI_COMM_WORLD);
  if (rank == 0) printf("%ld\n", max_kib);
  return MPI_Finalize();
}
