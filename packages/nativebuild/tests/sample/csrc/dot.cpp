#include <cstdint>

#include "api.h"

#ifndef CPU_KERNEL
#error "CPU_KERNEL should be defined"
#endif

EXPORT const char* tier() { return MODELKILN_VARIANT; }

// Vectorised by the compiler, so each tier's library holds that tier's instructions.
EXPORT int32_t dot(const int8_t* a, const int8_t* b, int count) {
  int32_t sum = 0;
  for (int i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}
