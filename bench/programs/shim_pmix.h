/* The benchmarks' key calls, through PMIx. */
#include "common.h"

#include <pmix.h>

static pmix_proc_t self, everyone;
static int my_rank, world_size;

static inline void ok(pmix_status_t status) {
  if (status != PMIX_SUCCESS) die("PMIx: %s", PMIx_Error_string(status));
}

static inline void shim_init(void) {
  pmix_value_t *size;
  ok(PMIx_Init(&self, NULL, 0));
  everyone = self;
  everyone.rank = PMIX_RANK_WILDCARD;
  ok(PMIx_Get(&everyone, PMIX_JOB_SIZE, NULL, 0, &size));
  my_rank = (int)self.rank, world_size = (int)size->data.uint32;
  free(size);
}

static inline void shim_finalize(void) { ok(PMIx_Finalize(NULL, 0)); }

static inline void shim_put(const char *key, char *bytes, size_t size) {
  pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, size}};
  pmix_key_t padded = {0};
  strncpy(padded, key, PMIX_MAX_KEYLEN);
  ok(PMIx_Put(PMIX_GLOBAL, padded, &value));
  ok(PMIx_Commit());
}

static inline void shim_fence(int collect) {
  pmix_info_t info = {.key = PMIX_COLLECT_DATA, .value = {.type = PMIX_BOOL, .data.flag = collect}};
  ok(PMIx_Fence(&everyone, 1, &info, 1));
}

static inline int shim_key_is(int rank, const char *key, const char *want, size_t size) {
  pmix_proc_t owner = self;
  pmix_value_t *value;
  owner.rank = (pmix_rank_t)rank;
  ok(PMIx_Get(&owner, key, NULL, 0, &value));
  if (value->type != PMIX_BYTE_OBJECT) return 0;
  int same = value->data.bo.size == size && !memcmp(value->data.bo.bytes, want, size);
  free(value->data.bo.bytes);
  free(value);
  return same;
}
