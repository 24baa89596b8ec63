// The exact integer products of one weight block with the inputs of a few tokens.
//
// This is the only arithmetic that differs between tiers. A tier provides NibbleDot, for codes
// below 16, and ByteDot. Each prepares its `weights` (a quad of each row) and `inputs` (one quad,
// for all rows), can `add` their products to a Sum, and gives a block's `total` for each row.
// kVectors by kDotTokens sums fill its registers.
#pragma once

#include <type_traits>

#include "cpu/panels.h"

#if MK_X86
#include "cpu/dot_x86.h"
#else
#include "cpu/dot_arm.h"
#endif

namespace mk {

constexpr int kDotLanes = sizeof(DotInts) / 4;

// 32 inputs of one token. `bias` is -zero * scale * sum(values): the weights' zero point.
struct InputBlock {
  int8_t values[kBlock];
  float scale, bias;
};

template <class Block>
using DotFor = std::conditional_t<Block::kZero == Q8Block::kZero, ByteDot, NibbleDot>;

#if defined(__ARM_FEATURE_MATMUL_INT8)
// One instruction multiplies 8 inputs of two tokens by two rows.
template <int Tokens, int Vectors, class Block>
MK_INLINE void paired_block_dots(const Block& block, int row, const InputBlock* inputs,
                                 size_t stride, DotInts (&dots)[Tokens][Vectors]) {
  using Dot = DotFor<Block>;
  int32x4_t sums[Tokens / 2][Vectors][2] = {};
  MK_UNROLL for (int quad = 0; quad < Block::kQuads; quad += 2) {
    MK_UNROLL for (int v = 0; v < Vectors; v++) {
      auto first = int32x4_t(Dot::weights(quad_of<DotWords>(block, quad, row + v * kDotLanes)));
      auto next = int32x4_t(Dot::weights(quad_of<DotWords>(block, quad + 1, row + v * kDotLanes)));
      MK_UNROLL for (int t = 0; t < Tokens; t += 2) {
        int8x16_t pair = vcombine_s8(vld1_s8(inputs[t * stride].values + 4 * quad),
                                     vld1_s8(inputs[(t + 1) * stride].values + 4 * quad));
        auto& sum = sums[t / 2][v];
        sum[0] = vmmlaq_s32(sum[0], pair, int8x16_t(vzip1q_s32(first, next)));
        sum[1] = vmmlaq_s32(sum[1], pair, int8x16_t(vzip2q_s32(first, next)));
      }
    }
  }
  MK_UNROLL for (int t = 0; t < Tokens; t += 2) {
    MK_UNROLL for (int v = 0; v < Vectors; v++) {
      auto& sum = sums[t / 2][v];
      dots[t][v] = vcombine_s32(vget_low_s32(sum[0]), vget_low_s32(sum[1]));
      dots[t + 1][v] = vcombine_s32(vget_high_s32(sum[0]), vget_high_s32(sum[1]));
    }
  }
}
#endif

// For the rows from `row` on. Token t's inputs are inputs[t * stride].
template <int Tokens, int Vectors, class Block>
MK_INLINE void block_dots(const Block& block, int row, const InputBlock* inputs, size_t stride,
                          DotInts (&dots)[Tokens][Vectors]) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  if constexpr (Tokens % 2 == 0) return paired_block_dots(block, row, inputs, stride, dots);
#endif
  using Dot = DotFor<Block>;
  typename Dot::Sum sums[Tokens][Vectors] = {};
  MK_UNROLL for (int quad = 0; quad < Block::kQuads; quad++) {
    typename Dot::Weights weights[Vectors];
    MK_UNROLL for (int v = 0; v < Vectors; v++) {
      weights[v] = Dot::weights(quad_of<DotWords>(block, quad, row + v * kDotLanes));
    }
    MK_UNROLL for (int t = 0; t < Tokens; t++) {
      auto four = Dot::inputs(inputs[t * stride].values, quad);
      MK_UNROLL for (int v = 0; v < Vectors; v++) Dot::add(sums[t][v], weights[v], four);
    }
  }
  MK_UNROLL for (int t = 0; t < Tokens; t++) {
    MK_UNROLL for (int v = 0; v < Vectors; v++) dots[t][v] = Dot::total(sums[t][v]);
  }
}

}  // namespace mk
