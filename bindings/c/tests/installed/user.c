/* A user's smallest program. */
#include <gocomm.h>
#include <stdio.h>

int main(void) {
  gocomm_t comm;
  gocomm_status_t status = gocomm_init(NULL, &comm, NULL);
  if (status != GOCOMM_OK) {
    printf("%s: %s\n", gocomm_status_name(status), gocomm_last_error()->message);
    return 0;
  }
  printf("rank %d of %d\n", gocomm_rank(comm), gocomm_size(comm));
  return gocomm_finalize(comm, NULL) != GOCOMM_OK;
}
