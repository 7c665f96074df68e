/* The limit for TCP: two processes that poll one loopback socket, with no
 * header, no matching and no failure detection. It forks its own second rank. */
#include "common.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/wait.h>

static int peer, my_rank;
static const int world_size = 2;

static inline void shim_init(void) {
  struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  struct sockaddr *address = (struct sockaddr *)&at;
  socklen_t length = sizeof at;
  int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  if (bind(listener, address, length) || listen(listener, 1) || getsockname(listener, address, &length) ||
      connect(client, address, length))
    die("cannot connect over loopback: %s", strerror(errno));
  int server = accept(listener, NULL, NULL);
  pid_t child = fork();
  if (server < 0 || child < 0) die("cannot start the second rank: %s", strerror(errno));
  my_rank = child == 0;
  peer = my_rank ? client : server;
  close(my_rank ? server : client);
  close(listener);
  setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

static inline void shim_finalize(void) {
  int status;
  if (my_rank == 0 && (wait(&status) < 0 || status != 0)) die("the second rank failed");
}

static inline size_t moved(ssize_t n) {
  if (n == 0 || (n < 0 && errno != EAGAIN)) die("the other rank has gone");
  return n < 0 ? 0 : (size_t)n;
}

static inline void shim_send(const void *data, size_t size, int to) {
  (void)to;
  for (size_t done = 0; done < size;) done += moved(send(peer, (const char *)data + done, size - done, MSG_DONTWAIT));
}

static inline void shim_recv(void *data, size_t size, int from) {
  (void)from;
  for (size_t done = 0; done < size;) done += moved(recv(peer, (char *)data + done, size - done, MSG_DONTWAIT));
}

static inline double shim_max(double mine) {
  double theirs;
  shim_send(&mine, sizeof mine, 1 - my_rank);
  shim_recv(&theirs, sizeof theirs, 1 - my_rank);
  return mine > theirs ? mine : theirs;
}

static inline void shim_barrier(void) { shim_max(0); }
static inline void shim_collective(const call_t *c) { die("a raw socket has no collective %d", (int)c->kind); }
