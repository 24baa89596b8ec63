// AddressSanitizer cannot see where mapped memory ends, so a build with it marks the edges itself.
// In any other build all of this is empty.
#pragma once

#include <cstddef>

#if defined(__SANITIZE_ADDRESS__)
#define MK_GUARDED 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define MK_GUARDED 1
#endif
#endif

#if defined(MK_GUARDED)
#include <sanitizer/asan_interface.h>
#endif

namespace mk {

// kGuardBytes lie on each side of a mapping, and kGapBytes between the arrays that share one.
#if defined(MK_GUARDED)
constexpr size_t kGuardBytes = 256 << 20, kGapBytes = 4096;
inline void poison(const void* first, size_t bytes) { __asan_poison_memory_region(first, bytes); }
inline void unpoison(const void* first, size_t bytes) {
  __asan_unpoison_memory_region(first, bytes);
}
#else
constexpr size_t kGuardBytes = 0, kGapBytes = 0;
inline void poison(const void*, size_t) {}
inline void unpoison(const void*, size_t) {}
#endif

constexpr bool kGuarded = kGuardBytes != 0;

}  // namespace mk
