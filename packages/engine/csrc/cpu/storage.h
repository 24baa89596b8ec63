// Conversions between a vector of floats and the narrower types that they are stored in.
#pragma once

#include "cpu/vectors.h"

namespace mk {

using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

MK_INLINE Words widen_bits(const void* from) {
#if MK_ARM
  return vmovl_u16(load<uint16x4_t>(from));
#elif defined(MODELKILN_SIMDE)
  return __builtin_convertvector(load<Shorts>(from), Words);
#elif MK_VECTOR_BITS == 512
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
#elif MK_AVX2
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#elif MK_VECTOR_BITS == 256
  __m128i all = load<__m128i>(from), zero = {};
  return Words(_mm256_set_m128i(_mm_unpackhi_epi16(all, zero), _mm_unpacklo_epi16(all, zero)));
#else
  return Words(_mm_unpacklo_epi16(_mm_cvtsi64_si128(load<int64_t>(from)), __m128i{}));
#endif
}

MK_INLINE Floats widen(const float* from) { return load(from); }

MK_INLINE Floats widen(const BFloat* from) { return Floats(widen_bits(from) << 16); }

// For finite values, which is all that packing and the cache let in.
MK_INLINE Floats widen(const Half* from) {
#if MK_ARM
  return vcvt_f32_f16(load<float16x4_t>(from));
#elif MK_VECTOR_BITS == 512 && !defined(MODELKILN_SIMDE)
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif MK_VECTOR_BITS == 256 && MK_AVX2
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  Words bits = widen_bits(from);
  Floats normal = Floats(((bits & 0x7fffu) << 13) + (112u << 23));
  Floats size = min(normal, normal + normal - 0x1p-14f);  // the second, for a subnormal
  return Floats(Words(size) | ((bits & 0x8000u) << 16));
#endif
}

MK_INLINE Floats widen(const int8_t* from) {
#if MK_ARM
  return to_floats(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))));
#elif defined(MODELKILN_SIMDE)
  using Chars = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Chars>(from), Floats);
#elif MK_VECTOR_BITS == 512
  return to_floats(Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from))));
#elif MK_AVX2
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))));
#elif MK_VECTOR_BITS == 256
  auto four = [](const int8_t* at) { return _mm_cvtepi8_epi32(_mm_cvtsi32_si128(load<int>(at))); };
  return to_floats(Ints(_mm256_set_m128i(four(from + 4), four(from))));
#else
  __m128i bytes = _mm_cvtsi32_si128(load<int>(from));
  bytes = _mm_unpacklo_epi8(bytes, bytes);
  return to_floats(Ints(_mm_unpacklo_epi16(bytes, bytes)) >> 24);
#endif
}

MK_INLINE void narrow(float* to, Floats values) { store(to, values); }

// Rounds to nearest even. No value is beyond kLargestHalf.
MK_INLINE void narrow(Half* to, Floats values) {
#if MK_ARM
  store(to, vcvt_f16_f32(values));
#elif MK_VECTOR_BITS == 512 && !defined(MODELKILN_SIMDE)
  store(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif MK_VECTOR_BITS == 256 && MK_AVX2 && !defined(MODELKILN_SIMDE)
  store(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  Floats size = abs(values);
  Words bits = Words(size), is_subnormal = Words(size < 0x1p-14f);
  Words normal = (bits + 0xfffu + ((bits >> 13) & 1u) - (112u << 23)) >> 13;
  Words subnormal = Words(size + 0.5f) - Words(splat(0.5f));
  Words half = (subnormal & is_subnormal) | (normal & ~is_subnormal);
  store(to, __builtin_convertvector(half | ((Words(values) >> 16) & 0x8000u), Shorts));
#endif
}

// `values` are whole numbers from -127 to 127.
MK_INLINE void narrow(int8_t* to, Floats values) {
  Ints whole = Ints(Words(values + kRounder) - Words(splat(kRounder)));
#if MK_ARM
  int16x4_t shorts = vmovn_s32(whole);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
#else
  __m128i parts[4] = {};
  store(parts, whole);
  __m128i bytes =
      _mm_packs_epi16(_mm_packs_epi32(parts[0], parts[1]), _mm_packs_epi32(parts[2], parts[3]));
  std::memcpy(to, &bytes, kLanes);
#endif
}

MK_INLINE Floats round_to_whole(Floats values) { return (values + kRounder) - kRounder; }

// The step between int8 codes that makes `largest` 127, and its inverse.
struct Int8Scale {
  explicit Int8Scale(float largest)
      : step(largest * (1.f / 127)), inverse(largest > 1e-30f ? 127 / largest : 0) {}
  float step, inverse;
};

}  // namespace mk
