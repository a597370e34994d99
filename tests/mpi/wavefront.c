/* The communication pattern of NAS LU, class W: pipelined lower and upper sweeps over a grid of 32^3
 * cells with five values each, which is divided among the ranks in two dimensions. A rank receives
 * two edges, updates one plane and sends two edges, so small blocking messages alternate with tens of
 * microseconds of computation.
 *
 * The arithmetic is on integers, so the checksum does not depend on the rank count or the machine,
 * and any wrong message changes it.
 */
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>

enum { EXTENT = 32, VALUE_COUNT = 5, ITERATION_COUNT = 100, MIX_ROUND_COUNT = 8 };
/* With one ghost cell at each end of each axis. The last two axes are indexed from this rank's origin. */
static uint64_t grid[EXTENT + 2][EXTENT + 2][EXTENT + 2][VALUE_COUNT];
static MPI_Comm cartesian;
static MPI_Datatype edge_types[2];
static int extents[2];

static void update_cell(int plane, int row, int column, int step) {
  uint64_t *cell = grid[plane][row][column];
  for (int i = 0; i < VALUE_COUNT; i++)
    cell[i] += grid[plane - step][row][column][i] + 3 * grid[plane][row - step][column][i] +
               5 * grid[plane][row][column - step][i];
  for (int round = 0; round < MIX_ROUND_COUNT; round++)
    for (int i = 0; i < VALUE_COUNT; i++)
      cell[i] = (cell[i] ^ cell[(i + 1) % VALUE_COUNT] >> 29) * 0x9e3779b97f4a7c15 + 1;
}

static uint64_t *get_edge(int plane, int axis, int index) {
  return axis == 0 ? grid[plane][index][1] : grid[plane][1][index];
}

/* `step` is 1 for the lower sweep and -1 for the upper. */
static void sweep_grid(int step) {
  int first[2], last[2], sources[2], destinations[2];
  for (int axis = 0; axis < 2; axis++) {
    first[axis] = step > 0 ? 1 : extents[axis], last[axis] = extents[axis] + 1 - first[axis];
    MPI_Cart_shift(cartesian, axis, step, &sources[axis], &destinations[axis]);
  }
  for (int plane = step > 0 ? 1 : EXTENT; plane >= 1 && plane <= EXTENT; plane += step) {
    for (int axis = 0; axis < 2; axis++)
      MPI_Recv(get_edge(plane, axis, first[axis] - step), 1, edge_types[axis], sources[axis], 0, cartesian,
               MPI_STATUS_IGNORE);
    for (int row = first[0]; row != last[0] + step; row += step)
      for (int column = first[1]; column != last[1] + step; column += step) update_cell(plane, row, column, step);
    for (int axis = 0; axis < 2; axis++)
      MPI_Send(get_edge(plane, axis, last[axis]), 1, edge_types[axis], destinations[axis], 0, cartesian);
  }
}

int main(int argc, char **argv) {
  int rank, rank_count, dimensions[2] = {0, 0};
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
  MPI_Dims_create(rank_count, 2, dimensions);
  if (EXTENT % dimensions[0] || EXTENT % dimensions[1]) {
    fprintf(stderr, "wavefront: %d by %d ranks do not divide %d cells\n", dimensions[0], dimensions[1], EXTENT);
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  MPI_Cart_create(MPI_COMM_WORLD, 2, dimensions, (int[]){0, 0}, 0, &cartesian);
  for (int axis = 0; axis < 2; axis++) extents[axis] = EXTENT / dimensions[axis];
  MPI_Type_contiguous(extents[1] * VALUE_COUNT, MPI_UINT64_T, &edge_types[0]);
  MPI_Type_vector(extents[0], VALUE_COUNT, (EXTENT + 2) * VALUE_COUNT, MPI_UINT64_T, &edge_types[1]);
  for (int axis = 0; axis < 2; axis++) MPI_Type_commit(&edge_types[axis]);

  MPI_Barrier(cartesian);
  double seconds = -MPI_Wtime();
  for (int iteration = 0; iteration < ITERATION_COUNT; iteration++) sweep_grid(1), sweep_grid(-1);
  uint64_t checksum = 0;
  for (int plane = 1; plane <= EXTENT; plane++)
    for (int row = 1; row <= extents[0]; row++)
      for (int column = 1; column <= extents[1]; column++) checksum ^= grid[plane][row][column][0];
  MPI_Allreduce(MPI_IN_PLACE, &checksum, 1, MPI_UINT64_T, MPI_BXOR, cartesian);
  seconds += MPI_Wtime();
  if (rank == 0) printf("checksum %016" PRIx64 " after %.4f s\n", checksum, seconds);
  for (int axis = 0; axis < 2; axis++) MPI_Type_free(&edge_types[axis]);
  return MPI_Finalize();
}
