/* The verbs that create, modify and destroy memory regions and queues. */
#include "emulation.h"

#include <limits.h>
#include <sys/mman.h>

/* The sizes of mlx5's entries. A send entry has a header and its data, in blocks of 64 bytes. */
enum { CQ_ENTRY_BYTES = 64, SRQ_ENTRY_BYTES = 32, RECEIVE_ENTRY_BYTES = 16, SEND_HEADER_BYTES = 196 };
/* A visible queue pair number has the guest, the low bits of the process id, and an index. */
enum { INDEX_BITS = 11, PROCESS_BITS = 12 };

struct shadow *shadows;

struct shadow *find_shadow(void *object) {
  pthread_mutex_lock(&state_lock);
  struct shadow *shadow = shadows;
  while (shadow && shadow->object != object) shadow = shadow->next;
  pthread_mutex_unlock(&state_lock);
  return shadow;
}

struct shadow *find_queue_pair(struct device *device, uint32_t real_number) {
  struct shadow *shadow = shadows;
  while (shadow && (shadow->device != device || shadow->real_number != real_number)) shadow = shadow->next;
  return shadow;
}

static size_t round_to_power_of_two(size_t value) {
  size_t power = 1;
  while (power < value) power *= 2;
  return power;
}

/* Returns NULL with errno set if `pinned_bytes` cannot be pinned. */
static struct shadow *create_shadow(struct device *device, size_t pinned_bytes) {
  struct shadow *shadow = calloc(1, sizeof *shadow);
  shadow->device = device;
  if (!pinned_bytes) return shadow;
  void *pages = mmap(NULL, pinned_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  shadow->pinned_region = REAL(ibv_reg_mr)(device->domain, pages, pinned_bytes, IBV_ACCESS_LOCAL_WRITE);
  munmap(pages, pinned_bytes);
  return shadow->pinned_region ? shadow : NULL;
}

/* Lists `shadow` as that of `object`, or releases it if that is NULL. Returns `object`. */
static void *attach_shadow(struct shadow *shadow, void *object) {
  int saved_errno = errno;
  if (object) {
    pthread_mutex_lock(&state_lock);
    shadow->object = object;
    shadow->next = shadows;
    shadows = shadow;
    pthread_mutex_unlock(&state_lock);
  } else if (shadow->pinned_region) {
    REAL(ibv_dereg_mr)(shadow->pinned_region);
  }
  errno = saved_errno;
  return object;
}

/* Destruction also works on an unplugged device. */
static struct shadow *detach_shadow(struct ibv_context *context, void *object, const char *verb) {
  begin_control_verb(context, verb);
  pthread_mutex_lock(&state_lock);
  struct shadow **link = &shadows;
  while ((*link)->object != object) link = &(*link)->next;
  struct shadow *shadow = *link;
  *link = shadow->next;
  pthread_mutex_unlock(&state_lock);
  attach_shadow(shadow, NULL);
  return shadow;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *address, size_t len, int access) {
  return begin_control_verb(domain->context, __func__) ? REAL(ibv_reg_mr)(domain, address, len, access) : NULL;
}

int ibv_dereg_mr(struct ibv_mr *region) {
  begin_control_verb(region->context, __func__);
  return REAL(ibv_dereg_mr)(region);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
  struct device *device = begin_control_verb(context, __func__);
  struct ibv_comp_channel *real_channel = device ? REAL(ibv_create_comp_channel)(context) : NULL;
  if (!real_channel) return NULL;
  struct shadow *shadow = create_shadow(device, 0);
  struct ibv_comp_channel *channel = malloc(sizeof *channel);
  *channel = *(shadow->real_channel = real_channel);
  if (device->profile->can_unplug) channel->fd = (shadow->proxy = create_proxy(real_channel->fd))->visible_fd;
  return attach_shadow(shadow, channel);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
  struct shadow *shadow = detach_shadow(channel->context, channel, __func__);
  if (shadow->proxy) destroy_proxy(shadow->proxy);
  free(channel);
  return REAL(ibv_destroy_comp_channel)(shadow->real_channel);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **queue, void **tag) {
  struct shadow *shadow = find_shadow(channel);
  count_data_verb();
  if (shadow->device->is_unplugged) return errno = EIO, -1;
  int status = REAL(ibv_get_cq_event)(shadow->real_channel, queue, tag);
  if (shadow->proxy) update_proxy(shadow->proxy);
  return status;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int capacity, void *tag, struct ibv_comp_channel *channel,
                             int vector) {
  struct device *device = begin_control_verb(context, __func__);
  struct shadow *shadow = device ? create_shadow(device, round_to_power_of_two(capacity + 1) * CQ_ENTRY_BYTES) : NULL;
  if (!shadow) return NULL;
  shadow->capacity = capacity;
  shadow->entries = malloc((capacity + 1) * sizeof *shadow->entries);
  struct ibv_comp_channel *real_channel = find_shadow(channel)->real_channel;
  return attach_shadow(shadow,
                       WITH_REAL_EVENTS(device, REAL(ibv_create_cq)(context, capacity + 1, tag, real_channel, vector)));
}

int ibv_destroy_cq(struct ibv_cq *queue) {
  free(detach_shadow(queue->context, queue, __func__)->entries);
  return REAL(ibv_destroy_cq)(queue);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *attributes) {
  struct device *device = begin_control_verb(domain->context, __func__);
  if (device && device->profile->lacks_srq) return errno = EOPNOTSUPP, NULL;
  size_t entry_count = round_to_power_of_two(2 * attributes->attr.max_wr + 1);
  struct shadow *shadow = device ? create_shadow(device, entry_count * SRQ_ENTRY_BYTES) : NULL;
  if (!shadow) return NULL;
  shadow->receives.depth = attributes->attr.max_wr;
  shadow->has_limit = attributes->attr.srq_limit;
  return attach_shadow(shadow, WITH_REAL_EVENTS(device, REAL(ibv_create_srq)(domain, attributes)));
}

int ibv_modify_srq(struct ibv_srq *queue, struct ibv_srq_attr *attributes, int mask) {
  return begin_control_verb(queue->context, __func__) ? REAL(ibv_modify_srq)(queue, attributes, mask) : EIO;
}

int ibv_destroy_srq(struct ibv_srq *queue) {
  detach_shadow(queue->context, queue, __func__);
  return REAL(ibv_destroy_srq)(queue);
}

/* A symbolic link at this path, which both guests see, holds the real number of a visible one. */
static const char *build_number_path(char path[PATH_MAX], uint32_t number) {
  snprintf(path, PATH_MAX, "%s/.queue-pair-%x", getenv("LAB_SHARE"), number);
  return path;
}

static uint32_t find_lowest_free_number(void) {
  uint32_t number = (atoi(getenv("LAB_NODE")) << PROCESS_BITS | getpid() % (1 << PROCESS_BITS)) << INDEX_BITS;
  for (struct shadow *shadow = shadows; shadow;)
    shadow = shadow->number == number ? (number++, shadows) : shadow->next;
  return number;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes) {
  struct device *device = begin_control_verb(domain->context, __func__);
  if (!device) return NULL;
  struct ibv_qp_cap limits = attributes->cap;
  if (limits.max_inline_data > device->profile->max_inline_bytes) return errno = EINVAL, NULL;
  size_t entry_bytes = (SEND_HEADER_BYTES + limits.max_inline_data + 63) / 64 * 64;
  size_t receive_bytes = limits.max_recv_wr ? round_to_power_of_two(limits.max_recv_wr) * RECEIVE_ENTRY_BYTES : 0;
  struct shadow *shadow = create_shadow(device, round_to_power_of_two(limits.max_send_wr * entry_bytes) + receive_bytes);
  if (!shadow) return NULL;
  if (device->profile->rounds_inline_size) limits.max_inline_data = entry_bytes - SEND_HEADER_BYTES;
  attributes->cap = limits;
  struct ibv_qp *pair = WITH_REAL_EVENTS(device, REAL(ibv_create_qp)(domain, attributes));
  if (!pair) return attach_shadow(shadow, NULL);
  attributes->cap = limits;
  shadow->sends.depth = limits.max_send_wr;
  shadow->receives.depth = limits.max_recv_wr;
  shadow->inline_bytes = limits.max_inline_data;
  shadow->real_number = pair->qp_num;
  pthread_mutex_lock(&state_lock);
  pair->qp_num = shadow->number = find_lowest_free_number();
  attach_shadow(shadow, pair);
  pthread_mutex_unlock(&state_lock);
  char path[PATH_MAX], text[16];
  snprintf(text, sizeof text, "%u", shadow->real_number);
  unlink(build_number_path(path, shadow->number));
  if (symlink(text, path)) ABORT("%s: %m", path);
  return pair;
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *attributes, int mask) {
  if (!begin_control_verb(pair->context, __func__)) return EIO;
  struct ibv_qp_attr real_attributes = *attributes;
  char path[PATH_MAX], text[16] = "";
  if (mask & IBV_QP_DEST_QPN && readlink(build_number_path(path, attributes->dest_qp_num), text, sizeof text - 1) > 0)
    real_attributes.dest_qp_num = atoi(text);
  return REAL(ibv_modify_qp)(pair, &real_attributes, mask);
}

void stop_queue_pair(struct shadow *pair) {
  pair->is_failed = true;
  REAL(ibv_modify_qp)(pair->object, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

int ibv_query_qp(struct ibv_qp *pair, struct ibv_qp_attr *attributes, int mask, struct ibv_qp_init_attr *initial) {
  return begin_control_verb(pair->context, __func__) ? REAL(ibv_query_qp)(pair, attributes, mask, initial) : EIO;
}

int ibv_destroy_qp(struct ibv_qp *pair) {
  struct ibv_cq *queue = pair->recv_cq;
  struct shadow *shadow = detach_shadow(pair->context, pair, __func__);
  int status = REAL(ibv_destroy_qp)(pair);
  if (shadow->device->profile->discards_completions) discard_completions(queue, shadow->real_number);
  return status;
}
