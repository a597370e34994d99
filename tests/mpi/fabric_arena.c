/* Under `trunkline exec`: closes endpoints and MRs while transfers use their buffers in the arena. */
#include "fabric.h"

#include "arena.h"

/* A transfer's buffer starts and ends within converted pages. */
enum { CONVERTED_BYTES = 1 << 20, BUFFER_OFFSET = 10001, BUFFER_BYTES = 500000 };
/* `free` keeps an allocation of the first size for `malloc`, and releases one of the second. */
enum { SPARE_BYTES = CONVERTED_BYTES, RELEASED_BYTES = 40 << 20 };

static char static_buffer[CONVERTED_BYTES];

static int has_value(const char *buffer, size_t len, char value) {
  return buffer[0] == value && !memcmp(buffer, buffer + 1, len - 1);
}

/* Returns the offset in the arena that `address` maps, or 0. */
static off_t find_arena_offset(const void *address) {
  FILE *maps = fopen("/proc/self/maps", "r");
  char line[4096];
  off_t result = 0;
  for (uintptr_t start, end, offset; fgets(line, sizeof line, maps);)
    if (sscanf(line, "%lx-%lx %*s %lx", &start, &end, &offset) == 3 && strstr(line, ARENA_NAME) &&
        start <= (uintptr_t)address && (uintptr_t)address < end)
      result = offset + (uintptr_t)address - start;
  fclose(maps);
  return result;
}

/* Whether a peer that reads `BUFFER_BYTES` at `offset` in the arena gets only `value`. */
static int has_arena_value(off_t offset, char value) {
  static char bytes[BUFFER_BYTES];
  assert(pread(find_arena_descriptor(), bytes, BUFFER_BYTES, offset) == BUFFER_BYTES);
  return has_value(bytes, BUFFER_BYTES, value);
}

/* Returns an allocation of `len` bytes whose first `CONVERTED_BYTES` are converted, and are `value`. */
static char *allocate_converted(size_t len, char value) {
  char *allocation = memset(malloc(len), value, CONVERTED_BYTES);
  CHECK_OK(fi_trecv(second.ep, static_buffer, CONVERTED_BYTES, NULL, PEER, 0, 0, CONTEXT(1)));
  CHECK_OK(fi_tsend(first.ep, allocation, CONVERTED_BYTES, NULL, PEER, 0, CONTEXT(2)));
  expect_completion(&second, 1, 0);
  expect_completion(&first, 2, 0);
  assert(find_arena_offset(allocation + BUFFER_OFFSET));
  return allocation;
}

/* Polls only `second`, until it has handled all messages that `first` has sent. */
static void deliver_to_second(void) {
  struct fi_cq_tagged_entry entry;
  CHECK_OK(fi_trecv(second.ep, NULL, 0, NULL, PEER, 99, 0, CONTEXT(99)));
  CHECK_OK(fi_tinject(first.ep, NULL, 0, PEER, 99));
  assert(fi_cq_sread(second.cq, &entry, 1, NULL, -1) == 1 && entry.op_context == CONTEXT(99));
}

/* Overwrites and frees `allocation`, and returns a new one of `len` bytes that starts with `value`. */
static char *replace_allocation(char *allocation, size_t len, char value) {
  memset(allocation, value, CONVERTED_BYTES);
  free(allocation);
  return memset(malloc(len), value, CONVERTED_BYTES);
}

/* An MR closes during a read whose initiator has stopped polling. */
static void test_mr_close(char **sockets) {
  open_fabric(sockets[0], fi_allocinfo());
  open_pair(sockets);
  for (int round = 0; round < 2; round++) {
    struct fid_mr *region;
    size_t len = round ? RELEASED_BYTES : SPARE_BYTES;
    char *allocation = allocate_converted(len, 7), *window = allocation + BUFFER_OFFSET;
    off_t offset = find_arena_offset(window);
    CHECK_OK(fi_mr_reg(second.domain, window, BUFFER_BYTES, FI_REMOTE_READ, 0, 0, 0, &region, NULL));
    memset(static_buffer, 0, BUFFER_BYTES);
    CHECK_OK(fi_read(first.ep, static_buffer, BUFFER_BYTES, NULL, PEER, 0, 0, CONTEXT(3)));
    deliver_to_second();
    CHECK_OK(fi_close(&region->fid));
    assert(has_value(allocation, CONVERTED_BYTES, 7));
    free(replace_allocation(allocation, len, 8));
    expect_completion(&first, 3, 0);
    assert(has_value(static_buffer, BUFFER_BYTES, 7));
    /* The read's FIN frees the pages in the arena. */
    deliver_to_second();
    assert(has_arena_value(offset, 0));
  }
  close_stack(&first);
  close_stack(&second);
}

/* The sender closes after its RTS has given the receiver an offset in the arena. */
static void test_discarded_send(char **sockets) {
  open_fabric(sockets[0], fi_allocinfo());
  open_pair(sockets);
  char *allocation = allocate_converted(RELEASED_BYTES, 7);
  off_t offset = find_arena_offset(allocation + BUFFER_OFFSET);
  CHECK_OK(fi_tsend(first.ep, allocation + BUFFER_OFFSET, BUFFER_BYTES, NULL, PEER, 0, CONTEXT(3)));
  deliver_to_second();
  close_stack(&first);
  free(replace_allocation(allocation, RELEASED_BYTES, 8));
  assert(has_arena_value(offset, 7));
  close_stack(&second);
}

/* The receiver closes while its engine waits for the sender's service, `$SENDER_SERVICE_PID`. */
static void test_discarded_receive(char **sockets) {
  int status;
  pid_t service = atoi(getenv("SENDER_SERVICE_PID"));
  assert(service > 0);
  open_fabric(sockets[0], fi_allocinfo());
  open_pair(sockets);
  char *source = allocate_converted(SPARE_BYTES, 7), *allocation = allocate_converted(SPARE_BYTES, 1);
  off_t offset = find_arena_offset(allocation + BUFFER_OFFSET);
  CHECK_OK(fi_tsend(first.ep, source, BUFFER_BYTES, NULL, PEER, 0, CONTEXT(3)));
  deliver_to_second();
  CHECK_OK(kill(service, SIGSTOP));
  usleep(100000);
  CHECK_OK(fi_trecv(second.ep, allocation + BUFFER_OFFSET, BUFFER_BYTES, NULL, PEER, 0, 0, CONTEXT(4)));
  close_stack(&second);
  CHECK_OK(kill(service, SIGCONT));

  /* These writes stand for the engine's, whose time the test cannot control. */
  assert(pwrite(find_arena_descriptor(), source, BUFFER_BYTES, offset) == BUFFER_BYTES);
  assert(has_value(allocation, CONVERTED_BYTES, 1));
  pid_t child = fork();
  if (child == 0) _exit(!has_value(allocation, CONVERTED_BYTES, 1));
  assert(waitpid(child, &status, 0) == child && status == 0);
  allocation = replace_allocation(allocation, SPARE_BYTES, 2);
  assert(pwrite(find_arena_descriptor(), source, BUFFER_BYTES, offset) == BUFFER_BYTES);
  assert(has_value(allocation, CONVERTED_BYTES, 2) && !find_arena_offset(allocation + BUFFER_OFFSET));
  close_stack(&first);
}

int main(int argc, char **argv) {
  return run_case(argc, argv,
                  (TestCase[]){{"mr_close", test_mr_close},
                               {"discarded_send", test_discarded_send},
                               {"discarded_receive", test_discarded_receive},
                               {0}});
}
