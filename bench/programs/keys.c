/* keys [SECONDS]
 *
 * Each rank puts 300 bytes, fences, gets and checks every rank's, and reports
 * how long that took. Rank 0 then times a cached get for SECONDS, if given. */
#include SHIM

enum { VALUE_SIZE = 300, BATCH = 100 };
static const char KEY[] = "bench.endpoint";

static char *value_of(int rank) {
  static char value[VALUE_SIZE];
  memset(value, rank, sizeof value);
  memcpy(value, &rank, sizeof rank);
  return value;
}

static void get(int rank, const char *want) {
  if (!shim_key_is(rank, KEY, want, VALUE_SIZE)) die("wrong result: the key of rank %d", rank);
}

int main(int argc, char **argv) {
  shim_init();
  shim_fence(0);
  double start = now();
  shim_put(KEY, value_of(my_rank), VALUE_SIZE);
  shim_fence(1);
  for (int rank = 0; rank < world_size; rank++) get(rank, value_of(rank));
  double elapsed = now() - start;
  shim_fence(0); /* Ranks that are done must not take the cores to print and exit. */
  report("exchange", elapsed);

  if (argc > 1 && my_rank == 0) {
    const char *want = value_of(world_size - 1);
    const double seconds = atof(argv[1]);
    double gets = 0;
    start = now();
    do {
      for (int i = 0; i < BATCH; i++) get(world_size - 1, want);
      gets += BATCH;
    } while ((elapsed = now() - start) < seconds);
    report("get", elapsed / gets);
  }
  if (argc > 1) shim_fence(0);
  shim_finalize();
  return 0;
}
