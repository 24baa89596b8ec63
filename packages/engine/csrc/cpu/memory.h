// Zeroed memory that is committed as it is first written, in huge pages where the system has them.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <utility>

#include "plan/failure.h"

namespace mk {

class Memory {
 public:
  Memory() = default;

  explicit Memory(size_t bytes) : mapped_(bytes + 2 * kHugePage) {
    base_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base_ == MAP_FAILED) fail(MK_NO_MEMORY, "cannot reserve %zu MiB of memory", bytes >> 20);
#ifdef MADV_HUGEPAGE
    madvise(base_, mapped_, MADV_HUGEPAGE);
#endif
  }

  Memory(Memory&& other) noexcept { *this = std::move(other); }

  Memory& operator=(Memory&& other) noexcept {
    std::swap(base_, other.base_);
    std::swap(mapped_, other.mapped_);
    return *this;
  }

  ~Memory() {
    if (base_) munmap(base_, mapped_);
  }

  size_t size() const { return base_ ? mapped_ - 2 * kHugePage : 0; }

  // Gives back the huge pages that lie wholly past `offset`.
  void release_from(size_t offset) const {
    char *first = as() + ((offset + kHugePage - 1) & -kHugePage),
         *end = static_cast<char*>(base_) + mapped_;
    if (first < end) madvise(first, end - first, MADV_DONTNEED);
  }

  template <class T = char>
  T* as() const {
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(base_) + kHugePage - 1) & -kHugePage);
  }

 private:
  static constexpr uintptr_t kHugePage = 2 << 20;
  void* base_ = nullptr;
  size_t mapped_ = 0;
};

}  // namespace mk
