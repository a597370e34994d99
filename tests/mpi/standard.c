/* MPI programs whose results depend on the library's settings. The arguments name the cases. */
#include <assert.h>
#include <dlfcn.h>
#include <mpi.h>
#include <rdma/fabric.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) (sizeof(array) / sizeof *(array))
static int rank, rank_count, last_rank;
static const char *program;

/* Element counts below and above the libraries' eager limits. */
static const int COUNTS[] = {2, 50000};

static void receive_matched(void *buffer, int count, MPI_Datatype datatype) {
  MPI_Message message;
  MPI_Mprobe(0, 0, WORLD, &message, MPI_STATUS_IGNORE);
  MPI_Mrecv(buffer, count, datatype, &message, MPI_STATUS_IGNORE);
}

static void check_strided_matched_receive(void) {
  for (size_t size_index = 0; size_index < LENGTH(COUNTS); size_index++) {
    int count = COUNTS[size_index], *values = calloc(2 * count, sizeof *values);
    if (rank == 0) {
      for (int i = 0; i < count; i++) values[i] = i + 1;
      for (int peer = 1; peer < rank_count; peer++) MPI_Send(values, count, MPI_INT, peer, 0, WORLD);
    } else {
      MPI_Datatype strided;
      MPI_Type_vector(count, 1, 2, MPI_INT, &strided);
      MPI_Type_commit(&strided);
      receive_matched(values, 1, strided);
      MPI_Type_free(&strided);
      for (int i = 0; i < count; i++) assert(values[2 * i] == i + 1 && values[2 * i + 1] == 0);
    }
    free(values);
  }
}

static void check_synchronous_matched_receive(void) {
  int value = -1;
  if (rank == 0) {
    for (int peer = 1; peer < rank_count; peer++) MPI_Ssend(&peer, 1, MPI_INT, peer, 0, WORLD);
  } else {
    receive_matched(&value, 1, MPI_INT);
    assert(value == rank);
  }
}

/* The shared communicator has exactly the ranks with this host name, and they share a window. */
static void check_shared_memory(void) {
  char own_host[256] = "", hosts[rank_count][sizeof own_host];
  gethostname(own_host, sizeof own_host - 1);
  MPI_Allgather(own_host, sizeof own_host, MPI_CHAR, hosts, sizeof own_host, MPI_CHAR, WORLD);
  int node_ranks[rank_count], expected_size = 0, node_size, unit, *segment;
  for (int peer = 0; peer < rank_count; peer++)
    if (!strcmp(hosts[peer], own_host)) node_ranks[expected_size++] = peer;

  MPI_Comm node;
  MPI_Win window;
  MPI_Aint segment_bytes;
  MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node);
  MPI_Comm_size(node, &node_size);
  assert(node_size == expected_size);
  MPI_Win_allocate_shared(sizeof *segment, 1, MPI_INFO_NULL, node, &segment, &window);
  *segment = rank;
  MPI_Win_fence(0, window);
  for (int index = 0; index < node_size; index++) {
    MPI_Win_shared_query(window, index, &segment_bytes, &unit, &segment);
    assert(segment_bytes == sizeof *segment && *segment == node_ranks[index]);
  }
  MPI_Win_free(&window);
  MPI_Comm_free(&node);
}

union element {
  int as_int;
  long as_long;
  float as_float;
  double as_double;
};

static union element convert_to_element(int value, MPI_Datatype datatype) {
  union element element = {.as_long = 0};
  if (datatype == MPI_INT) element.as_int = value;
  if (datatype == MPI_LONG) element.as_long = value;
  if (datatype == MPI_FLOAT) element.as_float = value;
  if (datatype == MPI_DOUBLE) element.as_double = value;
  return element;
}

/* Rank 0 applies each operation to single elements of the last rank, with and without a fetch. */
static void check_accumulates(void) {
  enum { INITIAL = 12, OPERAND = -6 };
  const MPI_Datatype datatypes[] = {MPI_INT, MPI_LONG, MPI_FLOAT, MPI_DOUBLE};
  const struct { MPI_Op operation; int expected, is_integer_only; } cases[] = {
      {MPI_MAX, INITIAL, 0},           {MPI_MIN, OPERAND, 0},           {MPI_SUM, INITIAL + OPERAND, 0},
      {MPI_PROD, INITIAL * OPERAND, 0}, {MPI_REPLACE, OPERAND, 0},      {MPI_BAND, INITIAL & OPERAND, 1},
      {MPI_BOR, INITIAL | OPERAND, 1}, {MPI_BXOR, INITIAL ^ OPERAND, 1}, {MPI_LAND, 1, 1},
      {MPI_LOR, 1, 1},                 {MPI_LXOR, 0, 1}};
  union element(*targets)[2];
  MPI_Win window;
  MPI_Win_allocate(LENGTH(cases) * sizeof *targets, sizeof **targets, MPI_INFO_NULL, WORLD, &targets, &window);
  for (size_t type_index = 0; type_index < LENGTH(datatypes); type_index++) {
    MPI_Datatype datatype = datatypes[type_index];
    int is_integer = datatype == MPI_INT || datatype == MPI_LONG;
    union element initial = convert_to_element(INITIAL, datatype), operand = convert_to_element(OPERAND, datatype);
    union element fetched[LENGTH(cases)] = {{.as_long = 0}};
    for (size_t i = 0; i < LENGTH(cases); i++) targets[i][0] = targets[i][1] = initial;
    MPI_Win_fence(0, window);
    for (size_t i = 0; rank == 0 && i < LENGTH(cases); i++) {
      if (cases[i].is_integer_only && !is_integer) continue;
      MPI_Fetch_and_op(&operand, &fetched[i], datatype, last_rank, 2 * i, cases[i].operation, window);
      MPI_Accumulate(&operand, 1, datatype, last_rank, 2 * i + 1, 1, datatype, cases[i].operation, window);
    }
    MPI_Win_fence(0, window);
    for (size_t i = 0; i < LENGTH(cases); i++) {
      if (cases[i].is_integer_only && !is_integer) continue;
      long expected = convert_to_element(cases[i].expected, datatype).as_long;
      assert(rank != 0 || fetched[i].as_long == initial.as_long);
      assert(rank != last_rank || (targets[i][0].as_long == expected && targets[i][1].as_long == expected));
    }
  }
  MPI_Win_free(&window);
}

/* Each rank writes to memory that the next has attached, twice, so that cached regions go stale. */
static void check_dynamic_window(void) {
  int targets[2] = {-1, -1}, next = (rank + 1) % rank_count;
  MPI_Aint own_address, addresses[rank_count];
  MPI_Win window;
  MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
  for (size_t i = 0; i < LENGTH(targets); i++) {
    MPI_Win_attach(window, &targets[i], sizeof targets[i]);
    MPI_Get_address(&targets[i], &own_address);
    MPI_Allgather(&own_address, 1, MPI_AINT, addresses, 1, MPI_AINT, WORLD);
    MPI_Win_fence(0, window);
    MPI_Put(&next, 1, MPI_INT, next, addresses[next], 1, MPI_INT, window);
    MPI_Win_fence(0, window);
    assert(targets[i] == rank);
    MPI_Win_detach(window, &targets[i]);
  }
  MPI_Win_free(&window);
}

/* Ranks 0 and 1 share a node and a dynamic window. During each accumulate of rank 0, rank 1 attaches
 * a page below the accumulate's target, which moves that target's entry in the table of regions. */
static void check_concurrent_attach(void) {
  enum { ROUND_COUNT = 30, ATTACH_DELAY_MICROSECONDS = 1000 };
  MPI_Comm pair;
  MPI_Comm_split(WORLD, rank < 2 ? 0 : MPI_UNDEFINED, rank, &pair);
  if (pair == MPI_COMM_NULL) return;
  size_t page_bytes = getpagesize();
  char *pages = aligned_alloc(page_bytes, (ROUND_COUNT + 2) * page_bytes);
  long *counter = (long *)(pages + ROUND_COUNT * page_bytes), one = 1, previous;
  MPI_Aint address;
  MPI_Win window;
  MPI_Win_create_dynamic(MPI_INFO_NULL, pair, &window);
  *counter = 0;
  /* During an attach Open MPI cannot find the highest region, on any transport. That one is unused. */
  for (int index = ROUND_COUNT; index < ROUND_COUNT + 2; index++) MPI_Win_attach(window, pages + index * page_bytes, 8);
  MPI_Get_address(counter, &address);
  MPI_Bcast(&address, 1, MPI_AINT, 1, pair);
  MPI_Win_lock_all(0, window);
  for (int round = 0; round < ROUND_COUNT; round++) {
    MPI_Barrier(pair);
    if (rank == 0) {
      MPI_Fetch_and_op(&one, &previous, MPI_LONG, 1, address, MPI_SUM, window);
      MPI_Win_flush(1, window);
      assert(previous == round);
    } else {
      usleep(ATTACH_DELAY_MICROSECONDS);
      MPI_Win_attach(window, pages + round * page_bytes, 8);
    }
  }
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
  MPI_Comm_free(&pair);
  free(pages);
}

/* MPICH probes and then receives from any source here. Each rank gets edge lists of different
 * lengths from itself and from the others, so a receive of the wrong list changes its degree. */
static void check_distributed_graph(void) {
  enum { ROUND_COUNT = 100 };
  int degree = 0, destinations[2 * rank_count], in_degree, out_degree, is_weighted;
  for (int peer = 0; peer < rank_count; peer++) {
    destinations[degree++] = peer;
    if (peer != rank) destinations[degree++] = peer;
  }
  for (int round = 0; round < ROUND_COUNT; round++) {
    MPI_Comm graph;
    /* The destinations also serve as weights. */
    MPI_Dist_graph_create(WORLD, 1, &rank, &degree, destinations, destinations, MPI_INFO_NULL, 0, &graph);
    MPI_Dist_graph_neighbors_count(graph, &in_degree, &out_degree, &is_weighted);
    assert(in_degree == degree && out_degree == degree);
    MPI_Comm_free(&graph);
  }
}

/* All ranks swap one word of the last rank at once. In each round exactly one finds the old value. */
static void check_contended_swaps(void) {
  enum { ROUND_COUNT = 20 };
  int *word, found, winner_count;
  MPI_Win window;
  MPI_Win_allocate(sizeof *word, 1, MPI_INFO_NULL, WORLD, &word, &window);
  *word = 0;
  MPI_Win_fence(0, window);
  for (int old = 0, new = 1; old < ROUND_COUNT; old++, new++) {
    MPI_Compare_and_swap(&new, &old, &found, MPI_INT, last_rank, 0, window);
    MPI_Win_fence(0, window);
    int is_winner = found == old;
    MPI_Allreduce(&is_winner, &winner_count, 1, MPI_INT, MPI_SUM, WORLD);
    assert(winner_count == 1);
  }
  MPI_Win_free(&window);
}

/* The memory is unmapped after its last epoch but before MPI_Win_free, as own transports allow. */
static void check_early_unmap(void) {
  enum { WINDOW_BYTES = 1 << 16 };
  int *words = mmap(NULL, WINDOW_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  int next = (rank + 1) % rank_count;
  MPI_Win window;
  MPI_Win_create(words, WINDOW_BYTES, 1, MPI_INFO_NULL, WORLD, &window);
  MPI_Win_fence(0, window);
  MPI_Put(&next, 1, MPI_INT, next, 0, 1, MPI_INT, window);
  MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
  assert(words[0] == rank);
  munmap(words, WINDOW_BYTES);
  MPI_Win_free(&window);
}

/* Every root gathers blocks of sizes around the limits between the libraries' protocols. */
static void check_gathers(void) {
  enum { MIN_COUNT = 256, MAX_COUNT = 32768 };
  int *block = malloc(MAX_COUNT * sizeof *block), *blocks = malloc(rank_count * MAX_COUNT * sizeof *blocks);
  for (int root = 0; root < rank_count; root++) {
    for (int count = MIN_COUNT; count <= MAX_COUNT; count *= 2) {
      for (int i = 0; i < count; i++) block[i] = rank * count + i;
      MPI_Gather(block, count, MPI_INT, blocks, count, MPI_INT, root, WORLD);
      for (int i = 0; rank == root && i < rank_count * count; i++) assert(blocks[i] == i);
    }
  }
  free(block);
  free(blocks);
}

static long get_peak_bytes(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

/* The last rank floods rank 0, which waits for rank 1. That rank releases both once the flood has
 * stalled or ended. */
static void check_flood(void) {
  enum { MESSAGE_BYTES = 8000, MAX_MESSAGE_COUNT = 4000, BATCH_SIZE = 100, MAX_GROWTH_BYTES = 16 << 20 };
  enum { FLOOD_TAG, PROGRESS_TAG, RELEASE_TAG, STALL_SECONDS = 1 };
  static int message[MESSAGE_BYTES / sizeof(int)];
  long initial_bytes = get_peak_bytes();
  int is_done = 0, is_more = 1;
  MPI_Request request;
  MPI_Status status;
  if (rank == last_rank) {
    MPI_Irecv(NULL, 0, MPI_INT, 1, RELEASE_TAG, WORLD, &request);
    for (message[0] = 0; message[0] < MAX_MESSAGE_COUNT && !is_done; message[0]++) {
      if (message[0] % BATCH_SIZE == 0) MPI_Send(&is_more, 1, MPI_INT, 1, PROGRESS_TAG, WORLD);
      MPI_Send(message, LENGTH(message), MPI_INT, 0, FLOOD_TAG, WORLD);
      MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    }
    is_more = 0;
    MPI_Send(&is_more, 1, MPI_INT, 1, PROGRESS_TAG, WORLD);
    MPI_Send(NULL, 0, MPI_INT, 0, RELEASE_TAG, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  } else if (rank == 1) {
    MPI_Recv(&is_more, 1, MPI_INT, last_rank, PROGRESS_TAG, WORLD, MPI_STATUS_IGNORE);
    for (double progress_time = MPI_Wtime(); is_more && MPI_Wtime() - progress_time < STALL_SECONDS; usleep(1000)) {
      MPI_Iprobe(last_rank, PROGRESS_TAG, WORLD, &is_done, MPI_STATUS_IGNORE);
      if (!is_done) continue;
      MPI_Recv(&is_more, 1, MPI_INT, last_rank, PROGRESS_TAG, WORLD, MPI_STATUS_IGNORE);
      progress_time = MPI_Wtime();
    }
    MPI_Send(NULL, 0, MPI_INT, 0, RELEASE_TAG, WORLD);
    MPI_Send(NULL, 0, MPI_INT, last_rank, RELEASE_TAG, WORLD);
    while (is_more) MPI_Recv(&is_more, 1, MPI_INT, last_rank, PROGRESS_TAG, WORLD, MPI_STATUS_IGNORE);
  } else if (rank == 0) {
    MPI_Recv(NULL, 0, MPI_INT, 1, RELEASE_TAG, WORLD, MPI_STATUS_IGNORE);
    long growth_bytes = get_peak_bytes() - initial_bytes;
    printf("rank 0 grew by %ld bytes\n", growth_bytes);
    fflush(stdout);
    assert(growth_bytes < MAX_GROWTH_BYTES);
    for (int expected = 0;; expected++) {
      MPI_Recv(message, LENGTH(message), MPI_INT, last_rank, MPI_ANY_TAG, WORLD, &status);
      if (status.MPI_TAG == RELEASE_TAG) break;
      assert(message[0] == expected);
    }
  }
}

/* Exchanges `length` bytes between the first and the last rank, which are on different nodes. With
 * `is_buffered`, both send before either receives. */
static void exchange_pattern(int length, int is_buffered) {
  int peer = last_rank - rank;
  unsigned char *outgoing = malloc(length), *incoming = calloc(length, 1);
  for (int i = 0; i < length; i++) outgoing[i] = i % 251 + rank;
  if (is_buffered || rank == 0) MPI_Send(outgoing, length, MPI_BYTE, peer, 0, WORLD);
  MPI_Recv(incoming, length, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
  if (!is_buffered && rank != 0) MPI_Send(outgoing, length, MPI_BYTE, peer, 0, WORLD);
  for (int i = 0; i < length; i++) assert(incoming[i] == (unsigned char)(i % 251 + peer));
  free(outgoing), free(incoming);
}

/* The standard promises no buffering, but programs rely on the 64 KiB of Open MPI's TCP transport. */
static void check_eager_limit(void) {
  if (rank != 0 && rank != last_rank) return;
  for (int length = 4000; length <= 65536; length += 7692) exchange_pattern(length, 1);
  for (int length = 65536; length < 66000; length += 3) exchange_pattern(length, 0);
  exchange_pattern(20 << 20, 0);
}

/* The program's own use of libfabric, which must get the attributes that it requests. */
static void check_own_getinfo(void) {
  void *library = dlopen("libfabric.so.1", RTLD_NOW);
  assert(library);
  typeof(fi_getinfo) *get_info = dlsym(library, "fi_getinfo");
  typeof(fi_dupinfo) *duplicate_info = dlsym(library, "fi_dupinfo");
  struct fi_info *hints = duplicate_info(NULL), *info;
  hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  assert(get_info(FI_VERSION(1, 9), NULL, NULL, 0, hints, &info) == 0);
  assert(info->tx_attr->op_flags & FI_DELIVERY_COMPLETE);
}

static int is_sleep_forbidden;

/* Replaces the C library's function for the MPI library too. */
unsigned sleep(unsigned seconds) {
  assert(!is_sleep_forbidden);
  return nanosleep(&(struct timespec){.tv_sec = seconds}, NULL) ? 1 : 0;
}

/* It takes effect in MPI_Finalize. */
static void forbid_sleep(void) { is_sleep_forbidden = 1; }

/* Open MPI's shared memory does not reach a spawned process, even on the same node. */
static void check_spawned_window(void) {
  MPI_Comm other_side, merged;
  MPI_Comm_get_parent(&other_side);
  int is_child = other_side != MPI_COMM_NULL, value = 0, one = 1;
  if (!is_child) MPI_Comm_spawn(program, (char *[]){"spawned_window", NULL}, 1, MPI_INFO_NULL, 0, WORLD, &other_side, MPI_ERRCODES_IGNORE);
  MPI_Intercomm_merge(other_side, is_child, &merged);
  MPI_Win window;
  MPI_Win_create(&value, sizeof value, 1, MPI_INFO_NULL, merged, &window);
  MPI_Win_fence(0, window);
  if (is_child) MPI_Put(&one, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
  MPI_Win_fence(0, window);
  assert(is_child || rank != 0 || value == 1);
  MPI_Win_free(&window);
  MPI_Comm_free(&merged);
  MPI_Comm_disconnect(&other_side);
}

/* MPI_Finalize then closes libfabric's domain while it has an MR. */
static void leave_window_unfreed(void) {
  static long memory;
  MPI_Win window;
  MPI_Win_create(&memory, sizeof memory, 1, MPI_INFO_NULL, WORLD, &window);
}

static const struct { const char *name; void (*check)(void); } CASES[] = {
    {"strided_matched_receive", check_strided_matched_receive},
    {"synchronous_matched_receive", check_synchronous_matched_receive},
    {"shared_memory", check_shared_memory},
    {"accumulates", check_accumulates},
    {"dynamic_window", check_dynamic_window},
    {"concurrent_attach", check_concurrent_attach},
    {"contended_swaps", check_contended_swaps},
    {"early_unmap", check_early_unmap},
    {"spawned_window", check_spawned_window},
    {"unfreed_window", leave_window_unfreed},
    {"distributed_graph", check_distributed_graph},
    {"gathers", check_gathers},
    {"flood", check_flood},
    {"own_getinfo", check_own_getinfo},
    {"eager_limit", check_eager_limit},
    {"finalize_without_sleep", forbid_sleep},
};

int main(int argc, char **argv) {
  int uses_libfabric = argc > 1 && !strcmp(argv[1], "own_getinfo");
  if (uses_libfabric) check_own_getinfo();
  program = argv[0];
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &rank_count);
  last_rank = rank_count - 1;
  for (int argument = 1; argument < argc; argument++) {
    for (size_t i = 0; i < LENGTH(CASES); i++) {
      if (strcmp(CASES[i].name, argv[argument])) continue;
      CASES[i].check();
      MPI_Barrier(WORLD);
      if (rank == 0) printf("%s passed\n", CASES[i].name);
      fflush(stdout);
    }
  }
  int status = MPI_Finalize();
  if (uses_libfabric) check_own_getinfo();
  return status;
}
