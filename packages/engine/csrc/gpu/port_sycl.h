// SYCL's side of gpu/port.h, which alone includes this.
#pragma once

#include <sycl/sycl.hpp>

#define MK_DEVICE inline __attribute__((always_inline))
#define MK_UNROLL_4  // left to the compiler in the driver, which knows the device

namespace mk::gpu {

namespace math = sycl;

MK_DEVICE float widen(Half x) { return float(sycl::bit_cast<sycl::half>(x.bits)); }
MK_DEVICE Half to_half(float x) { return {sycl::bit_cast<uint16_t>(sycl::half(x))}; }

// Intel's GPU compiler turns this pattern into its dp4a.
MK_DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
  MK_UNROLL for (int i = 0; i < 32; i += 8) sum += int8_t(a >> i) * int8_t(b >> i);
  return sum;
}

template <class T>
MK_DEVICE T atomic_add(T* to, T value) {
  return sycl::atomic_ref<T, sycl::memory_order::relaxed, sycl::memory_scope::device>(*to)
      .fetch_add(value);
}

MK_DEVICE int count_bits(uint64_t bits) { return int(sycl::popcount(bits)); }

MK_DEVICE void fence_device() {
  sycl::atomic_fence(sycl::memory_order::acq_rel, sycl::memory_scope::device);
}

template <int Wave>
struct Thread {
  static constexpr int kWave = Wave;
  sycl::nd_item<2> item;

  MK_DEVICE int x() const { return int(item.get_group(1)); }
  MK_DEVICE int y() const { return int(item.get_group(0)); }
  MK_DEVICE int lane() const { return int(item.get_sub_group().get_local_linear_id()); }
  MK_DEVICE int wave() const { return int(item.get_sub_group().get_group_linear_id()); }
  MK_DEVICE int thread() const { return wave() * kWave + lane(); }
  MK_DEVICE void sync() const { sycl::group_barrier(item.get_group()); }
  MK_DEVICE void sync_wave() const { sycl::group_barrier(item.get_sub_group()); }
  template <class T>
  MK_DEVICE T from_lane(T value, int source) const {
    return sycl::select_from_group(item.get_sub_group(), value, source);
  }
  template <class T>
  MK_DEVICE T from_xor(T value, int mask) const {
    return sycl::permute_group_by_xor(item.get_sub_group(), value, mask);
  }
  // The ballot of Intel's extension has only 32 bits.
  MK_DEVICE uint64_t ballot(bool vote) const {
    return sycl::reduce_over_group(item.get_sub_group(), uint64_t{vote} << lane(), sycl::plus<>());
  }
};

namespace vendor {

struct Stream {
  sycl::queue queue;
};

template <class Entry, int Wave>
struct Named {
  Entry entry;
  sycl::local_accessor<typename Entry::Shared> shared;
  [[sycl::reqd_sub_group_size(Wave)]] [[sycl::reqd_work_group_size(1, Entry::kThreads)]] void
  operator()(sycl::nd_item<2> item) const {
    entry(Thread<Wave>{item}, shared[0]);
  }
};

// Both widths are compiled. A device is only ever given code for the one that it runs.
template <class Entry>
void launch(Stream& stream, int wave, int x, int y, const Entry& entry) try {
  const sycl::nd_range<2> range({size_t(y), size_t(x) * Entry::kThreads}, {1, Entry::kThreads});
  stream.queue.submit([&](sycl::handler& handler) {
    const sycl::local_accessor<typename Entry::Shared> shared(1, handler);
    if (wave == 64) return handler.parallel_for(range, Named<Entry, 64>{entry, shared});
    handler.parallel_for(range, Named<Entry, 32>{entry, shared});
  });
} catch (const sycl::exception& error) {
  // The driver's compiler gives a long log, with the reason at its end.
  const std::string said = error.what();
  fail(error.code() == sycl::errc::memory_allocation ? MK_NO_MEMORY : MK_FAILED,
       "SYCL cannot launch a kernel: %s", said.c_str() + std::max<size_t>(said.size(), 200) - 200);
}

// The first GPU that ONEAPI_DEVICE_SELECTOR leaves, or else another device.
inline const sycl::device& chosen() {
  try {
    static const auto* device = new sycl::device(sycl::default_selector_v);
    return *device;
  } catch (const sycl::exception& error) {
    fail(MK_FAILED, "SYCL finds no device: %s", error.what());
  }
}

// `wave` is the width that is asked for, or 0.
inline mk_device describe(int wave) {
  namespace info = sycl::info::device;
  const sycl::device& device = chosen();
  mk_device found{};
  std::snprintf(found.name, sizeof found.name, "%s", device.get_info<info::name>().c_str());
  std::snprintf(found.driver, sizeof found.driver, "%s",
                device.get_info<info::driver_version>().c_str());
  found.is_gpu = device.is_gpu();
  found.units = int(device.get_info<info::max_compute_units>());
  found.free_bytes = found.total_bytes = int64_t(device.get_info<info::global_mem_size>());
  if (device.has(sycl::aspect::ext_intel_free_memory)) {
    // A driver that cannot tell, as for an integrated GPU, may still claim to, and then says 0.
    const auto free = device.get_info<sycl::ext::intel::info::device::free_memory>();
    if (free) found.free_bytes = std::min(int64_t(free), found.total_bytes);
  }
  for (const int width : device.get_info<info::sub_group_sizes>()) {
    if (width == (wave ? wave : 32)) found.wave = width;
  }
  return found;
}

// Just under 4 GiB on many of Intel's GPUs, whose kernels would address more of one wrongly.
inline size_t largest_allocation() {
  return chosen().get_info<sycl::info::device::max_mem_alloc_size>();
}

inline void enter() {}
inline int current() { return 0; }
inline void go_back(int) {}

inline Stream* open() {
  const auto rethrow = [](const sycl::exception_list& errors) {
    for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
  };
  return new Stream{sycl::queue(chosen(), rethrow, sycl::property::queue::in_order())};
}

inline void close(Stream* stream) { delete stream; }

// Null if there is no room.
inline void* allocate(Stream& stream, size_t bytes, bool pinned) {
  const auto kind = pinned ? sycl::usm::alloc::host : sycl::usm::alloc::device;
  return sycl::aligned_alloc(256, bytes, stream.queue, kind);
}

inline void release(Stream& stream, void* data, bool) { sycl::free(data, stream.queue); }
inline void zero(Stream& stream, void* data, size_t bytes) { stream.queue.memset(data, 0, bytes); }
inline void wait(Stream& stream) { stream.queue.wait_and_throw(); }

inline void copy(Stream& stream, void* to, const void* from, size_t bytes, bool) {
  stream.queue.memcpy(to, from, bytes);
}

}  // namespace vendor
}  // namespace mk::gpu
