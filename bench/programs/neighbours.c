/* neighbours
 *
 * Each rank gets a key from four neighbours and exchanges a message with them.
 * It then reports what it holds: other ranks' keys, sockets and memory. */
#include SHIM

#include <dirent.h>

enum { VALUE_SIZE = 300, NEIGHBOURS = 4 };
static const int steps[NEIGHBOURS] = {1, -1, 5, -5};

static int count_sockets(void) {
  int sockets = 0;
  DIR *fds = opendir("/proc/self/fd");
  if (!fds) die("cannot read /proc/self/fd");
  for (struct dirent *fd; (fd = readdir(fds));) {
    char target[8] = {0};
    sockets += readlinkat(dirfd(fds), fd->d_name, target, 7) == 7 && !strcmp(target, "socket:");
  }
  closedir(fds);
  return sockets;
}

static int count_cached_keys(void) {
  gocomm_opts_t opts = GOCOMM_OPTS_INIT;
  opts.flags = GOCOMM_CACHED;
  int keys = 0;
  for (int rank = 0; rank < world_size; rank++) {
    void *value = NULL;
    size_t size;
    keys += rank != my_rank && gocomm_get(world, rank, "endpoint", &value, &size, &opts) == GOCOMM_OK;
    gocomm_free(value);
  }
  return keys;
}

int main(void) {
  char value[VALUE_SIZE];
  shim_init();
  if (world_size < 11) die("neighbours needs at least 11 ranks");
  shim_put("endpoint", memset(value, my_rank, sizeof value), sizeof value);
  shim_fence(0);
  for (int i = 0; i < NEIGHBOURS; i++) {
    int to = (my_rank + world_size + steps[i]) % world_size, from = (my_rank + world_size - steps[i]) % world_size, word;
    if (!shim_key_is(to, "endpoint", memset(value, to, sizeof value), sizeof value)) die("wrong result: the key of rank %d", to);
    shim_send(&my_rank, sizeof my_rank, to);
    shim_recv(&word, sizeof word, from);
    if (word != from) die("wrong result: rank %d sent %d", from, word);
  }
  shim_fence(0);
  report("sockets", count_sockets());
  report("resident", resident_bytes());
  report("keys", count_cached_keys());
  shim_fence(0);
  shim_finalize();
  return 0;
}
