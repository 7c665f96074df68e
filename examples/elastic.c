/* A training loop that loses a rank, takes in its replacement, hands it the
 * state, and ends with exactly the result of an undisturbed run.
 *
 *   gocomm run -n 4 --max-restarts 1 -- ./elastic
 */
#define _POSIX_C_SOURCE 200809L
#include <gocomm.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WEIGHTS = 8, STEPS = 100, FATAL_STEP = 40 };

/* How long to wait for a replacement. The launcher may have no restart left. */
enum { PATIENCE_MS = 20000 };

/* Gradients travel in fixed point. Their sum is then the same in any order, so
 * one process can work out the undisturbed result for comparison. */
#define SCALE 1e9

typedef struct {
  int64_t step;
  double weights[WEIGHTS];
} state_t;

static void check(gocomm_status_t status) {
  if (status == GOCOMM_OK) return;
  fprintf(stderr, "%s: %s\n", gocomm_status_name(status), gocomm_last_error()->message);
  exit(1);
}

/* Least squares on the sample that a rank has at this step. The true weights are 1, 2, 3... */
static void add_gradient(const state_t *state, int rank, int64_t gradient[WEIGHTS]) {
  double x[WEIGHTS], error = 0;
  uint64_t seed = (uint64_t)(state->step * 1000 + rank);
  for (int i = 0; i < WEIGHTS; i++) {
    seed = (seed ^ seed >> 29) * 6364136223846793005u + 1442695040888963407u;
    x[i] = (double)(seed >> 40) / (1 << 23) - 1;
    error += (state->weights[i] - (i + 1)) * x[i];
  }
  for (int i = 0; i < WEIGHTS; i++) gradient[i] += (int64_t)(error * x[i] * SCALE);
}

static void descend(state_t *state, const int64_t gradient[WEIGHTS], int size) {
  for (int i = 0; i < WEIGHTS; i++) state->weights[i] -= 0.3 * (double)gradient[i] / SCALE / size;
  state->step++;
}

/* A collective may succeed on some ranks and fail on others, so survivors may be
 * a step apart, and a replacement has nothing. All take the newest state. */
static gocomm_status_t resync(gocomm_t comm, state_t *state) {
  int size = gocomm_size(comm);
  int64_t newest = state->step * size + gocomm_rank(comm); /* the step, and who has it */
  gocomm_status_t status = gocomm_allreduce(comm, &newest, &newest, 1, GOCOMM_INT64, GOCOMM_MAX, NULL);
  if (status != GOCOMM_OK) return status;

  state_t copy = *state; /* after an error, the output is undefined */
  status = gocomm_broadcast(comm, &copy, sizeof copy, GOCOMM_UINT8, (int)(newest % size), NULL);
  if (status == GOCOMM_OK) *state = copy;
  return status;
}

static gocomm_status_t train(gocomm_t comm, state_t *state) {
  int rank = gocomm_rank(comm), size = gocomm_size(comm);
  gocomm_status_t status = resync(comm, state);
  if (status == GOCOMM_OK && gocomm_epoch(comm) > 0)
    printf("resuming at step %d in epoch %d\n", (int)state->step, (int)gocomm_epoch(comm));

  while (status == GOCOMM_OK && state->step < STEPS) {
    if (state->step == FATAL_STEP && rank == size / 2 && gocomm_epoch(comm) == 0) raise(SIGKILL);
    int64_t gradient[WEIGHTS] = {0};
    add_gradient(state, rank, gradient);
    status = gocomm_allreduce(comm, gradient, gradient, WEIGHTS, GOCOMM_INT64, GOCOMM_SUM, NULL);
    if (status == GOCOMM_OK) descend(state, gradient, size);
  }
  /* The last step may have failed on other ranks. If they reform, this fails too. */
  uint64_t done = 1;
  return status == GOCOMM_OK ? gocomm_agree(comm, &done, NULL) : status;
}

static state_t train_alone(int size) {
  state_t state = {0};
  while (state.step < STEPS) {
    int64_t gradient[WEIGHTS] = {0};
    for (int rank = 0; rank < size; rank++) add_gradient(&state, rank, gradient);
    descend(&state, gradient, size);
  }
  return state;
}

int main(void) {
  gocomm_t comm;
  check(gocomm_init(NULL, &comm, NULL)); /* a replacement waits here until the others reform */
  int size = gocomm_size(comm);

  state_t state = {0};
  for (gocomm_status_t status; (status = train(comm, &state)) != GOCOMM_OK;) {
    if (status < GOCOMM_ERR_PEER_UNAVAILABLE || status > GOCOMM_ERR_ABORTED) check(status);
    printf("step %d: %s\n", (int)state.step, gocomm_last_error()->message);
    gocomm_t next;
    gocomm_opts_t opts = GOCOMM_OPTS_INIT;
    opts.timeout_ms = PATIENCE_MS;
    check(gocomm_reform(comm, size, &next, &opts)); /* waits for the replacement */
    check(gocomm_finalize(comm, NULL));
    comm = next;
  }

  state_t undisturbed = train_alone(size);
  int same = memcmp(&state, &undisturbed, sizeof state) == 0;
  printf("C rank %d: %d steps, last weight %.9f, %s an undisturbed run\n", gocomm_rank(comm), (int)state.step,
         state.weights[WEIGHTS - 1], same ? "exactly as in" : "DIFFERENT from");
  check(gocomm_finalize(comm, NULL));
  return !same;
}
