// The thin vector layer: the compiler's vector types, and the few operations that they lack.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "cpu/tier.h"
#include "plan/layout.h"

namespace mk {

constexpr int kLanes = MK_VECTOR_BITS / 32;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Floats4 = float __attribute__((vector_size(16)));
using Ints4 = int32_t __attribute__((vector_size(16)));

template <class Vector = Floats>
MK_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
MK_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Subtracting zero changes no value, so it compiles to the broadcast alone.
template <class Vector = Floats>
MK_INLINE Vector splat(float value) {
  return value - Vector{};
}

MK_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

MK_INLINE Floats lane_numbers() {
  static constexpr float kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// The first `count` lanes of `values`, and `filler` in the rest.
MK_INLINE Floats first_lanes(Floats values, int count, float filler = 0) {
  return count >= kLanes ? values : lane_numbers() < float(count) ? values : splat(filler);
}

// a * b + c, rounded once where the tier has the instruction.
MK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if MK_ARM
  return vfmaq_f32(c, a, b);
#elif MK_VECTOR_BITS == 512
  return _mm512_fmadd_ps(a, b, c);
#elif MK_AVX2
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Both give `b` if either is NaN, on every tier.
MK_INLINE Floats max(Floats a, Floats b) {
#if MK_ARM || defined(MODELKILN_SIMDE)
  return a > b ? a : b;
#elif MK_VECTOR_BITS == 512
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif MK_VECTOR_BITS == 256
  return _mm256_max_ps(a, b);
#else
  return _mm_max_ps(a, b);
#endif
}

MK_INLINE Floats min(Floats a, Floats b) {
#if MK_ARM || defined(MODELKILN_SIMDE)
  return a < b ? a : b;
#elif MK_VECTOR_BITS == 512
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif MK_VECTOR_BITS == 256
  return _mm256_min_ps(a, b);
#else
  return _mm_min_ps(a, b);
#endif
}

MK_INLINE Floats abs(Floats values) { return Floats(Words(values) & 0x7fffffffu); }

// Combines all lanes, in a fixed order.
template <class Combine>
MK_INLINE float reduce(Floats values, Combine combine) {
  Floats4 parts[kLanes / 4];
  store(parts, values);
  Floats4 four = parts[0];
  MK_UNROLL for (int i = 1; i < kLanes / 4; i++) four = combine(four, parts[i]);
  four = combine(four, Floats4{four[2], four[3], four[2], four[3]});
  return combine(four[0], four[1]);
}

MK_INLINE float sum_of(Floats values) {
  return reduce(values, [](auto a, auto b) { return a + b; });
}

MK_INLINE float max_of(Floats values) {
  return reduce(values, [](auto a, auto b) { return a > b ? a : b; });
}

// Adding this to a float below 2^22 leaves the nearest integer in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// 2^x, within 2e-7. Exactly 1 at 0 and exactly 0 below -126.5; it saturates at 2^127.
MK_INLINE Floats exp2(Floats x) {
  x = min(splat(127), max(splat(-127), x));
  Floats shifted = x + (kRounder + 127);
  Floats fraction = x - (shifted - (kRounder + 127));
  Floats power = splat(0.00132647271f);
  MK_UNROLL for (float coefficient :
                 {0.00967151286f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.f}) {
    power = multiply_add(power, fraction, splat(coefficient));
  }
  return power * Floats(Words(shifted) << 23);
}

MK_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp2(x * -kLog2E)); }

MK_INLINE void prefetch(const void* from, size_t bytes) {
  MK_UNROLL for (size_t at = 0; at < bytes; at += kLineBytes) {
    __builtin_prefetch(static_cast<const char*>(from) + at);
  }
}

}  // namespace mk
