#include "cpu/cache.h"

#include <algorithm>
#include <cfloat>
#include <type_traits>

#include "plan/checks.h"

namespace mk {
namespace {

constexpr size_t kKeptBytes = 16 << 20;  // so that short requests never wait for the system

template <class T>
bool fits(const float* head, int size) {
  constexpr float kLimit = std::is_same_v<T, Half> ? kLargestHalf : FLT_MAX;
  Floats misfits = {};
  for (int i = 0; i < size; i += kLanes) {
    misfits += abs(first_lanes(load(head + i), size - i)) <= kLimit ? Floats{} : splat(1);
  }
  return sum_of(misfits) == 0;
}

// Converts a head to the stored type, with zeros up to a whole panel. Returns its scale.
template <class T>
float convert(const float* head, int size, T* out) {
  Floats largest = {};
  for (int i = 0; Sheet<T>::kScaled && i < size; i += kLanes) {
    largest = max(largest, abs(first_lanes(load(head + i), size - i)));
  }
  Int8Scale scale(max_of(largest));
  for (int i = 0; i < round_up(size, kPanel); i += kLanes) {
    Floats values = first_lanes(load(head + i), size - i);
    narrow(out + i, Sheet<T>::kScaled ? round_to_whole(values * scale.inverse) : values);
  }
  return scale.step;
}

}  // namespace

template <class T>
bool Sheet<T>::write(int position, const float* key, const float* value) const {
  T converted[MK_MAX_HEAD_SIZE];
  const int size = head_size;
  if (!fits<T>(key, size) || !fits<T>(value, size)) return false;
  float key_scale = convert(key, size, converted);
  T* column = keys() + position;
  for (int i = 0; i < size; i++) column[i * kPage] = converted[i];
  float value_scale = convert(value, size, converted);
  for (int i = 0; i < size; i += kPanel) {
    std::memcpy(values(i / kPanel) + position * kPanel, converted + i, kPanel * sizeof(T));
  }
  if (kScaled) {
    key_scales()[position] = key_scale;
    value_scales()[position] = value_scale;
  }
  return true;
}

template <class T>
void Sheet<T>::copy(int position, const Sheet& source, int source_position) const {
  for (int i = 0; i < head_size; i++) {
    keys()[i * kPage + position] = source.keys()[i * kPage + source_position];
  }
  for (int panel = 0; panel * kPanel < head_size; panel++) {
    std::memmove(values(panel) + position * kPanel, source.values(panel) + source_position * kPanel,
                 kPanel * sizeof(T));
  }
  if (kScaled) {
    key_scales()[position] = source.key_scales()[source_position];
    value_scales()[position] = source.value_scales()[source_position];
  }
}

template struct Sheet<float>;
template struct Sheet<Half>;
template struct Sheet<int8_t>;

Cache::Cache(const mk_plan& plan) : type_(plan.cache_type) {
  size_t element = 0, page_bytes = 0;
  with_type([&](auto value) { element = sizeof value; });
  std::vector<size_t> offsets;
  for (const mk_op* op = plan.ops; op < plan.ops + plan.op_count; op++) {
    if (op->kind != MK_ATTENTION) continue;
    layers_.push_back({nullptr, 0, op->b.width / op->head_size, op->head_size});
    offsets.push_back(page_bytes);
    page_bytes += layers_.back().heads * sheet_bytes(op->head_size, element);
  }
  check_cache_size(plan.page_count, page_bytes);
  memory_ = Memory(page_bytes * plan.page_count);
  for (size_t i = 0; i < layers_.size(); i++) {
    layers_[i].first = memory_.as() + offsets[i];
    layers_[i].page_bytes = page_bytes;
  }
}

void Cache::release_pages(int first_page) const {
  if (layers_.empty()) return;
  const size_t kept = first_page * layers_[0].page_bytes;
  if (kKeptBytes < memory_.size()) memory_.release_from(std::max(kept, kKeptBytes));
}

void Cache::copy_slot(int source, int target) const {
  with_type([&](auto value) {
    using T = decltype(value);
    for (const CacheLayer& layer : layers_) {
      for (int head = 0; head < layer.heads; head++) {
        layer.sheet<T>(target / kPage, head)
            .copy(target % kPage, layer.sheet<T>(source / kPage, head), source % kPage);
      }
    }
  });
}

}  // namespace mk
