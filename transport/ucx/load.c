/* Loads UCX so that it leaves the host as it was. */
#define _GNU_SOURCE
#include "shim.h"
#include "table.h"

#ifdef HAVE_UCP
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define SONAME "libucp.so.0"

struct ucp_table shim_table;

/* ---- Exit. UCX's destructors must not run under a thread that is inside it. ---- */

static atomic_int inside, exiting;
static _Thread_local int entered;
static pid_t loader;

int shim_enter(void) {
  inside++;
  if (!exiting) return entered = 1;
  inside--;
  return 0;
}

void shim_leave(void) {
  entered = 0;
  inside--;
}

int shim_entered(void) { return entered; }

static void before_exit(void) {
  exiting = 1;
  for (int waited_ms = 0; inside > 0 && getpid() == loader && waited_ms < 1000; waited_ms++)
    nanosleep(&(struct timespec){.tv_nsec = 1000 * 1000}, NULL);
}

/* ---- What UCX's constructors read from the environment ---- */

/* These come first, and so win. Without them UCX takes signals, and patches mmap
 * in order to cache what it knows of memory. Go unmaps without calling libc, so
 * such a cache would go stale. */
static char *const forced[] = {
    "UCX_MEM_EVENTS=n", "UCX_MEM_MMAP_HOOK_MODE=none", "UCX_MEM_CUDA_HOOK_MODE=none", "UCX_MEMTYPE_CACHE=n",
    "UCX_HANDLE_ERRORS=none", "UCX_ERROR_SIGNALS=", "UCX_DEBUG_SIGNO=0",
};
/* A lost peer is gocomm's to report, and standard output is the host's. */
static char *const defaults[] = {"UCX_LOG_LEVEL=fatal", "UCX_LOG_FILE=stderr", "UCX_VFS_ENABLE=n"};

static int same_name(const char *entry, const char *other) { return strncmp(entry, other, strcspn(entry, "=") + 1) == 0; }

static int named_in(const char *entry, char *const *list, size_t length) {
  for (size_t i = 0; i < length; i++)
    if (same_name(entry, list[i])) return 1;
  return 0;
}

/* setenv could free the list under another thread's getenv, so a longer one stands
 * in for it, and is never freed. */
static char **extend(char **host) {
  size_t length = 0, at = 0;
  while (host && host[length]) length++;
  char **extended = calloc(length + LENGTH(forced) + LENGTH(defaults) + 1, sizeof *extended);
  if (!extended) return NULL;
  for (size_t i = 0; i < LENGTH(forced); i++) extended[at++] = forced[i];
  for (size_t i = 0; i < length; i++)
    if (!named_in(host[i], forced, LENGTH(forced))) extended[at++] = host[i];
  for (size_t i = 0; i < LENGTH(defaults); i++)
    if (!named_in(defaults[i], host, length)) extended[at++] = defaults[i];
  return extended;
}

/* ---- Loading ---- */

static char problem[1024];

struct opening {
  const char *path;
  void *library;
};

/* It has a thread to itself, because UCX may replace its caller's signal stack. */
static void *open_library(void *argument) {
  struct opening *opening = argument;
  /* A configuration file can still make UCX take these. */
  static const int signals[] = {SIGHUP, SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  struct sigaction handlers[LENGTH(signals)];
  char **host = environ, **extended = extend(host);
  if (!extended) {
    snprintf(problem, sizeof problem, "out of memory");
    return NULL;
  }
  for (size_t i = 0; i < LENGTH(signals); i++) sigaction(signals[i], NULL, &handlers[i]);
  environ = extended;
  if (!(opening->library = dlopen(opening->path, RTLD_NOW | RTLD_LOCAL))) snprintf(problem, sizeof problem, "%s", dlerror());
  if (environ == extended) environ = host;
  for (size_t i = 0; i < LENGTH(signals); i++) sigaction(signals[i], &handlers[i], NULL);
  return NULL;
}

/* To abort a large transfer, these versions use the registration cache even when
 * there is none, and crash. */
enum { FIRST_UNSAFE_MINOR = 16, LAST_UNSAFE_MINOR = 21 };

static const char *check_version(const struct shim_library *library) {
  const int old = library->major != OLDEST_MAJOR || library->minor < OLDEST_MINOR;
  if (!old && (library->minor < FIRST_UNSAFE_MINOR || library->minor > LAST_UNSAFE_MINOR)) return NULL;
  snprintf(problem, sizeof problem, "%s has version %u.%u%s", library->path, library->major, library->minor,
           old ? "" : ", which would crash this process when a transfer is aborted");
  return problem;
}

static const char *resolve(void *handle, struct shim_library *library) {
  void *symbol;
#define RESOLVE(name)                                                      \
  if (!(symbol = dlsym(handle, #name))) return "the library lacks " #name; \
  memcpy(&shim_table.name, &symbol, sizeof symbol);
  RESOLVE(ucp_get_version)
  Dl_info info;
  library->path = dladdr(symbol, &info) ? info.dli_fname : SONAME;
  shim_table.ucp_get_version(&library->major, &library->minor, &library->patch);
  if (check_version(library)) return problem;
  UCP_FUNCTIONS(RESOLVE)
  return shim_quieten_sends() ? NULL : "its calls of send cannot be guarded, so the death of a peer could crash this process";
}

const char *shim_load(const char *path, struct shim_library *library) {
  /* The parts of two versions would mix, so one that the host has loaded serves. */
  struct opening opening = {*path ? path : SONAME, dlopen(SONAME, RTLD_NOW | RTLD_NOLOAD)};
  pthread_t thread;
  if (!opening.library) {
    if (pthread_create(&thread, NULL, open_library, &opening) != 0) return "no thread can be started to load it";
    pthread_join(thread, NULL);
  }
  const char *failure = opening.library ? resolve(opening.library, library) : problem;
  if (failure) return failure;
  loader = getpid();
  atexit(before_exit);
  return NULL;
}

#else

const char *shim_load(const char *path, struct shim_library *library) {
  (void)path, (void)library;
  return "";
}

#endif
