/* The ranks exchange keys, fetch a late one, check each other's health and add
 * up their numbers.
 *
 *   gocomm run -n 4 -- ./hello
 */
#include <gocomm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The message says what failed, and which rank is at fault. */
static void check(gocomm_status_t status) {
  if (status == GOCOMM_OK) return;
  fprintf(stderr, "%s: %s\n", gocomm_status_name(status), gocomm_last_error()->message);
  exit(1);
}

static void expect_key(gocomm_t comm, int owner, const char *key, const char *expected) {
  void *value; /* it comes with a NUL after it */
  size_t size;
  check(gocomm_get(comm, owner, key, &value, &size, NULL));
  if (strcmp(value, expected) != 0) {
    fprintf(stderr, "rank %d has %s = %s, not %s\n", owner, key, (char *)value, expected);
    exit(1);
  }
  gocomm_free(value);
}

int main(void) {
  gocomm_t comm;
  check(gocomm_init(NULL, &comm, NULL)); /* the launcher's variables say which job to join */
  int rank = gocomm_rank(comm), size = gocomm_size(comm);

  /* A collecting fence fills every cache, so these gets need no network. */
  char endpoint[32];
  snprintf(endpoint, sizeof endpoint, "endpoint-%d", rank);
  check(gocomm_put(comm, "endpoint", endpoint, strlen(endpoint), NULL));
  check(gocomm_commit(comm));
  gocomm_opts_t collect = GOCOMM_OPTS_INIT;
  collect.flags = GOCOMM_COLLECT;
  check(gocomm_fence(comm, NULL, 0, &collect));
  for (int peer = 0; peer < size; peer++) {
    snprintf(endpoint, sizeof endpoint, "endpoint-%d", peer);
    expect_key(comm, peer, "endpoint", endpoint);
  }

  /* A late key needs no second fence: a get waits until its owner commits it. */
  if (rank == size - 1) {
    check(gocomm_put(comm, "late", "worth the wait", strlen("worth the wait"), NULL));
    check(gocomm_commit(comm));
  }
  expect_key(comm, size - 1, "late", "worth the wait");

  for (int peer = 0; peer < size; peer++) check(gocomm_check_peer_health(comm, peer, NULL));

  int32_t mine = rank + 1, sum, expected = size * (size + 1) / 2;
  check(gocomm_allreduce(comm, &mine, &sum, 1, GOCOMM_INT32, GOCOMM_SUM, NULL));
  printf("C rank %d of %d: got %d endpoints and the late key, all peers healthy, sum %d (%s)\n", rank, size, size,
         (int)sum, sum == expected ? "correct" : "WRONG");

  check(gocomm_finalize(comm, NULL));
  return sum != expected;
}
