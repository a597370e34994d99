/* Checks the calls that `trunkline exec` interposes. Each argument names a scenario; see `scenarios`.
 * The first may be `multiple`, which requests MPI_THREAD_MULTIPLE. Rank 0 prints "passed" at the end.
 */
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define CHECK(condition, ...)                                                   \
  if (!(condition)) {                                                           \
    fprintf(stderr, "rank %d, line %d: %s: ", world_rank, __LINE__, #condition); \
    fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), MPI_Abort(WORLD, 1);     \
  }

enum { MAX_COUNT = 140001, LARGE_BYTES = 8 << 20 };
static int world_rank, world_size;
static char *program_path;

static int get_value(int source, int target, int index) { return source * 1000003 + target * 10007 + index; }

/* Describes `count` ints, in a way that depends on `variant`, as one element with gaps of `*stride`. */
static MPI_Datatype create_block_type(int variant, int count, int *stride) {
  MPI_Datatype type, vector;
  *stride = variant == 2 ? 2 : 1;
  if (variant == 2) {
    MPI_Type_vector(count, 1, 2, MPI_INT, &vector);
    MPI_Type_create_resized(vector, 0, 2L * count * sizeof(int), &type);
    MPI_Type_free(&vector);
  } else {
    MPI_Type_contiguous(count, MPI_INT, &type);
  }
  MPI_Type_commit(&type);
  return type;
}

/* Ranks use MPI_INT, a contiguous type or a strided one, all with the same signature. */
static void check_movement(MPI_Comm comm, int count, int is_in_place) {
  int rank, size, stride;
  MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &size);
  MPI_Datatype block = create_block_type(rank % 3, count, &stride), type = rank % 3 ? block : MPI_INT;
  int type_count = rank % 3 ? 1 : count, total = size * count;
  int *input = malloc(total * sizeof(int)), *output = calloc(2 * total, sizeof(int));
  void *source = is_in_place ? MPI_IN_PLACE : input;

  for (int i = 0; i < count; i++) input[i] = output[(rank * count + i) * stride] = get_value(rank, 0, i);
  MPI_Allgather(source, count, MPI_INT, output, type_count, type, comm);
  for (int i = 0; i < total; i++)
    CHECK(output[i * stride] == get_value(i / count, 0, i % count), "allgather of %d, index %d", count, i);

  for (int i = 0; i < total; i++) input[i] = get_value(rank, i / count, i % count);
  for (int i = 0; i < total; i++) output[i * stride] = is_in_place ? input[i] : -1;
  MPI_Alltoall(source, count, MPI_INT, output, type_count, type, comm);
  for (int i = 0; i < total; i++)
    CHECK(output[i * stride] == get_value(i / count, rank, i % count), "alltoall of %d, index %d", count, i);

  int root = size - 1;
  for (int i = 0; i < count; i++) output[i * stride] = rank == root ? get_value(root, 1, i) : -1;
  MPI_Bcast(output, type_count, type, root, comm);
  for (int i = 0; i < count; i++) CHECK(output[i * stride] == get_value(root, 1, i), "bcast of %d, index %d", count, i);
  for (int i = 0; stride == 2 && i < total; i++) CHECK(output[2 * i + 1] == 0, "gap %d was written", i);

  for (int i = 0; i < count; i++) input[i] = output[i] = rank + i;
  MPI_Allreduce(source, output, count, MPI_INT, MPI_SUM, comm);
  for (int i = 0; i < count; i++) CHECK(output[i] == size * i + size * root / 2, "allreduce of %d, index %d", count, i);

  memcpy(output, input, count * sizeof(int));
  MPI_Reduce(rank == root ? source : input, rank == root ? output : NULL, count, MPI_INT, MPI_MAX, root, comm);
  for (int i = 0; i < count; i++) CHECK(output[i] == rank + i, "reduce of %d, index %d", count, i);
  MPI_Barrier(comm);
  MPI_Type_free(&block), free(input), free(output);
}

static void check_sizes(MPI_Comm comm) {
  static const int counts[] = {1, 3, 40, 300, 1024, 5001, MAX_COUNT};
  for (int i = 0; i < 2 * LENGTH(counts); i++) check_movement(comm, counts[i / 2], i % 2);
}

static void check_results(void) {
  MPI_Comm part;
  check_sizes(WORLD);
  MPI_Comm_split(WORLD, world_rank % 3 == 1, -world_rank, &part);
  check_sizes(part);
  MPI_Comm_free(&part);
}

/* Compares each operator with MPI_Reduce_local, which the library always runs. */
static void check_operator(MPI_Datatype type, MPI_Op op, void (*fill)(void *, int, int), int index) {
  enum { COUNT = 37 };
  _Alignas(16) char input[COUNT * 16], output[COUNT * 16], expected[COUNT * 16];
  int size;
  MPI_Type_size(type, &size);
  for (int rank = 0; rank < world_size; rank++) {
    for (int i = 0; i < COUNT; i++) fill((rank ? input : expected) + i * size, size, (rank * 5 + i * i) % 7 - 2);
    if (rank) MPI_Reduce_local(input, expected, COUNT, type, op);
  }
  for (int i = 0; i < COUNT; i++) fill(input + i * size, size, (world_rank * 5 + i * i) % 7 - 2);
  MPI_Allreduce(input, output, COUNT, type, op, WORLD);
  CHECK(!memcmp(output, expected, COUNT * size), "combination %d", index);
}

static void fill_signed(void *element, int size, int value) { memcpy(element, &(int64_t){value}, size); }
/* Small values, as Open MPI's vectorized operators saturate, and treat some unsigned types as signed. */
static void fill_unsigned(void *element, int size, int value) { fill_signed(element, size, abs(value) % 3); }
static void fill_real(void *element, int size, int value) {
  if (size == 4) *(float *)element = value + 0.5;
  if (size == 8) *(double *)element = value + 0.5;
}
static void fill_complex(void *element, int size, int value) {
  fill_real(element, size / 2, value), fill_real((char *)element + size / 2, size / 2, 2 * value);
}

static void check_operators(void) {
  MPI_Op ops[] = {MPI_SUM, MPI_MAX, MPI_MIN, MPI_PROD, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR};
  const struct {
    MPI_Datatype type;
    void (*fill)(void *, int, int);
    int op_count;
  } types[] = {
      {MPI_INT, fill_signed, 10},       {MPI_LONG, fill_signed, 10},          {MPI_SHORT, fill_signed, 10},
      {MPI_INT8_T, fill_signed, 3},     {MPI_UINT8_T, fill_unsigned, 10},     {MPI_UINT16_T, fill_unsigned, 10},
      {MPI_UNSIGNED, fill_unsigned, 10}, {MPI_UINT64_T, fill_unsigned, 10},   {MPI_INTEGER, fill_signed, 7},
      {MPI_FLOAT, fill_real, 4},        {MPI_DOUBLE, fill_real, 4},           {MPI_DOUBLE_PRECISION, fill_real, 4},
      {MPI_C_FLOAT_COMPLEX, fill_complex, 1}, {MPI_C_DOUBLE_COMPLEX, fill_complex, 1},
  };
  for (int t = 0; t < LENGTH(types); t++)
    for (int o = 0; o < types[t].op_count; o++) check_operator(types[t].type, ops[o], types[t].fill, 100 * t + o);
  unsigned own = world_rank ? 1 : 1u << 31, largest;
  MPI_Allreduce(&own, &largest, 1, MPI_UNSIGNED, MPI_MAX, WORLD);
  CHECK(largest == 1u << 31, "%u", largest);
}

/* Ranks arrive in a different order in each round. */
static void check_reproducibility(void) {
  static double input[MAX_COUNT], output[MAX_COUNT], first[MAX_COUNT];
  srand48(world_rank);
  for (int i = 0; i < MAX_COUNT; i++) input[i] = (drand48() - 0.5) * (1L << lrand48() % 40);
  for (int count = 50; count; count = count < MAX_COUNT ? MAX_COUNT : 0)
    for (int round = 0; round < 4; round++) {
      usleep((world_rank + round) % world_size * 300);
      MPI_Allreduce(input, output, count, MPI_DOUBLE, MPI_SUM, WORLD);
      if (round == 0) memcpy(first, output, sizeof first), MPI_Bcast(first, count, MPI_DOUBLE, 0, WORLD);
      CHECK(!memcmp(first, output, count * sizeof(double)), "%d elements, round %d", count, round);
    }
}

static void check_rank_sum(MPI_Comm comm, int expected) {
  int sum;
  MPI_Allreduce(&world_rank, &sum, 1, MPI_INT, MPI_SUM, comm);
  CHECK(sum == expected, "%d, expected %d", sum, expected);
}

/* Each new communicator reuses the last one's handle, with other members. */
static void check_communicators(void) {
  enum { DUPLICATE_COUNT = 20 };
  MPI_Comm part, duplicates[DUPLICATE_COUNT], inter, merged;
  for (int modulus = 1; modulus <= 2 * world_size; modulus++) {
    int divisor = modulus % world_size + 1, expected = 0;
    MPI_Comm_split(WORLD, world_rank % divisor, 0, &part);
    for (int rank = world_rank % divisor; rank < world_size; rank += divisor) expected += rank;
    check_rank_sum(part, expected);
    MPI_Comm_free(&part);
  }
  int lower_count = world_size / 2, is_upper = world_rank >= lower_count;
  int total = world_size * (world_size - 1) / 2, sums[] = {lower_count * (lower_count - 1) / 2, 0};
  sums[1] = total - sums[0];
  MPI_Comm_split(WORLD, is_upper, 0, &part);
  for (int i = 0; i < DUPLICATE_COUNT; i++) MPI_Comm_dup(part, &duplicates[i]), check_rank_sum(duplicates[i], sums[is_upper]);
  MPI_Intercomm_create(part, 0, WORLD, is_upper ? 0 : lower_count, 0, &inter);
  check_rank_sum(inter, sums[!is_upper]);
  MPI_Intercomm_merge(inter, !is_upper, &merged);
  check_rank_sum(merged, total), check_rank_sum(MPI_COMM_SELF, world_rank);
  MPI_Comm_free(&merged), MPI_Comm_free(&inter), MPI_Comm_free(&part);
  /* The rest stay, and share one group. */
  for (int i = 0; i < DUPLICATE_COUNT / 2; i++) MPI_Comm_free(&duplicates[i]);
}

static int reduce_in_callback(MPI_Comm comm, int key, void *value, void *state) {
  return MPI_Allreduce(MPI_IN_PLACE, &key, 1, MPI_INT, MPI_MAX, comm);
}

/* A communicator's first collective runs while it is freed, and the next one reuses its handle. */
static void check_delete_callback(void) {
  MPI_Comm comm;
  int key, expected = 0;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, reduce_in_callback, &key, NULL);
  MPI_Comm_split(WORLD, 0, -world_rank, &comm), MPI_Comm_set_attr(comm, key, NULL), MPI_Comm_free(&comm);
  MPI_Comm_split(WORLD, world_rank == 0, 0, &comm);
  for (int rank = 1; world_rank && rank < world_size; rank++) expected += rank;
  check_rank_sum(comm, expected);
  MPI_Comm_free(&comm), MPI_Comm_free_keyval(&key);
}

/* The send buffer is MPI_BOTTOM, and the receive type repeats one from MPI_Type_create_f90_integer. */
static void check_special_types(void) {
  int own = world_rank, *ranks = malloc(world_size * sizeof *ranks);
  MPI_Aint address;
  MPI_Datatype integer, absolute, repeated;
  MPI_Get_address(&own, &address), MPI_Type_create_f90_integer(9, &integer);
  MPI_Type_create_hindexed_block(1, 1, &address, integer, &absolute), MPI_Type_commit(&absolute);
  MPI_Type_contiguous(1, integer, &repeated), MPI_Type_commit(&repeated);
  MPI_Allgather(MPI_BOTTOM, 1, absolute, ranks, 1, repeated, WORLD);
  for (int rank = 0; rank < world_size; rank++) CHECK(ranks[rank] == rank, "%d at index %d", ranks[rank], rank);
  MPI_Type_free(&absolute), MPI_Type_free(&repeated), free(ranks);
}

static int error_count, last_error_class;
static void record_error(MPI_Comm *comm, int *code, ...) { error_count++, MPI_Error_class(*code, &last_error_class); }

static void expect_error(int expected_class) {
  CHECK(error_count == 1 && last_error_class == expected_class, "%d errors of class %d, expected %d", error_count,
        last_error_class, expected_class);
  error_count = 0;
}

static void check_errors(void) {
  MPI_Comm comm;
  MPI_Errhandler handler;
  MPI_Datatype uncommitted;
  int input[64] = {0}, output[64];
  MPI_Comm_dup(WORLD, &comm);
  MPI_Comm_create_errhandler(record_error, &handler), MPI_Comm_set_errhandler(comm, handler);
  /* Open MPI reports overlapping buffers there. */
  MPI_Comm_set_errhandler(WORLD, handler), MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
  MPI_Type_contiguous(2, MPI_INT, &uncommitted);
  MPI_Allreduce(input, output, -1, MPI_INT, MPI_SUM, comm), expect_error(MPI_ERR_COUNT);
  MPI_Allreduce(input, output, 1, MPI_DOUBLE, MPI_BAND, comm), expect_error(MPI_ERR_OP);
  MPI_Allreduce(input, input, 8, MPI_INT, MPI_SUM, comm), expect_error(MPI_ERR_BUFFER);
  MPI_Alltoall(input, 1, MPI_DATATYPE_NULL, output, 1, MPI_INT, comm), expect_error(MPI_ERR_TYPE);
  MPI_Allgather(input, 1, uncommitted, output, 1, uncommitted, comm), expect_error(MPI_ERR_TYPE);
  MPI_Bcast(input, 1, MPI_INT, world_size, comm), expect_error(MPI_ERR_ROOT);
  MPI_Barrier(MPI_COMM_NULL), expect_error(MPI_ERR_COMM);
  MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
  check_rank_sum(comm, world_size * (world_size - 1) / 2);
  MPI_Type_free(&uncommitted), MPI_Errhandler_free(&handler), MPI_Comm_free(&comm);
}

/* The peer reaches the barrier only after an operation that needs rank 0 to make progress in it. */
static void check_progress(void) {
  char *buffer = calloc(LARGE_BYTES, 1);
  for (int peer = 1; peer; peer = peer < world_size - 1 ? world_size - 1 : 0)
    for (int is_send = 0; is_send < 2; is_send++) {
      MPI_Request request = MPI_REQUEST_NULL;
      MPI_Datatype strided;
      MPI_Type_vector(LARGE_BYTES / 128, 64, 128, MPI_BYTE, &strided), MPI_Type_commit(&strided);
      if (world_rank == 0 && is_send) MPI_Issend(buffer, 1, strided, peer, 0, WORLD, &request);
      if (world_rank == 0 && !is_send) MPI_Irecv(buffer, 1, strided, peer, 0, WORLD, &request);
      if (world_rank == peer) usleep(40000);
      if (world_rank == peer && is_send) MPI_Recv(buffer, 1, strided, 0, 0, WORLD, MPI_STATUS_IGNORE);
      if (world_rank == peer && !is_send) MPI_Ssend(buffer, 1, strided, 0, 0, WORLD);
      MPI_Barrier(WORLD);
      MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_Type_free(&strided);
    }
  free(buffer);
}

static long count_sleeps(void) {
  struct rusage usage;
  getrusage(1 /* RUSAGE_THREAD */, &usage);
  return usage.ru_nvcsw;
}

/* Rank 0 is late, and the others wait for it in MPI_Recv, in MPI_Wait and in a barrier. */
static void wait_for_late_rank(void) {
  for (int method = 0; method < 3; method++) {
    MPI_Request request;
    if (world_rank == 0) usleep(300000);
    for (int rank = 1; world_rank == 0 && method < 2 && rank < world_size; rank++) MPI_Send(NULL, 0, MPI_BYTE, rank, 0, WORLD);
    if (world_rank && method == 0) MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    if (world_rank && method == 1) MPI_Irecv(NULL, 0, MPI_BYTE, 0, 0, WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (method == 2) MPI_Barrier(WORLD);
  }
}

/* A sleep is a voluntary context switch; a yield is not. */
static void check_polling(void) {
  MPI_Request request;
  int flag;
  MPI_Irecv(NULL, 0, MPI_BYTE, world_rank, 1, WORLD, &request);
  long initial_count = count_sleeps();
  for (double end = MPI_Wtime() + 0.1; MPI_Wtime() < end;)
    MPI_Test(&request, &flag, MPI_STATUS_IGNORE), MPI_Iprobe(world_rank, 2, WORLD, &flag, MPI_STATUS_IGNORE);
  long sleep_count = count_sleeps() - initial_count;
  CHECK(sleep_count < 5, "%ld sleeps", sleep_count);
  MPI_Send(NULL, 0, MPI_BYTE, world_rank, 1, WORLD), MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void *reduce_repeatedly(void *comm) {
  for (int round = 0; round < 20; round++) check_rank_sum(*(MPI_Comm *)comm, world_size * (world_size - 1) / 2);
  return NULL;
}

static void check_threads(void) {
  MPI_Comm comms[3] = {WORLD};
  pthread_t threads[3];
  for (int i = 1; i < 3; i++) MPI_Comm_dup(WORLD, &comms[i]);
  for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, reduce_repeatedly, &comms[(i + world_rank) % 3]);
  for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
  for (int i = 1; i < 3; i++) MPI_Comm_free(&comms[i]);
}

static void reduce_over_merged(MPI_Comm inter, int is_child) {
  MPI_Comm merged;
  int one = 1, count, size;
  MPI_Intercomm_merge(inter, is_child, &merged), MPI_Comm_size(merged, &size);
  MPI_Allreduce(&one, &count, 1, MPI_INT, MPI_SUM, merged);
  CHECK(count == size, "%d of %d", count, size);
  MPI_Barrier(merged), MPI_Comm_free(&merged), MPI_Comm_disconnect(&inter);
}

static void check_spawn(void) {
  MPI_Comm inter;
  MPI_Comm_spawn(program_path, MPI_ARGV_NULL, 2, MPI_INFO_NULL, 0, WORLD, &inter, MPI_ERRCODES_IGNORE);
  reduce_over_merged(inter, 0);
  char *programs[] = {program_path, program_path}, *one[] = {"wildcard", NULL}, **arguments[] = {one, one};
  MPI_Comm_spawn_multiple(2, programs, arguments, (int[]){1, 1}, (MPI_Info[]){MPI_INFO_NULL, MPI_INFO_NULL}, 1, WORLD,
                          &inter, MPI_ERRCODES_IGNORE);
  reduce_over_merged(inter, 0);
}

static void check_session(void) {
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
  MPI_Session session;
  MPI_Group group;
  MPI_Comm comm;
  MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
  MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
  MPI_Comm_create_from_group(group, "interposed", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
  check_rank_sum(comm, world_size * (world_size - 1) / 2);
  MPI_Comm_free(&comm), MPI_Group_free(&group), MPI_Session_finalize(&session);
#else
  CHECK(0, "this library has no sessions");
#endif
}

static int run_last_barrier(MPI_Comm comm, int key, void *value, void *state) { return MPI_Barrier(WORLD); }

/* Odd ranks enter the barrier from within MPI_Finalize. It must be the last scenario. */
static void check_finalize_callback(void) {
  int key;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, run_last_barrier, &key, NULL);
  if (world_rank % 2) MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
  else MPI_Barrier(WORLD);
}

/* A message of the start-up agreement would match this receive. */
static void check_wildcard(void) {
  int value;
  MPI_Status status;
  MPI_Sendrecv(&world_rank, 1, MPI_INT, (world_rank + 1) % world_size, 5, &value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
  CHECK(status.MPI_TAG == 5 && value == status.MPI_SOURCE, "tag %d", status.MPI_TAG);
  check_rank_sum(WORLD, world_size * (world_size - 1) / 2);
}

static const struct {
  const char *name;
  void (*run)(void);
} scenarios[] = {
    {"results", check_results},   {"operators", check_operators},         {"reproducibility", check_reproducibility},
    {"errors", check_errors},     {"communicators", check_communicators}, {"progress", check_progress},
    {"late", wait_for_late_rank}, {"polling", check_polling},             {"threads", check_threads},
    {"spawn", check_spawn},       {"session", check_session},             {"finalize", check_finalize_callback},
    {"wildcard", check_wildcard}, {"delete", check_delete_callback},    {"types", check_special_types},
};

int main(int argc, char **argv) {
  int is_multiple = argc > 1 && !strcmp(argv[1], "multiple"), level;
  MPI_Comm parent;
  MPI_Init_thread(&argc, &argv, is_multiple ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
  MPI_Comm_rank(WORLD, &world_rank), MPI_Comm_size(WORLD, &world_size), MPI_Comm_get_parent(&parent);
  program_path = argv[0];
  int is_child = parent != MPI_COMM_NULL;
  if (is_child) MPI_Barrier(WORLD), reduce_over_merged(parent, 1);
  for (int i = 1 + is_multiple; i < argc; i++) {
    int index = 0;
    while (index < LENGTH(scenarios) && strcmp(scenarios[index].name, argv[i])) index++;
    CHECK(index < LENGTH(scenarios), "no scenario %s", argv[i]);
    scenarios[index].run();
  }
  MPI_Finalize();
  if (world_rank == 0 && !is_child) puts("passed");
}
