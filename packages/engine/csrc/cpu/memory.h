// Zeroed memory that is committed as it is first written, in huge pages where the system has them.
// Under AddressSanitizer it lies between guard pages instead, and its last line touches one.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "cpu/guards.h"
#include "plan/failure.h"
#include "plan/layout.h"

namespace mk {

class Memory {
 public:
  Memory() = default;

  explicit Memory(size_t bytes) : mapped_(bytes + kSlack) {
    base_ = mmap(nullptr, mapped_, kGuarded ? PROT_NONE : PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base_ == MAP_FAILED) fail(MK_NO_MEMORY, "cannot reserve %zu MiB of memory", bytes >> 20);
    if constexpr (kGuarded) {
      open_between_guards();
    } else {
#ifdef MADV_HUGEPAGE
      madvise(base_, mapped_, MADV_HUGEPAGE);
#endif
    }
  }

  Memory(Memory&& other) noexcept { *this = std::move(other); }

  Memory& operator=(Memory&& other) noexcept {
    std::swap(base_, other.base_);
    std::swap(mapped_, other.mapped_);
    std::swap(forbidden_, other.forbidden_);
    return *this;
  }

  ~Memory() {
    for (const auto& [first, bytes] : forbidden_) unpoison(first, bytes);
    if (base_) munmap(base_, mapped_);
  }

  size_t size() const { return base_ ? mapped_ - kSlack : 0; }

  // Has AddressSanitizer report any access to these bytes, while this lives.
  void forbid(const char* first, size_t bytes) {
    if constexpr (kGuarded) {
      forbidden_.emplace_back(first, bytes);
      poison(first, bytes);
    }
  }

  // Gives back the huge pages that lie wholly past `offset`.
  void release_from(size_t offset) const {
    char *first = huge_page_from(as() + offset), *end = static_cast<char*>(base_) + mapped_;
    if (first < end) madvise(first, end - first, MADV_DONTNEED);
  }

  template <class T = char>
  T* as() const {
    char* first = huge_page_from(static_cast<char*>(base_) + kGuardBytes);
    return reinterpret_cast<T*>(kGuarded ? first + -whole_lines() % kHugePage : first);
  }

 private:
  static constexpr uintptr_t kHugePage = 2 << 20;
  static constexpr size_t kSlack = 2 * (kHugePage + kGuardBytes);

  static char* huge_page_from(char* at) {
    return reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(at), kHugePage));
  }

  size_t whole_lines() const { return round_up<size_t>(size(), kLineBytes); }
  char* last_line_end() const { return as() + whole_lines(); }
  char* first_page() const { return as() - reinterpret_cast<uintptr_t>(as()) % getpagesize(); }

  void open_between_guards() {
    if (mprotect(first_page(), last_line_end() - first_page(), PROT_READ | PROT_WRITE) != 0) {
      munmap(base_, mapped_);
      fail(MK_NO_MEMORY, "cannot open %zu MiB of memory", size() >> 20);
    }
    forbid(first_page(), as() - first_page());
    forbid(as() + size(), whole_lines() - size());
  }

  void* base_ = nullptr;
  size_t mapped_ = 0;
  std::vector<std::pair<const char*, size_t>> forbidden_;
};

}  // namespace mk
