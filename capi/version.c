#include "call.h"

/* Data, so that the front can check it without calling a core of another version. */
const char gocomm_core_version[] = CORE_VERSION;
