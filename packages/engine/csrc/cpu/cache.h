// The paged KV cache.
//
// A page holds 32 positions of every attention layer, as one Sheet for each key-value head. Keys
// are a float panel, [dimension][32 positions], and values are a panel for each 32 dimensions,
// [position][32 dimensions], so both products of attention are the kernel of float_tile.h.
#pragma once

#include <vector>

#include "cpu/memory.h"
#include "cpu/panels.h"

namespace mk {

static_assert(kPage == kPanel);

constexpr size_t sheet_bytes(int head_size, size_t element) {
  size_t elements = (head_size + round_up(head_size, kPanel)) * size_t{kPage};
  return round_up(elements * element, size_t{kLineBytes}) + (element == 1 ? 2 * kPage * 4 : 0);
}

template <class T>
struct Sheet {
  static constexpr bool kScaled = sizeof(T) == 1;  // each position has a key and a value scale

  char* data;
  int head_size;

  T* keys() const { return reinterpret_cast<T*>(data); }
  T* values(int panel) const { return keys() + (head_size + panel * kPanel) * kPage; }
  float* key_scales() const { return value_scales() - kPage; }
  float* value_scales() const {
    return reinterpret_cast<float*>(data + sheet_bytes(head_size, sizeof(T))) - kPage;
  }

  // Both may be read up to a whole panel. Returns whether T can hold all their values.
  bool write(int position, const float* key, const float* value) const;
  void copy(int position, const Sheet& source, int source_position) const;
};

// One attention operation's part of the cache.
struct CacheLayer {
  char* first;
  size_t page_bytes;
  int heads, head_size;

  template <class T>
  Sheet<T> sheet(int page, int head) const {
    return {first + page * page_bytes + head * sheet_bytes(head_size, sizeof(T)), head_size};
  }
};

class Cache {
 public:
  explicit Cache(const mk_plan& plan);

  const CacheLayer& layer(int index) const { return layers_[index]; }
  void copy_slot(int source, int target) const;
  void release_pages(int first_page) const;

  // Calls `use` with a value of the stored type.
  template <class Use>
  void with_type(Use use) const {
    if (type_ == MK_F32) return use(float{});
    if (type_ == MK_F16) return use(Half{});
    return use(int8_t{});
  }

 private:
  int type_;
  Memory memory_;
  std::vector<CacheLayer> layers_;
};

}  // namespace mk
