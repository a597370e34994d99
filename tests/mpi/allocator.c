/* Checks the allocator of `trunkline exec`, on two ranks. The arguments name the cases to run. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "arena.h"

#define WORLD MPI_COMM_WORLD
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
typedef unsigned char byte;
static int rank, peer;
static size_t page_bytes;
static unsigned last_seed;

/* Its period is not a multiple of the page size, so a misplaced page differs. */
enum { PERIOD = 4099 };

static void generate_period(byte *period, unsigned seed) {
  for (unsigned i = 0; i < PERIOD; i++) period[i] = (byte)(((i + 1) * (2 * seed + 1) * 2654435761u) >> 24);
}

static void fill_pattern(byte *buffer, size_t len, unsigned seed) {
  byte period[PERIOD];
  generate_period(period, seed);
  for (size_t i = 0; i < len; i += PERIOD) memcpy(buffer + i, period, len - i < PERIOD ? len - i : PERIOD);
}

static int has_pattern(const byte *buffer, size_t len, unsigned seed) {
  byte period[PERIOD];
  generate_period(period, seed);
  for (size_t i = 0; i < len; i += PERIOD)
    if (memcmp(buffer + i, period, len - i < PERIOD ? len - i : PERIOD)) return 0;
  return 1;
}

static int has_value(const byte *buffer, size_t len, byte value) {
  return len == 0 || (buffer[0] == value && !memcmp(buffer, buffer + 1, len - 1));
}

static int is_converted(const void *address) {
  FILE *maps = fopen("/proc/self/maps", "r");
  char line[4096];
  int is_found = 0;
  for (uintptr_t start, end; fgets(line, sizeof line, maps);)
    if (sscanf(line, "%lx-%lx", &start, &end) == 2 && start <= (uintptr_t)address && (uintptr_t)address < end)
      is_found = strstr(line, ARENA_NAME) != NULL;
  fclose(maps);
  return is_found;
}

static size_t get_arena_bytes(void) {
  struct stat status;
  assert(fstat(find_arena_descriptor(), &status) == 0);
  return status.st_blocks * 512;
}

static size_t get_resident_bytes(void) {
  size_t page_count;
  FILE *file = fopen("/proc/self/statm", "r");
  assert(fscanf(file, "%*u %zu", &page_count) == 1);
  fclose(file);
  return page_count * page_bytes;
}

static byte *align_to_page(byte *address) { return address + -(uintptr_t)address % page_bytes; }

/* Each rank sends new contents from `buffer`, and the other checks them in its own `buffer`. It
 * then has the pattern `last_seed`. */
static void exchange_buffer(byte *buffer, size_t len) {
  for (int sender = 0; sender < 2; sender++) {
    last_seed++;
    if (rank == sender) {
      fill_pattern(buffer, len, last_seed);
      MPI_Send(buffer, len, MPI_BYTE, peer, 0, WORLD);
    } else {
      MPI_Recv(buffer, len, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
      assert(has_pattern(buffer, len, last_seed));
    }
  }
}

static int is_true_on_both_ranks(int condition) {
  MPI_Allreduce(MPI_IN_PLACE, &condition, 1, MPI_INT, MPI_MIN, WORLD);
  return condition;
}

/* Exchanges `buffer` until both ranks have converted it, and once more. */
static byte *convert_buffer(byte *buffer, size_t len) {
  assert(buffer);
  for (int count = 0; !is_true_on_both_ranks(is_converted(buffer + len / 2)); count++) {
    assert(count < 200);
    exchange_buffer(buffer, len);
  }
  exchange_buffer(buffer, len);
  return buffer;
}

static void wait_for_success(pid_t child) {
  int status;
  assert(waitpid(child, &status, 0) == child && status == 0);
}

static void check_reuse(void) {
  byte *buffer = malloc(MIB);
  for (int round = 0; round < 10; round++) exchange_buffer(buffer, MIB);
  assert(is_converted(buffer + MIB / 2));
  free(buffer);
}

static void check_fresh_buffers(void) {
  for (int round = 0; round < 12; round++) {
    size_t len = (128 * KIB << round % 3 * 2) + round;
    byte *buffer = round % 2 ? malloc(len) : calloc(len, 1);
    assert(round % 2 || has_value(buffer, len, 0));
    exchange_buffer(buffer, len);
    free(buffer);
    /* This one is too large to be kept, so its addresses get new pages in every round. */
    buffer = malloc(40 * MIB);
    exchange_buffer(buffer, 200 * KIB);
    assert(is_converted(buffer + 100 * KIB));
    free(buffer);
  }
}

static void check_slices(void) {
  size_t len = 3 * MIB, slices[][2] = {{5, 300001}, {300006, 200000}, {0, MIB}, {MIB - 1, 2 * MIB + 1}, {4097, 99999}};
  byte *buffer = malloc(len);
  for (int round = 0; round < 10; round++) {
    size_t offset = slices[round % 5][0], end = offset + slices[round % 5][1];
    memset(buffer, round, len);
    exchange_buffer(buffer + offset, end - offset);
    assert(has_value(buffer, offset, round) && has_value(buffer + end, len - end, round));
  }
  free(buffer);
}

/* Adjacent buffers share a page, and are sent and received at the same time. */
static void check_adjacent_transfers(void) {
  size_t len = 150001;
  byte *buffer = malloc(4 * len);
  for (int round = 0; round < 8; round++) {
    MPI_Request requests[4];
    for (int i = 0; i < 4; i += 2) {
      fill_pattern(buffer + i * len, len, 8 * round + i + rank);
      MPI_Irecv(buffer + (i + 1) * len, len, MPI_BYTE, peer, i, WORLD, &requests[i]);
      MPI_Isend(buffer + i * len, len, MPI_BYTE, peer, i, WORLD, &requests[i + 1]);
    }
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < 4; i++) assert(has_pattern(buffer + i * len, len, 8 * round + i / 2 * 2 + (i % 2 ? peer : rank)));
  }
  free(buffer);
}

static void check_other_memory(void) {
  static byte data[256 * KIB];
  byte stack[sizeof data];
  byte *mapping = mmap(NULL, sizeof data, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  byte *buffers[] = {data, stack, mapping};
  for (int i = 0; i < 3; i++) {
    exchange_buffer(buffers[i], sizeof data);
    assert(!is_converted(buffers[i] + sizeof data / 2));
  }
  munmap(mapping, sizeof data);
}

static void check_windows(void) {
  byte *memory = convert_buffer(malloc(MIB), MIB), *origin = convert_buffer(malloc(MIB), MIB);
  MPI_Win window;
  MPI_Win_create(memory, MIB, 1, MPI_INFO_NULL, WORLD, &window);
  for (int round = 0; round < 4; round += 2) {
    fill_pattern(origin, MIB, round + rank);
    MPI_Win_fence(0, window);
    MPI_Put(origin, MIB, MPI_BYTE, peer, 0, MIB, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    assert(has_pattern(memory, MIB, round + peer));
    fill_pattern(memory, MIB, 100 + round + rank);
    MPI_Win_fence(0, window);
    MPI_Get(origin, MIB, MPI_BYTE, peer, 0, MIB, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    assert(has_pattern(origin, MIB, 100 + round + peer));
  }
  MPI_Win_free(&window);
  free(memory);
  free(origin);
}

/* Parent and child both write `buffer`, which has the pattern `last_seed`. */
static void fork_and_write(byte *buffer, size_t len) {
  int parent_wrote[2];
  assert(pipe(parent_wrote) == 0);
  pid_t child = fork();
  if (child == 0) {
    assert(read(parent_wrote[0], &(char){0}, 1) == 1 && has_pattern(buffer, len, last_seed));
    memset(buffer, 1, len);
    free(buffer);
    memset(malloc(len), 2, len);
    _exit(0);
  }
  memset(buffer, 3, len);
  assert(write(parent_wrote[1], "", 1) == 1);
  wait_for_success(child);
  assert(has_value(buffer, len, 3));
  close(parent_wrote[0]);
  close(parent_wrote[1]);
}

static void check_fork(void) {
  size_t len = 5 * MIB + 7;
  byte *buffer = convert_buffer(malloc(len), len);
  fork_and_write(buffer, len);
  exchange_buffer(buffer, len);
  assert(is_converted(buffer + len / 2));
  free(buffer);
}

static void check_system(void) {
  byte *buffer = convert_buffer(malloc(MIB), MIB);
  assert(system("! ls -l /proc/self/fd/ | grep -q trunkline-arena") == 0);
  assert(has_pattern(buffer, MIB, last_seed));
  exchange_buffer(buffer, MIB);
  free(buffer);
}

static void check_realloc(void) {
  size_t len = 200 * KIB, sizes[] = {MIB, 900 * KIB, 128 * KIB, 64 * MIB, 100, 300 * KIB};
  byte *buffer = convert_buffer(realloc(NULL, len), len);
  for (int i = 0; i < 6; i++) {
    buffer = realloc(buffer, sizes[i]);
    assert(has_pattern(buffer, len < sizes[i] ? len : sizes[i], last_seed) && malloc_usable_size(buffer) >= sizes[i]);
    len = sizes[i] < MIB ? sizes[i] : MIB;
    len > 100 ? (void)convert_buffer(buffer, len) : exchange_buffer(buffer, len);
  }
  volatile size_t excessive_size = PTRDIFF_MAX;
  assert(!realloc(buffer, excessive_size) && errno == ENOMEM && has_pattern(buffer, len, last_seed));
  exchange_buffer(buffer, len);
  assert(!realloc(buffer, 0));
}

static void check_alignment(void) {
  void *buffer;
  assert(posix_memalign(&buffer, 48, MIB) == EINVAL);
  for (size_t alignment = 64; alignment <= 2 * MIB; alignment *= 32) {
    assert(posix_memalign(&buffer, alignment, 256 * KIB) == 0);
    void *buffers[] = {buffer, aligned_alloc(alignment, 256 * KIB), memalign(alignment, 256 * KIB)};
    for (int i = 0; i < 3; i++) {
      assert((uintptr_t)buffers[i] % alignment == 0);
      free(convert_buffer(buffers[i], 256 * KIB));
    }
  }
}

static void check_mapping_calls(void) {
  size_t part = 128 * KIB;
  byte *buffer = convert_buffer(malloc(MIB), MIB), *pages = align_to_page(buffer);
  assert(madvise(pages, part, MADV_DONTNEED) == 0 && has_value(pages, part, 0));
  exchange_buffer(buffer, MIB);

  int flags = MAP_PRIVATE | MAP_ANONYMOUS;
  assert(mmap(pages + part, part, PROT_READ | PROT_WRITE, flags | MAP_FIXED, -1, 0) == pages + part);
  exchange_buffer(buffer, MIB);

  byte *target = mmap(NULL, part, PROT_NONE, flags, -1, 0);
  fill_pattern(pages + 2 * part, part, 7);
  assert(mremap(pages + 2 * part, part, part, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
  assert(mmap(pages + 2 * part, part, PROT_READ | PROT_WRITE, flags | MAP_FIXED, -1, 0) == pages + 2 * part);
  exchange_buffer(buffer, MIB);
  assert(has_pattern(target, part, 7));
  munmap(target, part);

  /* A child inherits the protection, and the contents behind it. */
  assert(is_converted(pages + 4 * part) && mprotect(pages + 4 * part, part, PROT_NONE) == 0);
  pid_t child = fork();
  int file = memfd_create("probe", 0);
  assert(write(file, pages + 4 * part, 1) == -1 && errno == EFAULT && close(file) == 0);
  assert(mprotect(pages + 4 * part, part, PROT_READ | PROT_WRITE) == 0 && has_pattern(buffer, MIB, last_seed));
  if (child == 0) _exit(0);
  wait_for_success(child);
  free(buffer);
}

static atomic_int is_stopping;

static void *allocate_until_stopped(void *argument) {
  for (size_t count = (size_t)argument; !is_stopping; count++) {
    size_t len = 16 * KIB << count % 6;
    byte *volatile buffer = malloc(len);
    buffer[0] = buffer[len - 1] = (byte)count;
    buffer = realloc(buffer, 2 * len);
    usleep(100);
    assert(buffer[0] == (byte)count && buffer[len - 1] == (byte)count);
    free(buffer);
  }
  return NULL;
}

/* Increments the word at `argument`, and fails if an increment is lost. */
static void *count_until_stopped(void *argument) {
  volatile uint64_t *word = argument;
  for (uint64_t count = *word = 0; !is_stopping; *word = ++count) assert(*word == count);
  return NULL;
}

static void check_threads(void) {
  enum { THREAD_COUNT = 16 };
  size_t len = 2 * MIB;
  pthread_t threads[THREAD_COUNT];
  byte *allocation = malloc(len + 64), *buffer = allocation + 8;
  is_stopping = 0;
  pthread_create(&threads[0], NULL, count_until_stopped, allocation);
  pthread_create(&threads[1], NULL, count_until_stopped, buffer + len);
  for (size_t i = 2; i < THREAD_COUNT; i++) pthread_create(&threads[i], NULL, allocate_until_stopped, (void *)i);
  convert_buffer(buffer, len);
  for (int round = 0; round < 4; round++) {
    byte *fresh = malloc(256 * KIB);
    exchange_buffer(fresh, 256 * KIB);
    fork_and_write(fresh, 256 * KIB);
    free(fresh);
  }
  is_stopping = 1;
  for (int i = 0; i < THREAD_COUNT; i++) pthread_join(threads[i], NULL);
  free(allocation);
}

static void *flush_all_streams(void *argument) {
  fflush(NULL);
  return argument;
}

static void *fork_and_wait(void *argument) {
  pid_t child = fork();
  if (child == 0) _exit(fflush(NULL));
  wait_for_success(child);
  return argument;
}

/* This thread allocates while it holds a stream, as `getline` does. A second waits for the stream
 * with the lock of the stream list, and a third waits for that lock in `fork`. */
static void check_stream_locks(void) {
  pthread_t threads[2];
  FILE *stream = fopen("/dev/null", "w");
  alarm(20);
  flockfile(stream);
  for (int i = 0; i < 2; i++) {
    pthread_create(&threads[i], NULL, i ? fork_and_wait : flush_all_streams, NULL);
    usleep(200000);
  }
  byte *volatile buffer = malloc(MIB);
  free(buffer);
  funlockfile(stream);
  for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
  fclose(stream);
  alarm(0);
}

static byte *handler_page;
static atomic_int handler_count;

static void discard_page_and_fork(int signal_number) {
  int saved_errno = errno;
  assert(signal_number == SIGUSR1 && madvise(handler_page, page_bytes, MADV_DONTNEED) == 0);
  pid_t child = fork();
  if (child == 0) _exit(0);
  wait_for_success(child);
  handler_count++;
  errno = saved_errno;
}

/* Signals the thread at `argument` once the arena has grown, which is during a conversion. */
static void *signal_during_conversion(void *argument) {
  struct stat status;
  int descriptor = find_arena_descriptor();
  do assert(fstat(descriptor, &status) == 0);
  while ((size_t)status.st_blocks * 512 < 8 * MIB);
  pthread_kill(*(pthread_t *)argument, SIGUSR1);
  return NULL;
}

static void check_signal_handlers(void) {
  size_t len = 128 * MIB;
  byte *small_buffer = convert_buffer(malloc(MIB), MIB), *buffer = memset(malloc(len), 1, len);
  pthread_t thread, main_thread = pthread_self();
  handler_page = align_to_page(small_buffer);
  signal(SIGUSR1, discard_page_and_fork);
  alarm(20);
  pthread_create(&thread, NULL, signal_during_conversion, &main_thread);
  /* The second use converts the buffer. */
  for (int count = 0; count < 2; count++) MPI_Send(buffer, len, MPI_BYTE, MPI_PROC_NULL, 0, WORLD);
  pthread_join(thread, NULL);
  alarm(0);
  assert(handler_count == 1 && has_value(handler_page, page_bytes, 0) && has_value(buffer, len, 1));
  free(buffer);
  free(small_buffer);
}

static void *reallocate_while_cancelled(void *buffer) {
  pthread_cancel(pthread_self());
  return realloc(buffer, 4 * MIB);
}

/* `realloc` is not a cancellation point. */
static void check_cancellation(void) {
  pthread_t thread;
  void *buffer = convert_buffer(malloc(MIB), MIB);
  pthread_create(&thread, NULL, reallocate_while_cancelled, buffer);
  pthread_join(thread, &buffer);
  assert(buffer != PTHREAD_CANCELED && has_pattern(buffer, MIB, last_seed));
  free(buffer);
}

/* The kernel's default policy refuses one allocation that is larger than memory, but not several. */
static void check_sparse_allocations(void) {
  size_t len = sysconf(_SC_PHYS_PAGES) / 2 * page_bytes, initial_bytes = get_resident_bytes();
  byte *allocations[4];
  for (int i = 0; i < 4; i++) {
    allocations[i] = calloc(len, 1);
    convert_buffer(allocations[i] + len / 2, 256 * KIB);
    assert(has_value(allocations[i], 32 * MIB, 0));
  }
  pid_t child = fork();
  if (child == 0) _exit(!has_pattern(allocations[3] + len / 2, 256 * KIB, last_seed));
  wait_for_success(child);
  assert(get_resident_bytes() < initial_bytes + 32 * MIB);
  for (int i = 0; i < 4; i++) free(allocations[i]);
}

/* Under a cgroup's limit of less than twice its buffers, it needs conversion to work in place. */
static void check_large_buffers(void) {
  size_t len = 64 * MIB, initial_bytes = get_arena_bytes();
  for (int round = 0; round < 2; round++) {
    byte *buffer = malloc(len);
    memset(buffer, 1, len);
    for (int count = 0; !is_true_on_both_ranks(is_converted(buffer + len / 2)); count++) {
      assert(count < 100);
      /* A send to no rank counts as a use, and takes no time. */
      MPI_Send(buffer, len, MPI_BYTE, MPI_PROC_NULL, 0, WORLD);
    }
    assert(has_value(buffer, len, 1) && get_arena_bytes() > len - MIB);
    exchange_buffer(buffer + len / 2 - 1, 3 * MIB);
    free(buffer);
    assert(get_arena_bytes() <= initial_bytes + 64 * KIB);
  }
}

/* The arena cannot grow, which must neither raise SIGXFSZ nor fail a transfer. */
static void check_file_size_limit(void) {
  struct rlimit limit;
  getrlimit(RLIMIT_FSIZE, &limit);
  setrlimit(RLIMIT_FSIZE, &(struct rlimit){1024 * MIB, limit.rlim_max});
  byte *buffer = malloc(2048 * MIB);
  for (int round = 0; round < 60; round++) exchange_buffer(buffer, MIB);
  assert(!is_converted(buffer + MIB / 2));
  free(buffer);
  setrlimit(RLIMIT_FSIZE, &limit);
}

/* Runs `$PROBE_COMMAND PHASE` on rank 0, while the other rank waits. */
static void run_probe(const char *phase) {
  char command[64];
  sprintf(command, "$PROBE_COMMAND %s", phase);
  MPI_Barrier(WORLD);
  assert(rank == 1 || system(command) == 0);
  MPI_Barrier(WORLD);
}

static void check_registration(void) {
  byte *buffer = malloc(40 * MIB);
  run_probe("allocated");
  exchange_buffer(buffer, 2 * MIB);
  run_probe("used");
  for (int round = 0; round < 5; round++) exchange_buffer(buffer, 2 * MIB);
  run_probe("reused");
  free(buffer);
  /* An endpoint reports freed memory to its service in a later poll. */
  for (double start = MPI_Wtime(); !is_true_on_both_ranks(MPI_Wtime() > start + 1);) continue;
  run_probe("freed");
}

/* Runs until the file `stop` exists. */
static void check_restart(void) {
  byte *buffer = convert_buffer(malloc(MIB), MIB);
  for (int round = 0; !is_true_on_both_ranks(access("stop", F_OK) == 0); round++) {
    assert(round < 100000);
    exchange_buffer(buffer, MIB);
    byte *fresh = malloc(40 * MIB);
    exchange_buffer(fresh, 200 * KIB);
    free(fresh);
    if (rank == 0 && round % 20 == 0) puts("exchanging");
  }
  free(buffer);
}

static void check_after_finalize(byte *buffer, byte *large_buffer) {
  assert(has_pattern(buffer, MIB, last_seed));
  /* The program closes every descriptor, and a file of its own takes the arena's number. */
  int arena_descriptor = find_arena_descriptor(), file = memfd_create("data", 0);
  for (int descriptor = 3; descriptor < 1024; descriptor++)
    if (descriptor != file) close(descriptor);
  assert(dup2(file, arena_descriptor) == arena_descriptor);
  size_t file_len = lseek(file, 1 << 30, SEEK_SET);
  assert(ftruncate(file, file_len) == 0);
  for (size_t offset = 0; offset < file_len; offset += 2 * MIB) assert(pwrite(file, "x", 1, offset) == 1);
  struct stat before, after;
  fstat(file, &before);

  fork_and_write(buffer, MIB);
  buffer = realloc(buffer, 4 * MIB);
  assert(has_value(buffer, MIB, 3));
  free(buffer);
  free(large_buffer);
  assert(fstat(arena_descriptor, &after) == 0 && after.st_blocks == before.st_blocks);
}

static void *check_after_main_thread(void *buffer) {
  for (char state = 0; state != 'Z'; usleep(1000)) {
    FILE *file = fopen("/proc/self/stat", "r");
    assert(fscanf(file, "%*d %*s %c", &state) == 1);
    fclose(file);
  }
  fork_and_write(buffer, MIB);
  assert(has_value(realloc(buffer, 4 * MIB), MIB, 3));
  if (rank == 0) puts("after_main_thread passed");
  exit(0);
}

int main(int argument_count, char **arguments) {
  static const struct {
    const char *name;
    void (*check)(void);
  } cases[] = {
#define CASE(name) {#name, check_##name}
      CASE(reuse),         CASE(fresh_buffers), CASE(slices),          CASE(adjacent_transfers),
      CASE(other_memory),  CASE(windows),       CASE(fork),            CASE(system),
      CASE(realloc),       CASE(alignment),     CASE(mapping_calls),   CASE(threads),
      CASE(sparse_allocations), CASE(large_buffers), CASE(file_size_limit), CASE(restart),
      CASE(registration),  CASE(stream_locks),  CASE(signal_handlers), CASE(cancellation),
  };
  setvbuf(stdout, NULL, _IOLBF, 0);
  page_bytes = sysconf(_SC_PAGESIZE);
  byte *early_buffer = malloc(MIB), *large_buffer = malloc(40 * MIB);
  int thread_level, checks_finalize = 0, exits_main_thread = 0;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &thread_level);
  MPI_Comm_rank(WORLD, &rank);
  peer = 1 - rank;
  for (int i = 1; i < argument_count; i++) {
    checks_finalize |= !strcmp(arguments[i], "after_finalize");
    exits_main_thread |= !strcmp(arguments[i], "after_main_thread");
    for (size_t j = 0; j < sizeof cases / sizeof *cases; j++) {
      if (strcmp(arguments[i], cases[j].name)) continue;
      cases[j].check();
      MPI_Barrier(WORLD);
      if (rank == 0) printf("%s passed\n", arguments[i]);
    }
  }
  if (checks_finalize || exits_main_thread) {
    convert_buffer(large_buffer, MIB);
    convert_buffer(early_buffer, MIB);
  }
  MPI_Finalize();
  if (exits_main_thread) {
    pthread_create(&(pthread_t){0}, NULL, check_after_main_thread, early_buffer);
    pthread_exit(NULL);
  }
  if (checks_finalize) {
    check_after_finalize(early_buffer, large_buffer);
    if (rank == 0) puts("after_finalize passed");
    /* The libraries' exit handlers would use the closed descriptors. */
    _exit(0);
  }
}
