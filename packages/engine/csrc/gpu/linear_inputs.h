// A linear's inputs as its kernels read them, and their rounding to int8.
#pragma once

#include "gpu/matrix.h"

namespace mk::gpu {

// Lines that start at multiples of 16 bytes and hold whole quads.
//
// An RMS norm costs no pass of its own. Its factor is one number for a row, which changes no int8
// code, so a kernel multiplies by the weights as it reads, sums the squares on the side, and
// applies the factor to its totals.
struct LinearInputs {
  Lines lines;
  int quads;
  const float* norm = nullptr;
  float epsilon = 0;

  // As in gpu/matrix.h, loads are apart from what is made of them.
  MK_DEVICE Floats fetch(int row, int quad) const {
    return load<float>(lines[row] + 4 * least(quad, quads - 1));
  }
  MK_DEVICE Floats fetch_norm(int quad) const {
    return load<float>((norm ? norm : lines.first) + 4 * least(quad, quads - 1));
  }

  // Zeros past the end.
  MK_DEVICE Floats given(Floats fetched, int quad) const {
    MK_UNROLL for (int i = 0; i < 4; i++) fetched[i] = quad < quads ? fetched[i] : 0;
    return fetched;
  }
  MK_DEVICE Floats weighted(Floats given, const Floats& fetched_norm) const {
    MK_UNROLL for (int i = 0; i < 4; i++) given[i] *= norm ? float(fetched_norm[i]) : 1;
    return given;
  }

  MK_DEVICE float factor(float squares) const {
    return norm ? 1 / math::sqrt(squares / float(4 * quads) + epsilon) : 1;
  }
};

MK_DEVICE float dot(const Floats& a, const Floats& b, float sum = 0) {
  MK_UNROLL for (int i = 0; i < 4; i++) sum = math::fma(a[i], b[i], sum);
  return sum;
}

MK_DEVICE void add_scaled(Floats& sums, const Floats& values, float factor) {
  MK_UNROLL for (int i = 0; i < 4; i++) sums[i] = math::fma(values[i], factor, sums[i]);
}

struct RoundedQuad {
  uint32_t codes;
  float step;  // not finite if any input that shares it is not
};

// The members of a team hold 32 inputs, which share one step, or two if `narrow`. The whole wave
// must call this.
template <class Block>
MK_DEVICE RoundedQuad round_to_int8(const Block& block, const Floats& values, bool narrow) {
  // As integers, sizes keep their order, and a NaN is the largest.
  int size = 0;
  MK_UNROLL for (int i = 0; i < 4; i++) size = most(size, bit_cast<int>(values[i]) & 0x7fffffff);
  size = block.template wave_reduce<kTeam / 2>(size, [](int a, int b) { return most(a, b); });
  if (!narrow) size = most(size, block.from_xor(size, kTeam / 2));
  const float largest = bit_cast<float>(size), inverse = largest > 1e-30f ? 127 / largest : 0;

  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  uint32_t codes = 0;
  MK_UNROLL for (int i = 0; i < 4; i++) {
    codes |= (bit_cast<uint32_t>(math::fma(values[i], inverse, kRounder)) & 255) << 8 * i;
  }
  return {codes, largest * (1.f / 127)};
}

MK_DEVICE int sum_of_codes(uint32_t codes, int sum = 0) { return dot4(codes, 0x01010101u, sum); }

// What goes with each 16 rounded inputs. Both halves of a slice of 32 have that of the whole.
struct alignas(8) InputSlice {
  float step;
  int32_t sum;  // of the codes, which takes the weights' zero point out of a product
};

// Rounded inputs for the tiled kernel, padded with zeros to whole stages.
struct RoundedLines {
  static constexpr int kStageInputs = 128, kSliceInputs = 16;

  Lines codes;  // four to a word
  InputSlice* slices;

  MK_DEVICE InputSlice* slices_of(int row) const {
    return slices + row * (codes.stride / (kSliceInputs / 4));
  }
};

}  // namespace mk::gpu
