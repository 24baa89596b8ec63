// Gathers all that a step sends to the device, so that it goes in one copy.
#pragma once

#include <cstring>
#include <vector>

#include "plan/layout.h"

namespace mk::gpu {

class Upload {
 public:
  Upload(char* host, const char* device, size_t room) : host_(host), device_(device), room_(room) {}

  // Returns where the values will be on the device, aligned to 16 bytes.
  template <class T>
  const T* add(const T* values, size_t count) {
    used_ = round_up<size_t>(used_, 16);
    const char* place = device_ + used_;
    extend(values, count);
    return reinterpret_cast<const T*>(place);
  }

  template <class T>
  const T* add(const std::vector<T>& values) {
    return add(values.data(), values.size());
  }

  // Puts more values right behind the last ones.
  template <class T>
  void extend(const T* values, size_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes && used_ + bytes <= room_) std::memcpy(host_ + used_, values, bytes);
    used_ += bytes;
  }

  size_t used() const { return used_; }
  bool fits() const { return used_ <= room_; }

 private:
  char* host_;
  const char* device_;
  size_t room_, used_ = 0;
};

}  // namespace mk::gpu
