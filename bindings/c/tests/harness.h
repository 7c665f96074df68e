/* The test harness. `PROGRAM CASE` runs one case. For a case of N ranks, that
 * process serves a rendezvous, starts N-1 copies of itself and is rank 0. Each
 * runs the body between init and finalize, and all must exit with 0. A case of 0
 * ranks starts in a process that has not used gocomm. */
#ifndef HARNESS_H
#define HARNESS_H

#include <gocomm.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#define CASE(name, ranks)                                                                     \
  static void name(void);                                                                     \
  __attribute__((constructor)) static void add_##name(void) { add_case(#name, ranks, name); } \
  static void name(void)

/* A case that ctest runs once for each transport. */
#define DATA_CASE CASE

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define OPTS(...) (&(gocomm_opts_t){.struct_size = sizeof(gocomm_opts_t), __VA_ARGS__})

#define CHECK(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
#define OK(call) expect_at(__FILE__, __LINE__, #call, (call), GOCOMM_OK, "")
/* The call must give that status, with a last error that holds the text. */
#define FAILS(call, status, text) expect_at(__FILE__, __LINE__, #call, (call), GOCOMM_ERR_##status, text)

/* The harness finalizes comm after the body, unless the body sets it to 0. */
extern gocomm_t comm;
extern int rank, size;

/* For rank 0: starts another process in that slot; waits for a rank to die of a signal. */
void spawn_rank(int slot);
void expect_killed(int slot, int signal);

/* Waits for a child, and returns its exit status, or minus the signal that ended it. */
int reap(pid_t child);

/* Runs a function in a forked child, and returns as reap does. */
int in_child(void (*body)(void));

/* Commits one key; checks one key's value. */
void commit_key(const char *key, const char *value);
void expect_key(int owner, const char *key, const char *expected, uint32_t flags);

/* Checks that comm still gives the right sum over all of its ranks. */
void expect_usable(void);

/* Memory of that size, followed by a page that may not be touched. It is never freed. */
void *before_guard_page(size_t bytes);

/* The number of entries in a directory, such as /proc/self/task. */
int count_entries(const char *directory);

void add_case(const char *name, int ranks, void (*body)(void));
_Noreturn void fail_at(const char *file, int line, const char *what);
void expect_at(const char *file, int line, const char *call, gocomm_status_t got, gocomm_status_t want,
               const char *text);

#endif
