/* Opens the library by a relative path, moves away, uses it, and closes it while it is in use. */
#include <dlfcn.h>
#include <gocomm.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
  void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
  if (!library || chdir("/") != 0) return 1;

  gocomm_status_t (*init)(const gocomm_config_t *, gocomm_t *, const gocomm_opts_t *);
  int (*size)(gocomm_t);
  *(void **)&init = dlsym(library, "gocomm_init");
  *(void **)&size = dlsym(library, "gocomm_size");
  gocomm_t comm;
  if (init(NULL, &comm, NULL) != GOCOMM_OK || dlclose(library) != 0) return 1;
  printf("size %d\n", size(comm));
  return 0;
}
