/* Descriptors that can be put in error, as those of an unplugged adapter are. */
#include "emulation.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

static void signal_proxy(struct proxy *proxy) { send(proxy->peer_fd, "", 1, MSG_NOSIGNAL); }

static void close_descriptor(void *descriptor) { close(*(int *)descriptor); }

static void *forward_readiness(void *argument) {
  struct proxy *proxy = argument;
  struct epoll_event event = {.events = EPOLLIN | EPOLLET};
  int epoll = epoll_create1(EPOLL_CLOEXEC);
  pthread_cleanup_push(close_descriptor, &epoll);
  epoll_ctl(epoll, EPOLL_CTL_ADD, proxy->real_fd, &event);
  for (;;)
    if (epoll_wait(epoll, &event, 1, -1) > 0) signal_proxy(proxy);
  pthread_cleanup_pop(1);
  return NULL;
}

struct proxy *create_proxy(int real_fd) {
  struct proxy *proxy = malloc(sizeof *proxy);
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends)) ABORT("socketpair: %m");
  *proxy = (struct proxy){.real_fd = real_fd, .visible_fd = ends[0], .peer_fd = ends[1]};
  fcntl(real_fd, F_SETFL, O_NONBLOCK);
  pthread_create(&proxy->thread, NULL, forward_readiness, proxy);
  return proxy;
}

void update_proxy(struct proxy *proxy) {
  int saved_errno = errno;
  char bytes[64];
  while (read(proxy->visible_fd, bytes, sizeof bytes) > 0) {}
  if (poll(&(struct pollfd){.fd = proxy->real_fd, .events = POLLIN}, 1, 0) > 0) signal_proxy(proxy);
  errno = saved_errno;
}

void break_proxy(struct proxy *proxy) { shutdown(proxy->peer_fd, SHUT_RDWR); }

void destroy_proxy(struct proxy *proxy) {
  pthread_cancel(proxy->thread);
  pthread_join(proxy->thread, NULL);
  close(proxy->visible_fd);
  close(proxy->peer_fd);
  free(proxy);
}
