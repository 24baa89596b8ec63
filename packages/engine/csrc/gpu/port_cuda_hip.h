// CUDA's and HIP's side of gpu/port.h, which alone includes this. Their run times differ mostly by
// their prefix.
#pragma once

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
