// Integer dot products on x86. cpu/dot.h describes what a tier provides.
#pragma once

#include "cpu/storage.h"

namespace mk {

#if MK_AVX2
using DotFloats = Floats;
using DotInts = Ints;
using DotWords = Words;
#else  // AVX widened the float instructions only
using DotFloats = Floats4;
using DotInts = Ints4;
using DotWords = uint32_t __attribute__((vector_size(16)));
#endif

#if MK_VECTOR_BITS == 512
#define MK_INTEGER(name) _mm512_##name
using Integers = __m512i;
constexpr int kDotTokens = 8;
#elif MK_AVX2
#define MK_INTEGER(name) _mm256_##name
using Integers = __m256i;
constexpr int kDotTokens = 4;
#else
#define MK_INTEGER(name) _mm_##name
using Integers = __m128i;
constexpr int kDotTokens = 4;
#endif

// The weights are used as they are stored, unsigned.
constexpr int kByteZero = 128;

// For the instructions that take weights and inputs as plain bytes.
struct PlainOperands {
  using Weights = Integers;
  using Inputs = Integers;
  static MK_INLINE Weights weights(DotWords codes) { return Integers(codes); }
  static MK_INLINE Inputs inputs(const int8_t* block, int quad) {
#if MK_AVX2 || !defined(__AVX__)
    return MK_INTEGER(set1_epi32)(load<int32_t>(block + 4 * quad));
#else
    return _mm_castps_si128(_mm_broadcast_ss(reinterpret_cast<const float*>(block) + quad));
#endif
  }
};

#if MK_VNNI

struct NibbleDot : PlainOperands {
  static constexpr int kVectors = 2;
  using Sum = Integers;
  static MK_INLINE void add(Sum& sum, Weights weights, Inputs inputs) {
#if defined(__AVXVNNI__) && MK_VECTOR_BITS == 256 && !defined(MODELKILN_SIMDE)
    sum = _mm256_dpbusd_avx_epi32(sum, weights, inputs);
#else
    sum = MK_INTEGER(dpbusd_epi32)(sum, weights, inputs);
#endif
    MK_KEEP(sum);
  }
  static MK_INLINE DotInts total(Sum sum) { return DotInts(sum); }
};

using ByteDot = NibbleDot;

#elif MK_AVX2 || defined(__SSSE3__)

// A block's sum stays in 16 bits: each half lane adds 16 products, and 16 * 15 * 127 = 30480.
struct NibbleDot : PlainOperands {
  static constexpr int kVectors = 2;
  using Sum = Integers;
  static MK_INLINE void add(Sum& sum, Weights weights, Inputs inputs) {
    sum = MK_INTEGER(add_epi16)(sum, MK_INTEGER(maddubs_epi16)(weights, inputs));
    MK_KEEP(sum);
  }
  static MK_INLINE DotInts total(Sum sum, int16_t factor = 1) {
    return DotInts(MK_INTEGER(madd_epi16)(sum, MK_INTEGER(set1_epi16)(factor)));
  }
};

// Two products of whole bytes would saturate 16 bits, so each nibble is summed apart.
struct ByteDot : PlainOperands {
  static constexpr int kVectors = 1;
  struct Sum {
    Integers low, high;
  };
  using Weights = Sum;
  static MK_INLINE Weights weights(DotWords codes) {
    return {Integers(codes & 0x0f0f0f0fu), Integers((codes >> 4) & 0x0f0f0f0fu)};
  }
  static MK_INLINE void add(Sum& sum, Weights weights, Inputs inputs) {
    NibbleDot::add(sum.low, weights.low, inputs);
    NibbleDot::add(sum.high, weights.high, inputs);
  }
  static MK_INLINE DotInts total(Sum sum) {
    return NibbleDot::total(sum.low) + NibbleDot::total(sum.high, 16);
  }
};

#else

// SSE2 multiplies nothing narrower than 16 bits, so even and odd bytes are widened apart.
struct NibbleDot {
  static constexpr int kVectors = 2;
  using Sum = Integers;
  struct Weights {
    Integers even, odd;
  };
  using Inputs = Weights;
  static MK_INLINE Weights weights(DotWords codes) {
    return {Integers(codes & 0x00ff00ffu), _mm_srli_epi16(Integers(codes), 8)};
  }
  static MK_INLINE Inputs inputs(const int8_t* block, int quad) {
    Integers bytes = PlainOperands::inputs(block, quad);
    return {_mm_srai_epi16(_mm_slli_epi16(bytes, 8), 8), _mm_srai_epi16(bytes, 8)};
  }
  static MK_INLINE void add(Sum& sum, Weights weights, Inputs inputs) {
    sum = _mm_add_epi32(sum, _mm_add_epi32(_mm_madd_epi16(weights.even, inputs.even),
                                           _mm_madd_epi16(weights.odd, inputs.odd)));
    MK_KEEP(sum);
  }
  static MK_INLINE DotInts total(Sum sum) { return DotInts(sum); }
};

using ByteDot = NibbleDot;

#endif

#if !MK_AVX2 && MK_VECTOR_BITS == 256
MK_INLINE Floats4 multiply_add(Floats4 a, Floats4 b, Floats4 c) { return a * b + c; }
#endif

}  // namespace mk
