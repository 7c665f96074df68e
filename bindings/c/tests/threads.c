/* Several threads at once. */
#include <pthread.h>
#include <stdatomic.h>

#include "harness.h"

enum { THREADS = 6 };

static pthread_barrier_t together;

static void in_threads(void *(*body)(void *)) {
  pthread_t threads[THREADS];
  int ids[THREADS];
  CHECK(pthread_barrier_init(&together, NULL, THREADS) == 0);
  for (int i = 0; i < THREADS; i++) {
    ids[i] = i;
    CHECK(pthread_create(&threads[i], NULL, body, &ids[i]) == 0);
  }
  for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
  pthread_barrier_destroy(&together);
}

static void *run_own_job(void *unused) {
  gocomm_t own;
  pthread_barrier_wait(&together);
  OK(gocomm_init(NULL, &own, NULL));
  OK(gocomm_barrier(own, NULL));
  OK(gocomm_finalize(own, NULL));
  return unused;
}

CASE(first_use, 0) { in_threads(run_own_job); }

static void *fail_in_own_way(void *id) {
  const gocomm_error_t *error = gocomm_last_error();
  CHECK(error->status == GOCOMM_OK && error->rank == -1 && strcmp(error->message, "") == 0);
  char key[16];
  void *value;
  snprintf(key, sizeof key, "thread-%d", *(int *)id);
  FAILS(gocomm_get(comm, 0, key, &value, NULL, OPTS(.flags = GOCOMM_CACHED)), NOT_FOUND, key);
  pthread_barrier_wait(&together);
  OK(gocomm_commit(comm));
  CHECK(gocomm_rank(0) == -1);
  CHECK(error->status == GOCOMM_ERR_NOT_FOUND && strstr(error->message, key));
  return NULL;
}

CASE(each_has_its_last_error, 1) { in_threads(fail_in_own_way); }

static void *exchange_on_own_tag(void *id) {
  int tag = *(int *)id;
  for (int i = 0; i < 1000; i++) {
    int sent = i * THREADS + tag, got = -1;
    gocomm_request_t request;
    OK(gocomm_send(comm, &sent, sizeof sent, 1 - rank, tag, OPTS(.request = &request)));
    OK(gocomm_recv(comm, &got, sizeof got, 1 - rank, tag, NULL, NULL));
    OK(gocomm_wait(request, NULL));
    CHECK(got == sent);
  }
  return NULL;
}

DATA_CASE(messages, 2) { in_threads(exchange_on_own_tag); }

static gocomm_request_t shared;
static atomic_int winners;

static void *wait_with_the_others(void *id) {
  static void *value;
  for (int round = 0; round < 200; round++) {
    if (*(int *)id == 0 && round % 2) OK(gocomm_get(comm, 0, "never", &value, NULL, OPTS(.request = &shared)));
    if (*(int *)id == 0 && round % 2 == 0) OK(gocomm_recv(comm, NULL, 0, 0, 0, NULL, OPTS(.request = &shared)));
    pthread_barrier_wait(&together);
    if (*(int *)id == 0) {
      OK(gocomm_cancel(shared));
    } else {
      gocomm_status_t status = gocomm_wait(shared, NULL);
      if (status == GOCOMM_ERR_CANCELLED) winners++;
      else FAILS(status, INVALID_ARGUMENT, "stale");
    }
    pthread_barrier_wait(&together);
    CHECK(winners == round + 1);
    pthread_barrier_wait(&together);
  }
  return NULL;
}

CASE(one_waiter_gets_the_result, 1) { in_threads(wait_with_the_others); }

static gocomm_status_t use(int way) {
  void *value = NULL;
  gocomm_peer_t peer = GOCOMM_PEER_INIT;
  gocomm_status_t status = way == 0   ? gocomm_get(comm, 0, "key", &value, NULL, NULL)
                           : way == 1 ? gocomm_peer(comm, 0, &peer, NULL)
                           : way == 2 ? gocomm_recv(comm, NULL, 0, 0, 0, NULL, NULL)
                                      : gocomm_barrier(comm, NULL);
  gocomm_free(value);
  return status;
}

static void *use_or_finalize(void *id) {
  gocomm_status_t status;
  pthread_barrier_wait(&together);
  if (*(int *)id >= 4) {
    status = gocomm_finalize(comm, NULL);
    winners += status == GOCOMM_OK;
    if (status == GOCOMM_OK) return NULL;
  } else {
    while ((status = use(*(int *)id)) == GOCOMM_OK) continue;
  }
  if (status != GOCOMM_ERR_CANCELLED) FAILS(status, INVALID_ARGUMENT, "finalize");
  return NULL;
}

CASE(finalize_while_in_use, 0) {
  for (int round = 0; round < 50; round++) {
    OK(gocomm_init(NULL, &comm, NULL));
    commit_key("key", "value");
    in_threads(use_or_finalize);
    CHECK(winners == round + 1);
  }
}
