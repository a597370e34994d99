/* Clients connect to one server and close. The server must neither leak memory nor mix them up. */
#include "fabric.h"

#include <malloc.h>

enum { WARM_UP_COUNT = 60, CLIENT_COUNT = 300, TAG_REQUEST = 1, TAG_REPLY, TAG_LATE, TAG_CLAIMED };

static size_t get_heap_bytes(void) {
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

static void open_client(const char *socket) {
  open_stack(&second, socket, FI_AV_TABLE);
  assert(insert_address(&second, first.name) == PEER);
}

/* A third of the clients only send. The others are removed from the AV before or after they close. */
static void serve_client(const char *socket, int index) {
  char name[FI_NAME_MAX];
  open_client(socket);
  CHECK_OK(fi_tinject(second.ep, second.name, sizeof name, PEER, TAG_REQUEST));
  CHECK_OK(fi_trecv(first.ep, name, sizeof name, NULL, FI_ADDR_UNSPEC, TAG_REQUEST, 0, CONTEXT(1)));
  expect_completion(&first, 1, 0);
  if (index % 3 == 0) return close_stack(&second);
  int reply;
  fi_addr_t client = insert_address(&first, name);
  CHECK_OK(fi_tinject(first.ep, &index, sizeof index, client, TAG_REPLY));
  CHECK_OK(fi_trecv(second.ep, &reply, sizeof reply, NULL, PEER, TAG_REPLY, 0, CONTEXT(2)));
  expect_completion(&second, 2, 0);
  assert(reply == index);
  if (index % 3 == 1) CHECK_OK(fi_av_remove(first.av, &client, 1, 0));
  close_stack(&second);
  if (index % 3 == 1) return;
  while (fi_tinject(first.ep, NULL, 0, client, 0) != -FI_ESHUTDOWN) fi_cq_read(first.cq, NULL, 0), usleep(100);
  CHECK_OK(fi_av_remove(first.av, &client, 1, 0));
}

static void test_memory(char **sockets) {
  open_fabric(sockets[0], fi_allocinfo());
  open_stack(&first, sockets[0], FI_AV_TABLE);

  /* Messages that outlive their senders, one unexpected and one claimed. */
  open_client(sockets[1]);
  CHECK_OK(fi_tinject(second.ep, "late", 5, PEER, TAG_LATE));
  close_stack(&second);
  open_client(sockets[1]);
  CHECK_OK(fi_tsendmsg(second.ep, build_message("claimed", 8, TAG_CLAIMED, 1), FI_DELIVERY_COMPLETE | FI_COMPLETION));
  expect_completion(&second, 1, 0);
  close_stack(&second);
  struct fi_msg_tagged *claim = build_message(recv_buffer, 8, TAG_CLAIMED, 3);
  claim->addr = FI_ADDR_UNSPEC;
  fi_cq_read(first.cq, NULL, 0);
  CHECK_OK(fi_trecvmsg(first.ep, claim, FI_PEEK | FI_CLAIM));
  expect_completion(&first, 3, 0);

  for (int i = 0; i < WARM_UP_COUNT; i++) serve_client(sockets[1], i);
  long initial_bytes = get_heap_bytes();
  for (int i = 0; i < CLIENT_COUNT; i++) serve_client(sockets[1], i);
  long growth_bytes = get_heap_bytes() - initial_bytes;
  fprintf(stderr, "the heap grew by %ld bytes over %d clients\n", growth_bytes, CLIENT_COUNT);
  /* The allocator's caches count as used. A peer that is never freed takes some 650 bytes. */
  assert(growth_bytes < 200 * CLIENT_COUNT);

  CHECK_OK(fi_trecvmsg(first.ep, claim, FI_CLAIM | FI_COMPLETION));
  assert(expect_completion(&first, 3, 0).len == 8 && !strcmp(recv_buffer, "claimed"));
  CHECK_OK(fi_trecv(first.ep, recv_buffer, 8, NULL, FI_ADDR_UNSPEC, TAG_LATE, 0, CONTEXT(4)));
  assert(expect_completion(&first, 4, 0).len == 5 && !strcmp(recv_buffer, "late"));
  close_stack(&first);
}

/* FI_AV_TABLE must reuse an index, but FI_AV_MAP never returns a value twice. */
static void test_stale_address(char **sockets) {
  open_fabric(sockets[0], fi_allocinfo());
  open_pair(sockets);
  fi_addr_t stale = PEER;
  CHECK_OK(fi_tinject(second.ep, NULL, 0, stale, 0));
  CHECK_OK(fi_av_remove(second.av, &stale, 1, 0));
  fi_addr_t current = insert_address(&second, second.name);
  CHECK_OK(fi_tinject(second.ep, NULL, 0, current, 1));
  assert(fi_tinject(second.ep, NULL, 0, stale, 0) == -FI_EINVAL);
  assert(fi_av_lookup(second.av, stale, recv_buffer, &(size_t){FI_NAME_MAX}) == -FI_EINVAL);
  assert(fi_av_remove(second.av, &stale, 1, 0) == -FI_EINVAL);
  CHECK_OK(fi_trecv(second.ep, NULL, 0, NULL, current, 1, 0, CONTEXT(1)));
  expect_completion(&second, 1, 0);
  close_stack(&first);
  close_stack(&second);
}

int main(int argc, char **argv) {
  return run_case(argc, argv, (TestCase[]){{"memory", test_memory}, {"stale_address", test_stale_address}, {0}});
}
