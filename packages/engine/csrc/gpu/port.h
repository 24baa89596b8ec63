// All that differs between CUDA, HIP and SYCL. No other file names a vendor.
//
// `vendor` has the host's calls, which only gpu/device.cpp and gpu/kernel.h make. The rest is for
// kernels, which include gpu/kernel.h.
#pragma once

#include <cmath>
#include <cstring>
#include <string>

#include "plan/failure.h"
#include "plan/layout.h"

#define MK_UNROLL _Pragma("unroll")
#define MK_ROLLED _Pragma("unroll 1")

#if defined(SYCL_LANGUAGE_VERSION)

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

#else  // CUDA and HIP, whose run times differ mostly by their prefix

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#define MK_API(name) hip##name
#define MK_API_NAME "HIP"
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define MK_API(name) cuda##name
#define MK_API_NAME "CUDA"
#endif

#define MK_DEVICE __device__ __forceinline__
#define MK_UNROLL_4 _Pragma("unroll 4")

namespace mk::gpu {

// Their float overloads.
namespace math {
using ::erfc, ::exp2, ::fabs, ::fma, ::fmax, ::fmin, ::rint, ::sqrt, ::tanh;
}  // namespace math

#if defined(__HIP__)

// Each architecture is compiled in a pass of its own: 64 lanes for GCN and CDNA, 32 for RDNA.
#if defined(__GFX8__) || defined(__GFX9__)
constexpr int kNativeWave = 64;
#elif defined(__GFX10__) || defined(__GFX11__) || defined(__GFX12__) || \
    !defined(__HIP_DEVICE_COMPILE__)
constexpr int kNativeWave = 32;
#else
constexpr int kNativeWave = __AMDGCN_WAVEFRONT_SIZE;
#endif

// It depends on the target's features, so it is right for the generic targets too.
#if defined(__HIP_DEVICE_COMPILE__) && __has_builtin(__builtin_amdgcn_sdot4)
#define MK_HAS_SDOT4
#endif

MK_DEVICE float widen(Half x) { return float(__builtin_bit_cast(_Float16, x.bits)); }
MK_DEVICE Half to_half(float x) { return {__builtin_bit_cast(uint16_t, _Float16(x))}; }

#else

constexpr int kNativeWave = 32;

MK_DEVICE float widen(Half x) { return __half2float(__ushort_as_half(x.bits)); }
MK_DEVICE Half to_half(float x) { return {__half_as_ushort(__float2half_rn(x))}; }

#endif

MK_DEVICE int dot4(uint32_t a, uint32_t b, int sum) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 610
  return __dp4a(int(a), int(b), sum);
#elif defined(__GFX11__) || defined(__GFX12__)
  return __builtin_amdgcn_sudot4(true, int(a), true, int(b), sum, false);
#elif defined(MK_HAS_SDOT4)
  return __builtin_amdgcn_sdot4(int(a), int(b), sum, false);
#else
  MK_UNROLL for (int i = 0; i < 32; i += 8) sum += int8_t(a >> i) * int8_t(b >> i);
  return sum;
#endif
}

template <class T>
MK_DEVICE T atomic_add(T* to, T value) {
  return atomicAdd(to, value);
}

MK_DEVICE void fence_device() { __threadfence(); }
MK_DEVICE int count_bits(uint64_t bits) { return int(__popcll(bits)); }

template <int Wave>
struct Thread {
  static constexpr int kWave = Wave;

  MK_DEVICE int x() const { return int(blockIdx.x); }
  MK_DEVICE int y() const { return int(blockIdx.y); }
  MK_DEVICE int lane() const { return int(threadIdx.x % kWave); }
  MK_DEVICE int wave() const { return int(threadIdx.x / kWave); }
  MK_DEVICE int thread() const { return int(threadIdx.x); }
  MK_DEVICE void sync() const { __syncthreads(); }
#if defined(__HIP__)
  MK_DEVICE void sync_wave() const {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
  }
  template <class T>
  MK_DEVICE T from_lane(T value, int source) const {
    return __shfl(value, source, kWave);
  }
  template <class T>
  MK_DEVICE T from_xor(T value, int mask) const {
    return __shfl_xor(value, mask, kWave);
  }
  MK_DEVICE uint64_t ballot(bool vote) const { return __ballot(vote) & ~0ull >> (64 - kWave); }
#else
  MK_DEVICE void sync_wave() const { __syncwarp(); }
  template <class T>
  MK_DEVICE T from_lane(T value, int source) const {
    return __shfl_sync(~0u, value, source);
  }
  template <class T>
  MK_DEVICE T from_xor(T value, int mask) const {
    return __shfl_xor_sync(~0u, value, mask);
  }
  MK_DEVICE uint64_t ballot(bool vote) const { return __ballot_sync(~0u, vote); }
#endif
};

namespace vendor {

struct Stream {
  MK_API(Stream_t) handle;
};

// Reading the last error clears it, so that the next launch is not blamed.
inline void check(MK_API(Error_t) status, const char* doing) {
  if (status == MK_API(Success)) return;
  static_cast<void>(MK_API(GetLastError)());
  fail(status == MK_API(ErrorMemoryAllocation) ? MK_NO_MEMORY : MK_FAILED, MK_API_NAME " %s: %s",
       doing, MK_API(GetErrorString)(status));
}

template <class Entry>
__global__ void __launch_bounds__(Entry::kThreads) named(const Entry entry) {
  __shared__ typename Entry::Shared shared;
  entry(Thread<kNativeWave>{}, shared);
}

template <class Entry>
void launch(Stream& stream, int, int x, int y, const Entry& entry) {
  // clang-format off
  named<<<dim3(x, y), Entry::kThreads, 0, stream.handle>>>(entry);
  // clang-format on
  check(MK_API(GetLastError)(), "cannot launch a kernel");
}

// The current device belongs to the calling thread, and other libraries may have changed it. The
// runner's is the first that CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES leaves.
inline void enter() {
  check(MK_API(SetDevice)(0), "cannot use its device");
  static_cast<void>(MK_API(GetLastError)());  // one that they have left is not ours
}

inline int current() {
  int number = 0;
  return MK_API(GetDevice)(&number) == MK_API(Success) ? number : 0;
}

inline void go_back(int number) { static_cast<void>(MK_API(SetDevice)(number)); }

inline mk_device describe(int wave) {
  int count = 0, driver = 0;
  check(MK_API(GetDeviceCount)(&count), "finds no device");
  if (!count) fail(MK_FAILED, MK_API_NAME " finds no device");
  enter();
#if defined(__HIP__)
  hipDeviceProp_t device{};
#else
  cudaDeviceProp device{};
#endif
  size_t free = 0, total = 0;
  check(MK_API(GetDeviceProperties)(&device, 0), "cannot describe its device");
  check(MK_API(DriverGetVersion)(&driver), "cannot describe its driver");
  check(MK_API(MemGetInfo)(&free, &total), "cannot measure the device's memory");
  mk_device found{};
  std::snprintf(found.name, sizeof found.name, "%.127s", device.name);
  std::snprintf(found.driver, sizeof found.driver, "%d", driver);
  found.is_gpu = 1;
  found.units = device.multiProcessorCount;
  found.free_bytes = int64_t(free);
  found.total_bytes = int64_t(total);
  found.wave = !wave || wave == device.warpSize ? device.warpSize : 0;
  return found;
}

inline size_t largest_allocation() { return SIZE_MAX; }

inline Stream* open() {
  MK_API(Stream_t) handle;
  check(MK_API(StreamCreateWithFlags)(&handle, MK_API(StreamNonBlocking)), "cannot open a stream");
  return new Stream{handle};
}

inline void close(Stream* stream) {
  static_cast<void>(MK_API(StreamDestroy)(stream->handle));
  delete stream;
}

// Null if there is no room.
inline void* allocate(Stream&, size_t bytes, bool pinned) {
  void* data = nullptr;
#if defined(__HIP__)
  const auto status = pinned ? hipHostMalloc(&data, bytes, 0) : hipMalloc(&data, bytes);
#else
  const auto status = pinned ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes);
#endif
  if (status != MK_API(ErrorMemoryAllocation)) return check(status, "cannot allocate"), data;
  static_cast<void>(MK_API(GetLastError)());
  return nullptr;
}

inline void release(Stream&, void* data, bool pinned) {
#if defined(__HIP__)
  static_cast<void>(pinned ? hipHostFree(data) : hipFree(data));
#else
  static_cast<void>(pinned ? cudaFreeHost(data) : cudaFree(data));
#endif
}

inline void zero(Stream& stream, void* data, size_t bytes) {
  check(MK_API(MemsetAsync)(data, 0, bytes, stream.handle), "cannot clear memory");
}

inline void wait(Stream& stream) { check(MK_API(StreamSynchronize)(stream.handle), "failed"); }

inline void copy(Stream& stream, void* to, const void* from, size_t bytes, bool to_device) {
  const auto way = to_device ? MK_API(MemcpyHostToDevice) : MK_API(MemcpyDeviceToHost);
  check(MK_API(MemcpyAsync)(to, from, bytes, way, stream.handle), "cannot copy");
}

}  // namespace vendor
}  // namespace mk::gpu

#endif
