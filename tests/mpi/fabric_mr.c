/* Checks the MR modes, and the counters of remote accesses. */
#include "fabric.h"

enum { MR_MODE = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY, READ_WRITE = FI_REMOTE_READ | FI_REMOTE_WRITE };

static void open_pair_with_mr_mode(char **sockets, int supported_mode, int expected_mode) {
  struct fi_info *hints = fi_allocinfo();
  hints->domain_attr->mr_mode = supported_mode;
  open_fabric(sockets[0], hints);
  assert(info->domain_attr->mr_mode == expected_mode);
  open_pair(sockets);
}

static struct fid_mr *register_word(uint64_t *word, uint64_t access, uint64_t requested_key) {
  struct fid_mr *region;
  CHECK_OK(fi_mr_reg(second.domain, word, sizeof *word, access, 0, requested_key, 0, &region, NULL));
  return region;
}

static void write_words(const void *address, size_t word_count, uint64_t key, int expected_code) {
  static const uint64_t values[2] = {7, 7};
  CHECK_OK(fi_write(first.ep, values, word_count * sizeof *values, NULL, PEER, (uintptr_t)address, key, CONTEXT(1)));
  expect_completion(&first, 1, expected_code);
}

/* Run it with Open MPI 5's libopen-pal preloaded. */
static void test_virtual_addresses(char **sockets) {
  enum { UNREGISTERED, WRITABLE, READ_ONLY, OTHER_WRITABLE, WORD_COUNT };
  static uint64_t words[WORD_COUNT] = {[READ_ONLY] = 5};
  uint64_t value;
  open_pair_with_mr_mode(sockets, MR_MODE, MR_MODE);
  struct fid_mr *writable = register_word(&words[WRITABLE], READ_WRITE, 0);
  struct fid_mr *read_only = register_word(&words[READ_ONLY], FI_REMOTE_READ, 0);
  uint64_t key = fi_mr_key(register_word(&words[OTHER_WRITABLE], READ_WRITE, 0));
  assert(key != fi_mr_key(writable) && key != fi_mr_key(read_only));

  write_words(&words[OTHER_WRITABLE], 1, key, 0);
  write_words(&words[WRITABLE], 1, key, 0);
  CHECK_OK(fi_read(first.ep, &value, sizeof value, NULL, PEER, (uintptr_t)&words[READ_ONLY], key, CONTEXT(2)));
  expect_completion(&first, 2, 0);
  assert(value == 5 && words[WRITABLE] == 7 && words[OTHER_WRITABLE] == 7);

  words[WRITABLE] = 0;
  write_words(&words[UNREGISTERED], 1, key, FI_EACCES);
  write_words(&words[READ_ONLY], 1, key, FI_EACCES);
  write_words(&words[WRITABLE], 2, key, FI_EACCES);
  write_words(NULL, 1, key, FI_EACCES);
  CHECK_OK(fi_close(&writable->fid));
  write_words(&words[WRITABLE], 1, key, FI_EACCES);
  assert(words[UNREGISTERED] == 0 && words[WRITABLE] == 0 && words[READ_ONLY] == 5);
}

/* A generic application gets offsets, and its own keys. */
static void test_offsets(char **sockets) {
  static uint64_t word;
  open_pair_with_mr_mode(sockets, MR_MODE | FI_MR_RAW, 0);
  assert(fi_mr_key(register_word(&word, READ_WRITE, 3)) == 3);
  write_words(&word, 1, 3, FI_EACCES);
  write_words(NULL, 1, 4, FI_EACCES);
  assert(word == 0);
  write_words(NULL, 1, 3, 0);
  assert(word == 7);
}

static void check_exact_keys(void) {
  static uint64_t words[2];
  uint64_t key = fi_mr_key(register_word(&words[0], READ_WRITE, 0));
  uint64_t other_key = fi_mr_key(register_word(&words[1], READ_WRITE, 0));
  write_words(NULL, 1, key, FI_EACCES);
  write_words(&words[0], 1, other_key, FI_EACCES);
  write_words(&words[1], 1, other_key, 0);
  assert(words[0] == 0 && words[1] == 7);
  words[1] = 0;
}

/* Without Open MPI 5, the key must match too. */
static void test_basic_mode(char **sockets) {
  open_pair_with_mr_mode(sockets, MR_MODE | FI_MR_ALLOCATED | FI_MR_LOCAL, MR_MODE);
  check_exact_keys();
  open_pair_with_mr_mode(sockets, FI_MR_BASIC, FI_MR_BASIC);
  check_exact_keys();
  /* The application may set the mode after fi_getinfo. */
  open_fabric(sockets[0], fi_allocinfo());
  info->domain_attr->mr_mode = MR_MODE;
  open_pair(sockets);
  check_exact_keys();
}

static void test_address_space(char **sockets) {
  const int modes[] = {FI_MR_SCALABLE, FI_MR_VIRT_ADDR};
  for (int i = 0; i < 2; i++) {
    static uint64_t static_word;
    uint64_t stack_word = 0, value;
    struct fid_mr *region;
    open_pair_with_mr_mode(sockets, modes[i], modes[i]);
    CHECK_OK(fi_mr_reg(second.domain, NULL, SIZE_MAX, READ_WRITE, 0, 3, 0, &region, NULL));
    static_word = 0;
    write_words(&stack_word, 1, 3, 0);
    write_words(&static_word, 1, 3, 0);
    CHECK_OK(fi_fetch_atomic(first.ep, &(uint64_t){1}, 1, NULL, &value, NULL, PEER, (uintptr_t)&stack_word, 3,
                             FI_UINT64, FI_SUM, CONTEXT(2)));
    expect_completion(&first, 2, 0);
    assert(static_word == 7 && value == 7 && stack_word == 8);
    write_words(NULL, 1, 3, FI_EACCES);
    write_words((void *)-8, 2, 3, FI_EACCES);
    CHECK_OK(fi_close(&region->fid));
  }
}

static void test_rma_events(char **sockets) {
  enum { WRITES, READS, MR_WRITES, COUNTER_COUNT };
  struct fid_cntr *counters[COUNTER_COUNT];
  struct fid_ep *target;
  struct fid_mr *region;
  static uint64_t word, value;
  static char memory[LARGE_BYTES];
  char name[FI_NAME_MAX];
  open_pair_with_mr_mode(sockets, 0, 0);
  assert(info->caps & FI_RMA_EVENT);
  for (int i = 0; i < COUNTER_COUNT; i++)
    CHECK_OK(fi_cntr_open(second.domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counters[i], NULL));
  CHECK_OK(fi_endpoint(second.domain, info, &target, NULL));
  CHECK_OK(fi_ep_bind(target, &second.av->fid, 0));
  CHECK_OK(fi_ep_bind(target, &second.cq->fid, FI_SEND | FI_RECV));
  CHECK_OK(fi_ep_bind(target, &counters[WRITES]->fid, FI_REMOTE_WRITE));
  CHECK_OK(fi_ep_bind(target, &counters[READS]->fid, FI_REMOTE_READ));
  CHECK_OK(fi_enable(target));
  CHECK_OK(fi_getname(&target->fid, name, &(size_t){sizeof name}));
  fi_addr_t address = insert_address(&first, name);
  CHECK_OK(fi_mr_reg(second.domain, memory, LARGE_BYTES, READ_WRITE, 0, 1, FI_RMA_EVENT, &region, NULL));
  CHECK_OK(fi_mr_bind(region, &counters[MR_WRITES]->fid, FI_REMOTE_WRITE));
  CHECK_OK(fi_mr_enable(region));
  register_word(&word, READ_WRITE, 2);

  /* A write counts once all of its bytes are there. */
  CHECK_OK(fi_write(first.ep, send_buffer, LARGE_BYTES, NULL, address, 0, 1, CONTEXT(1)));
  while (fi_cntr_read(counters[MR_WRITES]) == 0) fi_cq_read(first.cq, NULL, 0);
  assert(!memcmp(memory, send_buffer, LARGE_BYTES));
  expect_completion(&first, 1, 0);
#define RUN(call, code) CHECK_OK(call), expect_completion(&first, 1, code)
  RUN(fi_write(first.ep, NULL, 0, NULL, address, 0, 1, CONTEXT(1)), 0);
  RUN(fi_write(first.ep, send_buffer, 8, NULL, address, 0, 2, CONTEXT(1)), 0);
  RUN(fi_write(first.ep, send_buffer, 8, NULL, address, LARGE_BYTES, 1, CONTEXT(1)), FI_EACCES);
  RUN(fi_atomic(first.ep, send_buffer, 1, NULL, address, 0, 1, FI_UINT64, FI_SUM, CONTEXT(1)), 0);
  RUN(fi_fetch_atomic(first.ep, send_buffer, 1, NULL, &value, NULL, address, 0, 1, FI_UINT64, FI_SUM, CONTEXT(1)), 0);
  RUN(fi_read(first.ep, &value, 8, NULL, address, 0, 1, CONTEXT(1)), 0);
  RUN(fi_read(first.ep, recv_buffer, LARGE_BYTES, NULL, address, 0, 1, CONTEXT(1)), 0);
  CHECK_OK(fi_cntr_wait(counters[READS], 3, -1));
  expect_no_completion(&second);
  assert(fi_cntr_read(counters[WRITES]) == 4 && fi_cntr_read(counters[READS]) == 3);
  assert(fi_cntr_read(counters[MR_WRITES]) == 4);
  assert(fi_close(&counters[MR_WRITES]->fid) == -FI_EBUSY);
  CHECK_OK(fi_close(&region->fid));
  CHECK_OK(fi_close(&counters[MR_WRITES]->fid));
}

int main(int argc, char **argv) {
  return run_case(argc, argv,
                  (TestCase[]){{"virtual_addresses", test_virtual_addresses},
                               {"offsets", test_offsets},
                               {"basic_mode", test_basic_mode},
                               {"address_space", test_address_space},
                               {"rma_events", test_rma_events},
                               {0}});
}
