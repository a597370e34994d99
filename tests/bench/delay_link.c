/* A link with a fixed one-way delay, for kernels without netem: creates the TAP devices tap0 and
 * tap1, prints a line, and then passes each frame from one to the other after MICROSECONDS.
 *
 *   delay_link MICROSECONDS
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

/* With segmentation offload, one frame holds up to 64 KiB. */
enum { MAX_FRAME_BYTES = 66 << 10, QUEUE_LENGTH = 1024, NANOSECONDS_PER_SECOND = 1000000000 };

typedef struct {
  long due_time, len;
  int destination;
  char bytes[MAX_FRAME_BYTES];
} Frame;

static Frame queue[QUEUE_LENGTH];

static long read_clock(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * NANOSECONDS_PER_SECOND + now.tv_nsec;
}

static struct pollfd create_device(int index) {
  struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
  snprintf(request.ifr_name, IFNAMSIZ, "tap%d", index);
  int descriptor = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (descriptor < 0 || ioctl(descriptor, TUNSETIFF, &request) || ioctl(descriptor, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4))
    err(1, "cannot create %s", request.ifr_name);
  return (struct pollfd){descriptor, POLLIN, 0};
}

int main(int argc, char **argv) {
  if (argc != 2) errx(2, "usage: delay_link MICROSECONDS");
  struct pollfd devices[2] = {create_device(0), create_device(1)};
  puts("ready");
  fflush(stdout);
  for (long delay = 1000 * atol(argv[1]), head = 0, tail = 0;;) {
    for (int index = 0; index < 2; index++)
      for (Frame *frame; tail - head < QUEUE_LENGTH; tail++) {
        frame = &queue[tail % QUEUE_LENGTH];
        if ((frame->len = read(devices[index].fd, frame->bytes, MAX_FRAME_BYTES)) <= 0) break;
        frame->due_time = read_clock() + delay, frame->destination = devices[1 - index].fd;
      }
    long remaining = 0;
    for (; head < tail; head++) {
      Frame *frame = &queue[head % QUEUE_LENGTH];
      if ((remaining = frame->due_time - read_clock()) > 0) break;
      /* A device that is down refuses the frame, which a link may lose. */
      if (write(frame->destination, frame->bytes, frame->len) < 0) continue;
    }
    if (head == tail) head = tail = 0;
    struct timespec timeout = {remaining / NANOSECONDS_PER_SECOND, remaining % NANOSECONDS_PER_SECOND};
    ppoll(devices, 2, head < tail ? &timeout : NULL, NULL);
  }
}
