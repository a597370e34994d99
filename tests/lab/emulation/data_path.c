/* The verbs that post requests and poll completions. */
#include "emulation.h"

/* What the real `wr_id` of a request points to. A request that never completes leaks it. */
struct request {
  uint64_t id, sequence;
  struct work_queue *queue;
  /* NULL for a receive on an SRQ. */
  struct shadow *pair;
};

/* Returns NULL if `queue` is full. */
static struct request *add_request(struct work_queue *queue, struct shadow *pair, uint64_t id) {
  struct request *request = NULL;
  pthread_mutex_lock(&state_lock);
  if (queue->posted_count - queue->retired_count < queue->depth) {
    request = malloc(sizeof *request);
    *request = (struct request){id, ++queue->posted_count, queue, pair};
  }
  pthread_mutex_unlock(&state_lock);
  return request;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *list, struct ibv_send_wr **refused) {
  struct shadow *shadow = find_shadow(pair);
  count_data_verb();
  for (; (*refused = list); list = list->next) {
    struct ibv_send_wr real = *list;
    if (shadow->device->is_unplugged) return EIO;
    if (shadow->device->profile->ignores_inline_flag) real.send_flags &= ~IBV_SEND_INLINE;
    if (real.send_flags & IBV_SEND_INLINE && real.num_sge && real.sg_list->length > shadow->inline_bytes) return EINVAL;
    if (!(real.wr_id = (uintptr_t)add_request(&shadow->sends, shadow, list->wr_id)))
      return fprintf(stderr, "verbs emulation: a send queue is full\n"), ENOMEM;
    real.next = NULL;
    int status = shadow->device->real_ops.post_send(pair, &real, &(struct ibv_send_wr *){NULL});
    if (status) return status;
  }
  return 0;
}

static int post_receives(void *object, bool is_shared, struct ibv_recv_wr *list, struct ibv_recv_wr **refused) {
  struct shadow *shadow = find_shadow(object);
  struct ibv_context_ops *ops = &shadow->device->real_ops;
  count_data_verb();
  for (; (*refused = list); list = list->next) {
    struct ibv_recv_wr real = *list, *ignored;
    if (shadow->device->is_unplugged) return EIO;
    if (!(real.wr_id = (uintptr_t)add_request(&shadow->receives, is_shared ? NULL : shadow, list->wr_id))) return ENOMEM;
    real.next = NULL;
    int status = is_shared ? ops->post_srq_recv(object, &real, &ignored) : ops->post_recv(object, &real, &ignored);
    if (status) return status;
  }
  return 0;
}

static int post_receive(struct ibv_qp *pair, struct ibv_recv_wr *list, struct ibv_recv_wr **refused) {
  return post_receives(pair, false, list, refused);
}

static int post_shared_receive(struct ibv_srq *queue, struct ibv_recv_wr *list, struct ibv_recv_wr **refused) {
  return post_receives(queue, true, list, refused);
}

/* Moves all completions of the real queue to its shadow. */
static void collect_completions(struct shadow *queue) {
  int free_count = queue->capacity + 1 - queue->entry_count;
  int count = queue->device->real_ops.poll_cq(queue->object, free_count, queue->entries + queue->entry_count);
  if (count > 0) queue->entry_count += count;
  if (queue->entry_count > queue->capacity) ABORT("a completion queue of %d entries is overfull", queue->capacity);
}

/* Frees the request of `completion`, and gives that its visible id and queue pair number. */
static void retire_request(struct device *device, struct ibv_wc *completion) {
  struct request *request = (struct request *)completion->wr_id;
  struct shadow *pair = request->pair ? request->pair : find_queue_pair(device, completion->qp_num);
  if (request->sequence > request->queue->retired_count) request->queue->retired_count = request->sequence;
  completion->wr_id = request->id;
  completion->qp_num = pair ? pair->number : 0;
  free(request);
}

void discard_completions(struct ibv_cq *object, uint32_t real_number) {
  pthread_mutex_lock(&state_lock);
  struct shadow *queue = find_shadow(object);
  collect_completions(queue);
  int kept_count = 0;
  for (int index = 0; index < queue->entry_count; index++)
    if (queue->entries[index].qp_num == real_number) retire_request(queue->device, &queue->entries[index]);
    else queue->entries[kept_count++] = queue->entries[index];
  queue->entry_count = kept_count;
  pthread_mutex_unlock(&state_lock);
}

/* Applies VERBS_LOSE_EVERY. A queue pair that has failed delivers nothing more. */
static bool is_receive_lost(struct device *device, const struct ibv_wc *completion) {
  static unsigned receive_count;
  const char *interval = getenv("VERBS_LOSE_EVERY");
  struct shadow *pair = interval ? find_queue_pair(device, completion->qp_num) : NULL;
  if (!pair || ((struct request *)completion->wr_id)->pair) return false;
  if (!pair->is_failed && ++receive_count % atoi(interval) == 0) stop_queue_pair(pair);
  return pair->is_failed;
}

static int poll_completions(struct ibv_cq *object, int capacity, struct ibv_wc *completions) {
  int count = 0, index = 0;
  count_data_verb();
  pthread_mutex_lock(&state_lock);
  struct shadow *queue = find_shadow(object);
  if (!queue->device->is_unplugged) collect_completions(queue);
  for (; index < queue->entry_count && count < capacity; index++) {
    bool is_lost = is_receive_lost(queue->device, &queue->entries[index]);
    retire_request(queue->device, &queue->entries[index]);
    if (!is_lost) completions[count++] = queue->entries[index];
  }
  queue->entry_count -= index;
  memmove(queue->entries, queue->entries + index, queue->entry_count * sizeof *completions);
  pthread_mutex_unlock(&state_lock);
  return count;
}

void wrap_data_path(struct device *device) {
  struct ibv_context_ops *ops = &device->context->ops;
  ops->post_send = post_send;
  ops->post_recv = post_receive;
  ops->post_srq_recv = post_shared_receive;
  ops->poll_cq = poll_completions;
}
