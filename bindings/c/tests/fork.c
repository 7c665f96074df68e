/* A fork before the first use, during it, and after it. */
#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "harness.h"

static void run_alone(void) {
  OK(gocomm_init(NULL, &comm, NULL));
  expect_usable();
  OK(gocomm_finalize(comm, NULL));
}

CASE(before_first_use, 0) {
  CHECK(gocomm_rank(1) == -1 && strcmp(gocomm_version(), GOCOMM_VERSION) == 0);
  CHECK(in_child(run_alone) == 0);
  run_alone();
}

static void run_alone_unless_too_late(void) {
  gocomm_status_t status = gocomm_commit(0);
  if (status == GOCOMM_ERR_INVALID_ARGUMENT) run_alone();
  else FAILS(status, FORKED, "forked");
}

static atomic_bool loaded;

static void *load(void *unused) {
  FAILS(gocomm_commit(0), INVALID_ARGUMENT, "handle");
  loaded = true;
  return unused;
}

static void fork_while_loading(void) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, load, NULL) == 0);
  do CHECK(in_child(run_alone_unless_too_late) == 0);
  while (!loaded);
  CHECK(pthread_join(thread, NULL) == 0);
}

CASE(racing_with_first_use, 0) {
  for (int i = 0; i < 30; i++) CHECK(in_child(fork_while_loading) == 0);
}

static void expect_forked(void) {
  gocomm_t made = 1;
  gocomm_request_t request = 1;
  void *value = &value;
  FAILS(gocomm_barrier(comm, OPTS(.request = &request)), FORKED, "fork before the first call");
  FAILS(gocomm_get(comm, 0, "key", &value, NULL, NULL), FORKED, "forked");
  FAILS(gocomm_init(NULL, &made, NULL), FORKED, "forked");
  FAILS(gocomm_finalize(comm, NULL), FORKED, "forked");
  CHECK(request == 0 && value == NULL && made == 0 && gocomm_rank(comm) == -1);
}

static void expect_no_go_handler(void) { CHECK(signal(SIGURG, SIG_DFL) == SIG_DFL); }

DATA_CASE(after_init, 2) {
  expect_usable();
  CHECK(in_child(expect_forked) == 0);
  CHECK(in_child(expect_no_go_handler) == 0);
  expect_usable();
}

/* The inode of a socket that listens or has sent something, and so is not being opened just now; else 0. */
static ino_t socket_in_use(int fd) {
  struct stat file;
  struct tcp_info tcp = {0};
  int listens = 0;
  if (fstat(fd, &file) != 0) return 0;
  getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
  getsockopt(fd, IPPROTO_TCP, TCP_INFO, &tcp, &(socklen_t){sizeof tcp});
  return listens || tcp.tcpi_data_segs_out ? file.st_ino : 0;
}

enum { DESCRIPTORS = 256 };
static bool *open_in_child;

static void list_descriptors(void) {
  for (int fd = 0; fd < DESCRIPTORS; fd++) open_in_child[fd] = fcntl(fd, F_GETFD) >= 0;
}

DATA_CASE(a_child_closes_the_sockets_and_no_more, 2) {
  open_in_child = mmap(NULL, DESCRIPTORS, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  int own = socket(AF_UNIX, SOCK_STREAM, 0), checked = 0;
  CHECK(open_in_child != MAP_FAILED && own >= 0);
  expect_usable();

  ino_t before[DESCRIPTORS];
  for (int fd = 3; fd < DESCRIPTORS; fd++) before[fd] = socket_in_use(fd);
  CHECK(in_child(list_descriptors) == 0);
  for (int fd = 3; fd < DESCRIPTORS; fd++) {
    if (!before[fd] || socket_in_use(fd) != before[fd]) continue;
    CHECK(!open_in_child[fd]);
    checked++;
  }
  CHECK(checked >= 2 && open_in_child[own]);
  expect_usable();
}

static int reused[64];

static void expect_reused_numbers_open(void) {
  expect_forked();
  for (size_t i = 0; i < LENGTH(reused); i++) CHECK(fcntl(reused[i], F_GETFD) >= 0);
}

static void reuse_numbers_and_fork(void) {
  for (size_t i = 0; i < LENGTH(reused); i++) CHECK((reused[i] = dup(STDERR_FILENO)) >= 0);
  CHECK(in_child(expect_reused_numbers_open) == 0);
}

CASE(a_grandchild_keeps_its_descriptors, 2) {
  expect_usable();
  CHECK(in_child(reuse_numbers_and_fork) == 0);
}

/* Heartbeats would notice the death too, but not within the deadline of the call. */
DATA_CASE(a_child_does_not_hide_a_death, 2) {
  gocomm_t first = comm;
  char *ticket = NULL;
  gocomm_config_t config = GOCOMM_CONFIG_INIT;
  gocomm_rendezvous_t rendezvous = 0;
  config.address = "127.0.0.1:0", config.failure_timeout_ms = 3600000;
  if (rank == 0) {
    OK(gocomm_rendezvous_start(&config, &rendezvous, &ticket));
    commit_key("ticket", ticket);
  } else {
    OK(gocomm_get(comm, 0, "ticket", (void **)&ticket, NULL, NULL));
  }
  config.address = ticket;
  OK(gocomm_init(&config, &comm, NULL));
  gocomm_free(ticket);
  expect_usable();
  OK(gocomm_finalize(first, NULL));

  if (rank == 1) {
    pid_t survivor = getppid();
    if (fork() == 0) {
      while (kill(survivor, 0) == 0) usleep(1000);
      _exit(0);
    }
    raise(SIGKILL);
  }
  FAILS(gocomm_recv(comm, NULL, 0, 1, 0, NULL, NULL), PEER_UNAVAILABLE, "rank 1");
  FAILS(gocomm_check_peer_health(comm, 1, NULL), PEER_UNAVAILABLE, "rank 1");
  expect_killed(1, SIGKILL);
  OK(gocomm_rendezvous_stop(rendezvous));
}
