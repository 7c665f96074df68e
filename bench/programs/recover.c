/* recover kill|freeze FILE
 *
 * The ranks loop over an allreduce until one kills or stops itself, having left
 * the time in FILE. The others shrink, and report the seconds from then until
 * the last of them had the error, and until the last had a right sum again. */
#include SHIM

#include <fcntl.h>
#include <signal.h>

static const double WARM_UP = 0.1;

/* Returns 0 if the call failed. */
static int checked_sum(int lost) {
  double value = my_rank + 1;
  if (!shim_try_sum(&value, lost)) return 0;
  if (value != world_size * (world_size + 1) / 2) die("wrong result: %d ranks summed to %g", world_size, value);
  return 1;
}

int main(int argc, char **argv) {
  if (argc != 3) die("usage: recover kill|freeze FILE");
  int file = open(argv[2], O_RDWR | O_CREAT, 0600);
  if (file < 0) die("cannot open %s", argv[2]);
  shim_init();
  shim_survive_errors();
  const int first_size = world_size, victim = world_size / 2;
  shim_barrier();
  double lost_at = now() + WARM_UP;
  while (checked_sum(victim)) {
    if (my_rank != victim || now() < lost_at) continue;
    for (int i = 0; i < 2; i++) { /* The first write pays for the file's page. */
      lost_at = now();
      if (pwrite(file, &lost_at, sizeof lost_at, 0) != sizeof lost_at) die("cannot write %s", argv[2]);
    }
    kill(getpid(), strcmp(argv[1], "freeze") ? SIGKILL : SIGSTOP);
    return 1;
  }
  double failed_at = now();
  shim_shrink();
  if (world_size != first_size - 1 || !checked_sum(victim)) die("the survivors did not recover");
  double recovered_at = shim_max(now());
  failed_at = shim_max(failed_at);
  if (pread(file, &lost_at, sizeof lost_at, 0) != sizeof lost_at) die("a call failed before the loss");
  if (my_rank == 0) {
    report("error", failed_at - lost_at);
    report("recovery", recovered_at - lost_at);
  }
  shim_finalize();
  return 0;
}
