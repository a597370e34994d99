/* The profiles, and the verbs that open and query a device or read its events. */
#include "emulation.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/prctl.h>

/* Any id but Soft-RoCE's. */
enum { HARDWARE_VENDOR_ID = 0x02c9, UNPLUG_POLL_MICROSECONDS = 100000 };

static const struct profile PROFILES[] = {
    {"strict", .max_inline_bytes = 256},
    {"mlx5", .max_inline_bytes = 252, .rounds_inline_size = true, .partition_key_count = 128,
     .control_delay_microseconds = 200, .discards_completions = true},
    {"irdma", .max_inline_bytes = 101, .lacks_srq = true},
    {"bnxt_re", .max_inline_bytes = 96, .lacks_last_wqe_event = true, .needs_initial_srq_limit = true},
    {"mana", .max_inline_bytes = 256, .lacks_srq = true, .lacks_message_limit = true, .ignores_inline_flag = true},
    {"unplug", .max_inline_bytes = 256, .can_unplug = true},
};

pthread_mutex_t state_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct device *devices;
static _Atomic uint64_t *call_counts;

void *find_real_function(const char *name) {
  static void *library;
  if (!library) library = dlopen("libibverbs.so.1", RTLD_NOW);
  return dlsym(library, name);
}

static const char *build_path(char path[PATH_MAX], const char *prefix, const char *name) {
  snprintf(path, PATH_MAX, "%s/%s%s", getenv("VERBS_DIRECTORY"), prefix, name);
  return path;
}

static void map_call_counts(void) {
  char path[PATH_MAX];
  int file = open(build_path(path, "calls", ""), O_RDWR | O_CREAT | O_CLOEXEC, 0644);
  if (file < 0 || ftruncate(file, 2 * sizeof *call_counts)) ABORT("%s: %m", path);
  call_counts = mmap(NULL, 2 * sizeof *call_counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

void count_data_verb(void) { call_counts[1]++; }

struct device *find_device(struct ibv_context *context) {
  pthread_mutex_lock(&state_lock);
  struct device *device = devices;
  while (device && device->context != context) device = device->next;
  pthread_mutex_unlock(&state_lock);
  return device;
}

struct device *begin_control_verb(struct ibv_context *context, const char *name) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  char thread_name[16];
  prctl(PR_GET_NAME, thread_name);
  if (!strncmp(thread_name, "engine-", 7)) ABORT("%s was called on %s", name, thread_name);
  pthread_once(&once, map_call_counts);
  call_counts[0]++;
  struct device *device = context ? find_device(context) : NULL;
  if (device && device->profile->control_delay_microseconds) usleep(device->profile->control_delay_microseconds);
  errno = EIO;
  return device && !device->is_unplugged ? device : NULL;
}

static const struct profile *find_profile(const char *device_name) {
  const char *name = getenv("VERBS_PROFILES");
  for (int index = atoi(device_name + strlen("rxe")); index > 0 && strchr(name, ','); index--)
    name = strchr(name, ',') + 1;
  for (size_t index = 0; index < sizeof PROFILES / sizeof *PROFILES; index++)
    if (!strncmp(name, PROFILES[index].name, strcspn(name, ","))) return &PROFILES[index];
  ABORT("there is no profile %s", name);
}

static bool is_unplug_requested(const char *device_name) {
  char path[PATH_MAX];
  return !access(build_path(path, "unplug-", device_name), F_OK);
}

static void unplug_device(struct device *device) {
  break_proxy(device->event_proxy);
  for (struct shadow *shadow = shadows; shadow; shadow = shadow->next) {
    if (shadow->device == device && shadow->real_number) stop_queue_pair(shadow);
    if (shadow->device == device && shadow->proxy) break_proxy(shadow->proxy);
  }
}

static void *watch_unplug_requests(void *argument) {
  struct device *device = argument;
  for (bool is_done = false; !is_done; usleep(UNPLUG_POLL_MICROSECONDS)) {
    pthread_mutex_lock(&state_lock);
    /* As in the kernel, verbs fail for a while before the event. */
    is_done = !device->context || device->is_unplugged;
    if (device->context && device->is_unplugged) unplug_device(device);
    if (!is_done) device->is_unplugged = is_unplug_requested(device->context->device->name);
    pthread_mutex_unlock(&state_lock);
  }
  return NULL;
}

struct ibv_device **ibv_get_device_list(int *count) {
  begin_control_verb(NULL, __func__);
  return REAL(ibv_get_device_list)(count);
}

struct ibv_context *ibv_open_device(struct ibv_device *adapter) {
  begin_control_verb(NULL, __func__);
  if (is_unplug_requested(adapter->name)) return errno = EIO, NULL;
  struct ibv_context *context = REAL(ibv_open_device)(adapter);
  if (!context) return NULL;
  struct device *device = calloc(1, sizeof *device);
  *device = (struct device){context, context->ops, find_profile(adapter->name), .domain = REAL(ibv_alloc_pd)(context)};
  wrap_data_path(device);
  if (device->profile->can_unplug) {
    pthread_t thread;
    device->event_proxy = create_proxy(context->async_fd);
    context->async_fd = device->event_proxy->visible_fd;
    pthread_create(&thread, NULL, watch_unplug_requests, device);
    pthread_detach(thread);
  }
  pthread_mutex_lock(&state_lock);
  device->next = devices;
  devices = device;
  pthread_mutex_unlock(&state_lock);
  return context;
}

int ibv_close_device(struct ibv_context *context) {
  begin_control_verb(context, __func__);
  pthread_mutex_lock(&state_lock);
  struct device *device = find_device(context);
  device->context = NULL;
  pthread_mutex_unlock(&state_lock);
  if (device->event_proxy) {
    context->async_fd = device->event_proxy->real_fd;
    destroy_proxy(device->event_proxy);
  }
  REAL(ibv_dealloc_pd)(device->domain);
  return REAL(ibv_close_device)(context);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes) {
  struct device *device = begin_control_verb(context, __func__);
  if (!device) return EIO;
  int status = REAL(ibv_query_device)(context, attributes);
  /* The real queue has one more entry, to show an overflow. */
  attributes->max_cqe--;
  attributes->vendor_id = HARDWARE_VENDOR_ID;
  snprintf(attributes->fw_ver, sizeof attributes->fw_ver, "emulated %s", device->profile->name);
  if (device->profile->lacks_srq) attributes->max_srq = attributes->max_srq_wr = 0;
  return status;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *result) {
  struct device *device = begin_control_verb(context, __func__);
  if (!device) return EIO;
  int status = REAL(ibv_query_port)(context, port, result);
  struct ibv_port_attr *attributes = (struct ibv_port_attr *)result;
  if (device->profile->partition_key_count) attributes->pkey_tbl_len = device->profile->partition_key_count;
  if (device->profile->lacks_message_limit) attributes->max_msg_sz = 0;
  return status;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
  if (!begin_control_verb(context, __func__)) return -1;
  *key = 0;
  return index ? 0 : REAL(ibv_query_pkey)(context, port, index, key);
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t capacity,
                             uint32_t flags, size_t entry_bytes) {
  if (!begin_control_verb(context, __func__)) return -EIO;
  return REAL(_ibv_query_gid_table)(context, entries, capacity, flags, entry_bytes);
}

void expose_real_events(struct device *device, bool is_exposed) {
  struct proxy *proxy = device->event_proxy;
  if (!proxy) return;
  if (is_exposed) pthread_mutex_lock(&state_lock);
  device->context->async_fd = is_exposed ? proxy->real_fd : proxy->visible_fd;
  if (!is_exposed) pthread_mutex_unlock(&state_lock);
}

static bool is_event_hidden(const struct profile *profile, struct ibv_async_event *event) {
  if (event->event_type == IBV_EVENT_SRQ_LIMIT_REACHED)
    return profile->needs_initial_srq_limit && !find_shadow(event->element.srq)->has_limit;
  return event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED && profile->lacks_last_wqe_event;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
  struct device *device = find_device(context);
  count_data_verb();
  if (device->is_unplugged) {
    if (device->has_reported_fatal) return errno = EIO, -1;
    device->has_reported_fatal = true;
    event->event_type = IBV_EVENT_DEVICE_FATAL;
    return 0;
  }
  int status;
  while (!(status = WITH_REAL_EVENTS(device, REAL(ibv_get_async_event)(context, event))) &&
         is_event_hidden(device->profile, event))
    REAL(ibv_ack_async_event)(event);
  if (device->event_proxy) update_proxy(device->event_proxy);
  return status;
}
