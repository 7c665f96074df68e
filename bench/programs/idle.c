/* idle SECONDS
 *
 * Rank 1 waits in a receive for SECONDS, and reports the share of a core that
 * its whole process used meanwhile, and its resident memory. */
#include SHIM

int main(int argc, char **argv) {
  if (argc != 2) die("usage: idle SECONDS");
  int word = 0;
  shim_init();
  shim_barrier();
  if (my_rank == 0) {
    usleep((useconds_t)(atof(argv[1]) * 1e6));
    word = 42;
    shim_send(&word, sizeof word, 1);
  } else if (my_rank == 1) {
    double start = now(), used = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    shim_recv(&word, sizeof word, 0);
    report("cpu", (seconds_on(CLOCK_PROCESS_CPUTIME_ID) - used) / (now() - start));
    report("resident", resident_bytes());
    if (word != 42) die("wrong result: received %d", word);
  }
  shim_finalize();
  return 0;
}
