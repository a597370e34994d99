/* Makes Soft-RoCE behave like hardware adapters. Preload it into the services of both guests.
 *
 *   VERBS_PROFILES    the profile of rxe0, rxe1 and so on, separated by commas; the last one repeats
 *   VERBS_DIRECTORY   gets `calls`, two 64-bit counts of control and data-path verbs. A file
 *                     `unplug-DEVICE` there removes a device of the profile `unplug`, until it is deleted.
 *   VERBS_LOSE_EVERY  every so many receives from an SRQ, the queue pair fails and loses the buffer
 *
 * Under every profile a control verb on an engine thread aborts, as does an overfull completion queue.
 * A post beyond the requested depth is refused, queue pair numbers are reused at once, and queues pin
 * what mlx5 pins for them.
 */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

struct profile {
  const char *name;
  unsigned max_inline_bytes, partition_key_count, control_delay_microseconds;
  bool rounds_inline_size, lacks_srq, lacks_last_wqe_event, needs_initial_srq_limit;
  bool lacks_message_limit, ignores_inline_flag, discards_completions, can_unplug;
};

/* A descriptor that is readable when a real one is, and that can be put in error. */
struct proxy {
  int real_fd, visible_fd, peer_fd;
  pthread_t thread;
};

struct device {
  struct ibv_context *context;
  struct ibv_context_ops real_ops;
  const struct profile *profile;
  /* Pins the memory of completion queues. */
  struct ibv_pd *domain;
  struct proxy *event_proxy;
  bool is_unplugged, has_reported_fatal;
  struct device *next;
};

/* Counts the requests of one work queue. They complete in order. */
struct work_queue {
  uint64_t posted_count, retired_count;
  unsigned depth;
};

/* The state beside a verbs object, which is never freed, as completions may still name it. */
struct shadow {
  void *object;
  struct device *device;
  struct ibv_mr *pinned_region;
  struct work_queue sends, receives;
  /* Of a queue pair. */
  uint32_t real_number, number;
  unsigned inline_bytes;
  bool is_failed;
  /* Of an SRQ. */
  bool has_limit;
  /* Of a completion queue: what has been taken from the real one. */
  struct ibv_wc *entries;
  int entry_count, capacity;
  /* Of a completion channel. */
  struct ibv_comp_channel *real_channel;
  struct proxy *proxy;
  struct shadow *next;
};

/* Guards all of the above. */
extern pthread_mutex_t state_lock;
extern struct shadow *shadows;

#define REAL(name) ((__typeof__(name) *)find_real_function(#name))
/* Evaluates a verb that uses the descriptor of the device's events. */
#define WITH_REAL_EVENTS(device, call) \
  ({ expose_real_events(device, true); __auto_type result = call; expose_real_events(device, false); result; })
#define ABORT(...) (fprintf(stderr, "verbs emulation: " __VA_ARGS__), fputc('\n', stderr), abort())

/* device.c */
void *find_real_function(const char *name);
void count_data_verb(void);
/* Returns the device, or NULL with errno set if it is unplugged. `context` may be NULL. */
struct device *begin_control_verb(struct ibv_context *context, const char *name);
struct device *find_device(struct ibv_context *context);
void expose_real_events(struct device *device, bool is_exposed);

/* objects.c */
struct shadow *find_shadow(void *object);
struct shadow *find_queue_pair(struct device *device, uint32_t real_number);
void stop_queue_pair(struct shadow *pair);

/* data_path.c */
void wrap_data_path(struct device *device);
void discard_completions(struct ibv_cq *queue, uint32_t real_number);

/* proxy.c */
struct proxy *create_proxy(int real_fd);
/* Call it after each read of the real descriptor. */
void update_proxy(struct proxy *proxy);
void break_proxy(struct proxy *proxy);
void destroy_proxy(struct proxy *proxy);
