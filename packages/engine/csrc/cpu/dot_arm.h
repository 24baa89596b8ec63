// Integer dot products on Arm. cpu/dot.h describes what a tier provides.
#pragma once

#include "cpu/storage.h"

namespace mk {

using DotFloats = Floats;
using DotInts = Ints;
using DotWords = Words;

constexpr int kDotTokens = 4;

// Both operands are signed here, so ByteDot takes the zero point out of the weights itself.
constexpr int kByteZero = 0;

struct PlainOperands {
  using Weights = int8x16_t;
  using Inputs = int8x16_t;
  static MK_INLINE Weights weights(DotWords codes) { return Weights(codes); }
  static MK_INLINE Inputs inputs(const int8_t* block, int quad) {
    return Inputs(vdupq_n_s32(load<int32_t>(block + 4 * quad)));
  }
};

#if defined(__ARM_FEATURE_DOTPROD)

struct NibbleDot : PlainOperands {
  static constexpr int kVectors = 4;
  using Sum = int32x4_t;
  // The instruction picks its quad from a register of four, so nothing is broadcast.
  struct Inputs {
    int8x16_t quads;
    int lane;
  };
  static MK_INLINE Inputs inputs(const int8_t* block, int quad) {
    return {vld1q_s8(block + quad / 4 * 16), quad % 4};
  }
  static MK_INLINE void add(Sum& sum, Weights weights, Inputs inputs) {
    sum = inputs.lane == 0   ? vdotq_laneq_s32(sum, weights, inputs.quads, 0)
          : inputs.lane == 1 ? vdotq_laneq_s32(sum, weights, inputs.quads, 1)
          : inputs.lane == 2 ? vdotq_laneq_s32(sum, weights, inputs.quads, 2)
                             : vdotq_laneq_s32(sum, weights, inputs.quads, 3);
  }
  static MK_INLINE DotInts total(Sum sum) { return sum; }
};

struct ByteDot : NibbleDot {
  static MK_INLINE Weights weights(DotWords codes) { return Weights(codes ^ 0x80808080u); }
};

#else

// Each 16-bit lane adds 8 products of at most 15 * 127, and two such lanes still fit.
struct NibbleDot : PlainOperands {
  static constexpr int kVectors = 2;
  struct Sum {
    int16x8_t low, high;
  };
  static MK_INLINE void add(Sum& sum, Weights weights, Inputs inputs) {
    sum.low = vmlal_s8(sum.low, vget_low_s8(weights), vget_low_s8(inputs));
    sum.high = vmlal_high_s8(sum.high, weights, inputs);
  }
  static MK_INLINE DotInts total(Sum sum) { return vpaddlq_s16(vpaddq_s16(sum.low, sum.high)); }
};

struct ByteDot : PlainOperands {
  static constexpr int kVectors = 2;
  struct Sum {
    int32x4_t low, high;
  };
  static MK_INLINE Weights weights(DotWords codes) { return Weights(codes ^ 0x80808080u); }
  static MK_INLINE void add(Sum& sum, Weights weights, Inputs inputs) {
    sum.low = vpadalq_s16(sum.low, vmull_s8(vget_low_s8(weights), vget_low_s8(inputs)));
    sum.high = vpadalq_s16(sum.high, vmull_high_s8(weights, inputs));
  }
  static MK_INLINE DotInts total(Sum sum) { return vpaddq_s32(sum.low, sum.high); }
};

#endif

}  // namespace mk
