/* Checks atomics against C's own arithmetic. */
#include <complex.h>

#include "fabric.h"

enum { COUNT = 6, MAX_BYTES = 16384, KEY = 1, READ_WRITE = FI_REMOTE_READ | FI_REMOTE_WRITE };
static _Alignas(16) char target[MAX_BYTES + 16];
static int combination_count;

static void open_pair_with_target(char **sockets) {
  struct fid_mr *region;
  open_fabric(sockets[0], fi_allocinfo());
  open_pair(sockets);
  CHECK_OK(fi_mr_reg(second.domain, target, sizeof target, READ_WRITE, 0, KEY, 0, &region, NULL));
}

typedef struct {
  enum fi_datatype datatype;
  size_t size;
  const void *initial, *operands, *compare_values;
} Arrays;

/* Runs `op` on `count` elements at `offset`, by each call that supports it. */
static void check_calls(Arrays arrays, enum fi_op op, const void *expected, size_t count, size_t offset) {
  size_t len = count * arrays.size;
  for (int is_fetch = op == FI_ATOMIC_READ || op >= FI_CSWAP; is_fetch < 2; is_fetch++) {
    char *result = memset(recv_buffer, 0xee, len + 1);
    memcpy((char *)memset(target, 0xdd, sizeof target) + offset, arrays.initial, len);
    if (op >= FI_CSWAP)
      CHECK_OK(fi_compare_atomic(first.ep, arrays.operands, count, NULL, arrays.compare_values, NULL, result, NULL,
                                 PEER, offset, KEY, arrays.datatype, op, CONTEXT(1)));
    else if (is_fetch)
      CHECK_OK(fi_fetch_atomic(first.ep, op == FI_ATOMIC_READ ? NULL : arrays.operands, count, NULL, result, NULL,
                               PEER, offset, KEY, arrays.datatype, op, CONTEXT(1)));
    else
      CHECK_OK(fi_atomic(first.ep, arrays.operands, count, NULL, PEER, offset, KEY, arrays.datatype, op, CONTEXT(1)));
    assert(expect_completion(&first, 1, 0).flags == (FI_ATOMIC | (is_fetch ? FI_READ : FI_WRITE)));
    if (memcmp(target + offset, expected, len) || (is_fetch && memcmp(result, arrays.initial, len)))
      fprintf(stderr, "wrong value for datatype %d, op %d, count %zu\n", arrays.datatype, op, count), abort();
    assert(target[offset + len] == (char)0xdd && result[len] == (char)0xee);
  }
}

static void check_combination(Arrays arrays, enum fi_op op, const void *expected) {
  struct fi_atomic_attr limits;
  CHECK_OK(fi_query_atomic(first.domain, arrays.datatype, op, &limits, op >= FI_CSWAP ? FI_COMPARE_ATOMIC : FI_FETCH_ATOMIC));
  assert(limits.size == arrays.size && limits.count == MAX_BYTES / arrays.size);
  check_calls(arrays, op, expected, 1, 0);
  check_calls(arrays, op, expected, COUNT, 0);
  /* A packed structure may misalign its members. */
  check_calls(arrays, op, expected, COUNT, 1);
  combination_count++;
}

/* In `expression`, t is the target, o the operand, and c the compare value. */
#define CHECK_OP(op, expression)                                 \
  for (int i = 0; i < COUNT; i++) {                              \
    T t = initial[i], o = operands[i], c = compare_values[i];    \
    expected[i] = (expression);                                  \
  }                                                              \
  check_combination(arrays, op, expected);
#define COMPLEX_OPS                                                                              \
  CHECK_OP(FI_SUM, t + o) CHECK_OP(FI_PROD, t * o) CHECK_OP(FI_LOR, t || o) CHECK_OP(FI_LAND, t && o) \
  CHECK_OP(FI_LXOR, !t != !o) CHECK_OP(FI_ATOMIC_READ, t) CHECK_OP(FI_ATOMIC_WRITE, o)           \
  CHECK_OP(FI_CSWAP, c == t ? o : t) CHECK_OP(FI_CSWAP_NE, c != t ? o : t)
#define REAL_OPS                                                                   \
  COMPLEX_OPS CHECK_OP(FI_MIN, o < t ? o : t) CHECK_OP(FI_MAX, o > t ? o : t)      \
  CHECK_OP(FI_CSWAP_LE, c <= t ? o : t) CHECK_OP(FI_CSWAP_LT, c < t ? o : t)       \
  CHECK_OP(FI_CSWAP_GE, c >= t ? o : t) CHECK_OP(FI_CSWAP_GT, c > t ? o : t)
#define INTEGER_OPS                                                                         \
  REAL_OPS CHECK_OP(FI_BOR, t | o) CHECK_OP(FI_BAND, t & o) CHECK_OP(FI_BXOR, t ^ o)        \
  CHECK_OP(FI_MSWAP, (o & c) | (t & ~c))
#define CHECK_TYPE(datatype, type, unit, OPS)                                   \
  {                                                                             \
    typedef type T;                                                             \
    T initial[COUNT] = {100 * unit, -3 * unit, 0, 7, 0, 5}, expected[COUNT];    \
    T operands[COUNT] = {-9 * unit, 120 * unit, 4, 0, 0, 6};                    \
    T compare_values[COUNT] = {100 * unit, 2 * unit, -1, 8, 0, 3};              \
    Arrays arrays = {datatype, sizeof(T), initial, operands, compare_values};   \
    OPS                                                                         \
  }

static void test_arithmetic(char **sockets) {
  open_pair_with_target(sockets);
  CHECK_TYPE(FI_INT8, int8_t, 1, INTEGER_OPS)
  CHECK_TYPE(FI_UINT8, uint8_t, 1, INTEGER_OPS)
  CHECK_TYPE(FI_INT16, int16_t, 100, INTEGER_OPS)
  CHECK_TYPE(FI_UINT16, uint16_t, 1, INTEGER_OPS)
  CHECK_TYPE(FI_INT32, int32_t, 1000, INTEGER_OPS)
  CHECK_TYPE(FI_UINT32, uint32_t, 1000000, INTEGER_OPS)
  CHECK_TYPE(FI_INT64, int64_t, 1000000, INTEGER_OPS)
  CHECK_TYPE(FI_UINT64, uint64_t, (1LL << 40), INTEGER_OPS)
  CHECK_TYPE(FI_INT128, __int128, (1LL << 50), INTEGER_OPS)
  CHECK_TYPE(FI_UINT128, unsigned __int128, ((__int128)1 << 100), INTEGER_OPS)
  CHECK_TYPE(FI_FLOAT, float, 0.25, REAL_OPS)
  CHECK_TYPE(FI_DOUBLE, double, 0.1, REAL_OPS)
  CHECK_TYPE(FI_FLOAT_COMPLEX, float complex, (0.5 + 2 * I), COMPLEX_OPS)
  CHECK_TYPE(FI_DOUBLE_COMPLEX, double complex, (0.5 + 2 * I), COMPLEX_OPS)
  int valid_count = 0;
  size_t count;
  for (int datatype = 0; datatype < 32; datatype++)
    for (int op = 0; op < 32; op++)
      valid_count += !fi_fetch_atomicvalid(first.ep, datatype, op, &count) + !fi_compare_atomicvalid(first.ep, datatype, op, &count);
  assert(combination_count == 238 && valid_count == combination_count);
}

static void test_limits(char **sockets) {
  open_pair_with_target(sockets);
  Arrays arrays = {FI_UINT8, 1, send_buffer, send_buffer + 1, send_buffer};
  check_calls(arrays, FI_CSWAP, send_buffer + 1, MAX_BYTES, 0);
  assert(fi_atomic(first.ep, send_buffer, MAX_BYTES + 1, NULL, PEER, 0, KEY, FI_UINT8, FI_SUM, NULL) == -FI_EMSGSIZE);
  assert(fi_atomic(first.ep, send_buffer, 1, NULL, PEER, 0, KEY, FI_FLOAT, FI_BOR, NULL) == -FI_EOPNOTSUPP);
  assert(fi_atomic(first.ep, send_buffer, 1, NULL, PEER, 0, KEY, FI_INT8, FI_CSWAP, NULL) == -FI_EOPNOTSUPP);

  int32_t operands[] = {1, 2, 3}, results[4] = {0}, *elements = memcpy(target, (int32_t[]){10, 20, 30}, 12);
  struct fi_ioc operand_parts[] = {{operands + 2, 1}, {operands, 2}}, result_parts[] = {{results, 2}, {results + 3, 1}};
  assert(fi_fetch_atomicv(first.ep, operand_parts, NULL, 2, result_parts, NULL, 1, PEER, 0, KEY, FI_INT32, FI_SUM, NULL) == -FI_EINVAL);
  CHECK_OK(fi_fetch_atomicv(first.ep, operand_parts, NULL, 2, result_parts, NULL, 2, PEER, 0, KEY, FI_INT32, FI_SUM, CONTEXT(1)));
  expect_completion(&first, 1, 0);
  assert(!memcmp(elements, (int32_t[]){13, 21, 32}, 12) && !memcmp(results, (int32_t[]){10, 20, 0, 30}, 16));

  /* An array that ends outside the MR changes no element. */
  memset(target, 0, sizeof target);
  CHECK_OK(fi_atomic(first.ep, operands, 3, NULL, PEER, sizeof target - 8, KEY, FI_INT32, FI_SUM, CONTEXT(2)));
  expect_completion(&first, 2, FI_EACCES);
  assert(target[sizeof target - 8] == 0);

  static const int32_t constant = 5;
  struct fid_mr *read_only;
  CHECK_OK(fi_mr_reg(second.domain, &constant, 4, FI_REMOTE_READ, 0, KEY + 1, 0, &read_only, NULL));
  CHECK_OK(fi_fetch_atomic(first.ep, operands, 1, NULL, results, NULL, PEER, 0, KEY + 1, FI_INT32, FI_SUM, CONTEXT(3)));
  expect_completion(&first, 3, FI_EACCES);
  assert(results[0] == 10);
  CHECK_OK(fi_fetch_atomic(first.ep, NULL, 1, NULL, results, NULL, PEER, 0, KEY + 1, FI_INT32, FI_ATOMIC_READ, CONTEXT(4)));
  expect_completion(&first, 4, 0);
  assert(results[0] == constant);
}

/* A loop of injects that never polls is refused at times, so its outstanding operations are bounded. */
static void test_injects(char **sockets) {
  enum { INJECT_COUNT = 5000 };
  int refusal_count = 0;
  open_pair_with_target(sockets);
  for (int i = 0; i < INJECT_COUNT; i++) {
    ssize_t code;
    while ((code = fi_inject_atomic(first.ep, &(int){1}, 1, PEER, 0, KEY, FI_INT32, FI_SUM)) == -FI_EAGAIN) refusal_count++;
    assert(code == 0);
  }
  assert(refusal_count > 0);
  CHECK_OK(fi_cntr_wait(first.counter, INJECT_COUNT, -1));
  assert(*(int *)target == INJECT_COUNT);
}

/* Keeps increments in flight until the file `stop` exists. Each must fetch its own sequence number. */
static void test_sequence(char **sockets) {
  enum { BATCH_COUNT = 300, ELEMENT_COUNT = 512 };
  static double ones[ELEMENT_COUNT], results[BATCH_COUNT][ELEMENT_COUNT];
  for (int i = 0; i < ELEMENT_COUNT; i++) ones[i] = 1;
  open_pair_with_target(sockets);
  double total = 0;
  do {
    for (int i = 0; i < BATCH_COUNT; i++)
      CHECK_OK(fi_fetch_atomic(first.ep, ones, i % 3 ? 1 : ELEMENT_COUNT, NULL, results[i], NULL, PEER, 0, KEY,
                               FI_DOUBLE, FI_SUM, CONTEXT(i)));
    for (int i = 0; i < BATCH_COUNT; i++) {
      expect_completion(&first, i, 0);
      assert(results[i][0] == total && (i % 3 || results[i][ELEMENT_COUNT - 1] == total / 3));
      total++;
    }
    puts("batch");
    fflush(stdout);
  } while (access("stop", F_OK));
  assert(*(double *)target == total);
}

int main(int argc, char **argv) {
  return run_case(argc, argv,
                  (TestCase[]){{"arithmetic", test_arithmetic}, {"limits", test_limits},
                               {"injects", test_injects}, {"sequence", test_sequence}, {0}});
}
