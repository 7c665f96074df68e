#include "harness.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_CASES = 64, MAX_RANKS = 16 };

gocomm_t comm;
int rank, size;

static struct {
  const char *name;
  int ranks;
  void (*body)(void);
} cases[MAX_CASES];
static int case_count;

static char **arguments;
static pid_t children[MAX_RANKS];

void add_case(const char *name, int ranks, void (*body)(void)) {
  CHECK(case_count < MAX_CASES && ranks <= MAX_RANKS);
  cases[case_count].name = name;
  cases[case_count].ranks = ranks;
  cases[case_count++].body = body;
}

void fail_at(const char *file, int line, const char *what) {
  fprintf(stderr, "%s:%d: rank %d failed: %s\n", file, line, rank, what);
  _exit(1);
}

void expect_at(const char *file, int line, const char *call, gocomm_status_t got, gocomm_status_t want,
               const char *text) {
  const gocomm_error_t *error = gocomm_last_error();
  if (got == want && (got == GOCOMM_OK || (error->status == got && *error->message && strstr(error->message, text))))
    return;
  fprintf(stderr, "wanted %s \"%s\"\ngot    %s \"%s\"\n", gocomm_status_name(want), text, gocomm_status_name(got),
          got == GOCOMM_OK ? "" : error->message);
  fail_at(file, line, call);
}

static void set_number(const char *name, int number) {
  char text[16];
  snprintf(text, sizeof text, "%d", number);
  CHECK(setenv(name, text, 1) == 0);
}

void spawn_rank(int slot) {
  set_number("GOCOMM_RANK", slot);
  set_number("HARNESS_PARENT", getpid());
  CHECK(posix_spawn(&children[slot], "/proc/self/exe", NULL, NULL, arguments, environ) == 0);
}

int reap(pid_t child) {
  int status;
  while (waitpid(child, &status, 0) < 0) CHECK(errno == EINTR);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

void expect_killed(int slot, int signal) {
  CHECK(reap(children[slot]) == -signal);
  children[slot] = 0;
}

static void end_with(pid_t parent) {
  CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
  CHECK(getppid() == parent);
}

int in_child(void (*body)(void)) {
  pid_t parent = getpid(), child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    end_with(parent);
    body();
    _exit(0);
  }
  return reap(child);
}

void commit_key(const char *key, const char *value) {
  OK(gocomm_put(comm, key, value, strlen(value), NULL));
  OK(gocomm_commit(comm));
}

void expect_key(int owner, const char *key, const char *expected, uint32_t flags) {
  void *value;
  size_t length;
  OK(gocomm_get(comm, owner, key, &value, &length, OPTS(.flags = flags)));
  CHECK(length == strlen(expected) && strcmp(value, expected) == 0);
  gocomm_free(value);
}

void expect_usable(void) {
  int32_t sum = gocomm_rank(comm) + 1, ranks = gocomm_size(comm);
  OK(gocomm_allreduce(comm, &sum, &sum, 1, GOCOMM_INT32, GOCOMM_SUM, NULL));
  CHECK(sum == ranks * (ranks + 1) / 2);
}

void *before_guard_page(size_t bytes) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = (bytes + page - 1) / page * page;
  char *memory = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(memory != MAP_FAILED && mprotect(memory + usable, page, PROT_NONE) == 0);
  return memory + usable - bytes;
}

int count_entries(const char *directory) {
  DIR *listing = opendir(directory);
  CHECK(listing);
  int count = 0;
  for (struct dirent *entry; (entry = readdir(listing));) count += entry->d_name[0] != '.';
  closedir(listing);
  return count;
}

static void run_rank(void (*body)(void)) {
  OK(gocomm_init(NULL, &comm, NULL));
  rank = gocomm_rank(comm);
  size = gocomm_size(comm);
  body();
  if (comm) OK(gocomm_finalize(comm, NULL));
}

static void run_job(int ranks, void (*body)(void)) {
  gocomm_rendezvous_t rendezvous;
  char *ticket;
  set_number("GOCOMM_SIZE", ranks);
  OK(gocomm_rendezvous_start(NULL, &rendezvous, &ticket));
  CHECK(setenv("GOCOMM_ADDRESS", ticket, 1) == 0);
  gocomm_free(ticket);

  for (int slot = 1; slot < ranks; slot++) spawn_rank(slot);
  set_number("GOCOMM_RANK", 0);
  run_rank(body);
  for (int slot = 1; slot < ranks; slot++) CHECK(!children[slot] || reap(children[slot]) == 0);
  OK(gocomm_rendezvous_stop(rendezvous));
}

int main(int argc, char **argv) {
  arguments = argv;
  /* Shorter than ctest's limit, so that a call which hangs says for whom it waited. */
  setenv("GOCOMM_TIMEOUT", "120", 0);
  const char *parent = getenv("HARNESS_PARENT");
  for (int i = 0; argc == 2 && i < case_count; i++) {
    if (strcmp(argv[1], cases[i].name) != 0) continue;
    if (parent) {
      end_with(atoi(parent));
      run_rank(cases[i].body);
    } else if (cases[i].ranks > 0) {
      run_job(cases[i].ranks, cases[i].body);
    } else {
      cases[i].body();
    }
    return 0;
  }
  fprintf(stderr, "usage: %s CASE, which is one of:\n", argv[0]);
  for (int i = 0; i < case_count; i++) fprintf(stderr, "  %s\n", cases[i].name);
  return 2;
}
