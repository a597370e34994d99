/* Finds the memfd of the allocator of `trunkline exec`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ARENA_NAME "/memfd:trunkline-arena"

static int find_arena_descriptor(void) {
  for (int descriptor = 0; descriptor < 1024; descriptor++) {
    char link[64], target[256] = "";
    sprintf(link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, target, sizeof target - 1) > 0 && strstr(target, ARENA_NAME)) return descriptor;
  }
  abort();
}
