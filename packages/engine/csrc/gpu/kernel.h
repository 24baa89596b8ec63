// What a kernel is written in. It is a struct of its arguments:
//
//   struct Twice {
//     static constexpr int kThreads = 256;  // in a block; a multiple of 64
//     struct Shared {};                     // the block's own memory, not initialised
//     Lines out;
//     template <class Block>
//     MK_DEVICE void operator()(const Block& block, Shared& shared) const;
//   };
//   launch(device, {blocks_in_x, blocks_in_y}, Twice{out});
//
// Every thread of a block must reach each sync() and block-wide reduction, and every lane of a wave
// each shuffle and wave-wide reduction. No kernel uses `double`, which some GPUs lack.
#pragma once

#include <type_traits>

#include "gpu/device.h"
#include "gpu/port.h"

namespace mk::gpu {

constexpr float kInfinity = __builtin_huge_valf();

template <class To, class From>
MK_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
MK_ANYWHERE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MK_ANYWHERE constexpr T most(T a, T b) {
  return a < b ? b : a;
}

MK_DEVICE float widen(float x) { return x; }
MK_DEVICE float widen(int8_t x) { return float(x); }
MK_DEVICE float widen(BFloat x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
MK_DEVICE int lowest_bit(uint64_t bits) { return count_bits(~bits & (bits - 1)); }

// 4, 8 or 16 bytes that move in one instruction.
template <class T, int Count = 16 / sizeof(T)>
struct alignas(Count * sizeof(T)) Pack {
  T values[Count];
  MK_DEVICE T& operator[](int i) { return values[i]; }
  MK_DEVICE const T& operator[](int i) const { return values[i]; }
};

// The address must be a multiple of the pack's size, or a GPU faults. A CPU does not, so tests on
// one define MODELKILN_CHECK_ALIGNMENT.
template <class P>
MK_DEVICE P* aligned_as(const void* address) {
#if defined(MODELKILN_CHECK_ALIGNMENT)
  if (reinterpret_cast<uintptr_t>(address) % alignof(P)) address = nullptr;
#endif
  return static_cast<P*>(const_cast<void*>(address));
}

template <class T, int Count = 16 / sizeof(T)>
MK_DEVICE Pack<T, Count> load(const void* from) {
  return *aligned_as<const Pack<T, Count>>(from);
}

template <class T, int Count>
MK_DEVICE void store(void* to, const Pack<T, Count>& pack) {
  *aligned_as<Pack<T, Count>>(to) = pack;
}

// Four floats of a view, which may start at any column. The test is the same for a whole wave.
MK_DEVICE Pack<float> load_view(const float* from) {
  if (reinterpret_cast<uintptr_t>(from) % 16 == 0) return load<float>(from);
  return {{from[0], from[1], from[2], from[3]}};
}

// A thread's view of its block. Reductions take 32-bit values, have a fixed order, and give the
// result to every thread that took part.
template <class Base, int Threads>
struct Block : Base {
  static constexpr int kThreads = Threads, kWaves = Threads / Base::kWave;
  float* partials;  // shared, one for each wave

  // Over each run of `Width` lanes, a power of two. `combine` must be commutative.
  template <int Width = Base::kWave, class T, class Combine>
  MK_DEVICE T wave_reduce(T value, Combine combine) const {
    static_assert(Width <= Base::kWave);
    MK_UNROLL for (int mask = Width / 2; mask > 0; mask /= 2) {
      value = combine(value, this->from_xor(value, mask));
    }
    return value;
  }

  template <int Width = Base::kWave, class T>
  MK_DEVICE T wave_sum(T value) const {
    return wave_reduce<Width>(value, [](T a, T b) { return a + b; });
  }

  // Passes over a NaN.
  template <int Width = Base::kWave>
  MK_DEVICE float wave_max(float value) const {
    return wave_reduce<Width>(value, [](float a, float b) { return math::fmax(a, b); });
  }

  // It holds two barriers. The first keeps this call's writes behind the last call's reads.
  MK_DEVICE float sum(float value) const {
    value = wave_sum(value);
    this->sync();
    if (this->lane() == 0) partials[this->wave()] = value;
    this->sync();
    value = partials[0];
    MK_UNROLL for (int i = 1; i < kWaves; i++) value += partials[i];
    return value;
  }
};

template <class Kernel>
struct Entry {
  static constexpr int kThreads = Kernel::kThreads;
  struct alignas(16) Shared {
    typename Kernel::Shared own;
    float partials[kThreads / 32];
  };
  static_assert(kThreads % 64 == 0 && kThreads <= 512, "every device must take the block");
  static_assert(sizeof(Shared) <= 48 << 10, "every device must have the shared memory");
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 1024);

  Kernel kernel;

  template <class Base>
  MK_DEVICE void operator()(const Base& thread, Shared& shared) const {
    kernel(Block<Base, kThreads>{thread, shared.partials}, shared.own);
  }
};

struct Grid {
  static constexpr int kMostY = 65535;
  int x, y = 1;
};

// Launches run in order, and each sees all that the ones before it wrote.
template <class Kernel>
void launch(const Device& device, Grid grid, const Kernel& kernel) {
  if (grid.x == 0 || grid.y == 0) return;
  // SYCL and HIP count a grid's threads in 32 bits.
  if (grid.y > Grid::kMostY || int64_t{grid.x} * grid.y * Kernel::kThreads > INT32_MAX) {
    fail(MK_INVALID, "a grid of %d by %d blocks is too big for a GPU", grid.x, grid.y);
  }
  vendor::launch(device.stream(), device.wave(), grid.x, grid.y, Entry<Kernel>{kernel});
}

}  // namespace mk::gpu
