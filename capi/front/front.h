/* The front library, libgocomm.so. It owns what Go cannot do for a host
 * process: loading late, the fork and signal guards, and the thread's last
 * error. It knows nothing of jobs, and leaves checking arguments to the core. */
#ifndef GOCOMM_FRONT_H
#define GOCOMM_FRONT_H

#include "../call.h"

#pragma GCC visibility push(hidden)

typedef void core_entry_t(struct gocomm_call *call);

/* The core's entry point once this thread may use it, and NULL before that and
 * in a forked child. It is all that a call has to check. */
extern _Thread_local core_entry_t *thread_entry;

/* Loads the core if need be, and sets thread_entry or the last error. */
gocomm_status_t admit_thread(void);

/* Like admit_thread, but it never loads the core or sets the last error. */
void admit_thread_if_loaded(void);

/* These set the last error and return its status. The first takes over the message. */
gocomm_status_t keep_error(gocomm_error_t error);
gocomm_status_t fail(gocomm_status_t status, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* It allocates nothing: another thread may have held the allocator's lock at the fork. */
gocomm_status_t fail_forked(void);

#pragma GCC visibility pop

#endif
