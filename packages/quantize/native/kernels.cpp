// Block quantization, compiled once for each tier.
//
// Each vector lane holds a block of a different row. No sum crosses lanes, so the vector width
// cannot change a result. Nothing here instantiates a library template: the linker could hand the
// AVX2 copy to baseline code.
#include "kernels.h"

#include <cstring>

namespace modelkiln::TIER {
namespace {

#ifdef __AVX2__
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr int32_t kInfinity = 0x7f800000, kHalfInfinity = 0x7c00;
constexpr int32_t kRebias = (127 - 15) << 23;  // from an fp16 exponent to an fp32 one

template <class To, class From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

float FromHalf(uint32_t half) {
  const uint32_t size = half & 0x7fff;
  const uint32_t is_subnormal = -uint32_t{size < 0x400}, is_special = -uint32_t{size >= 0x7c00};
  const uint32_t subnormal = BitCast<uint32_t>(static_cast<int32_t>(size) * 0x1p-24f);
  const uint32_t normal = ((size << 13) + kRebias) | (is_special & kInfinity);
  return BitCast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                        (half & 0x8000) << 16);
}

// Rounds to nearest, ties to even. Overflow and NaN give infinity.
Ints ToHalf(Floats value) {
  Ints size = (Ints)value & 0x7fffffff;
  size = size < kInfinity ? size : kInfinity;
  // Floats near 0.5 are 2^-24 apart, as fp16's subnormals are.
  const Ints subnormal = (Ints)((Floats)size + 0.5f) - BitCast<int32_t>(0.5f);
  const Ints normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  const Ints half = size < kRebias + (1 << 23) ? subnormal : normal;
  return (half < kHalfInfinity ? half : kHalfInfinity) | ((Ints)value >> 16 & 0x8000);
}

// Reads the block of `row` that starts at column `first`, padded with zeros.
inline void LoadBlock(const Rows& weights, size_t row, size_t first, float* out) {
  const size_t width = weights.type == Type::kFloat32 ? 4 : 2;
  const unsigned char* from = weights.data + (row * weights.columns + first) * width;
  unsigned char padded[4 * kBlock];
  if (first + kBlock > weights.columns) {
    std::memset(padded, 0, sizeof padded);
    std::memcpy(padded, from, (weights.columns - first) * width);
    from = padded;
  }
  if (weights.type == Type::kFloat32) {
    std::memcpy(out, from, 4 * kBlock);
    return;
  }
  uint16_t halves[kBlock];
  std::memcpy(halves, from, sizeof halves);
  if (weights.type == Type::kBFloat16) {
    for (size_t i = 0; i < kBlock; ++i) out[i] = BitCast<float>(uint32_t{halves[i]} << 16);
  } else {
    for (size_t i = 0; i < kBlock; ++i) out[i] = FromHalf(halves[i]);
  }
}

void LoadColumns(const float* values, size_t columns, size_t first, float* out) {
  LoadBlock({reinterpret_cast<const unsigned char*>(values), Type::kFloat32, 1, columns}, 0, first,
            out);
}

struct Range {
  Floats lowest, highest;

  Floats Nearest(Floats value) const {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves no bits for a fraction
    value = value > lowest ? value : lowest;
    value = value < highest ? value : highest;
    return (value + kRounder) - kRounder;
  }
};

// The scale with the least weighted squared error. Each level fixes a set of codes, and the best
// scale for given codes is a least-squares fit. The scale's sign is free, so the largest value can
// use the side of the range that has one more code.
Floats BestScale(const Floats* block, const float* importance, const Search& search, Range range) {
  Ints size{}, largest{};
  for (size_t i = 0; i < kBlock; ++i) {
    const Ints magnitude = (Ints)block[i] & 0x7fffffff;  // as integers, NaN is largest of all
    largest = magnitude > size ? (Ints)block[i] : largest;
    size = magnitude > size ? magnitude : size;
  }
  const Floats inverse = size > BitCast<int32_t>(0x1p-100f) ? 1.0f / (Floats)largest : Floats{};
  Floats unit[kBlock], weight[kBlock];
  for (size_t i = 0; i < kBlock; ++i) {
    unit[i] = block[i] * inverse;
    weight[i] = Floats{} + importance[i];
  }
  Floats best_fit{}, best_gain{};
  for (size_t trial = 0; trial < search.level_count; ++trial) {
    const float level = search.levels[trial];
    Floats cross{}, square{};
    for (size_t i = 0; i < kBlock; ++i) {
      const Floats code = range.Nearest(unit[i] * level), weighted = weight[i] * code;
      cross += weighted * unit[i];
      square += weighted * code;
    }
    const Floats fit = cross / square, gain = fit * cross;  // 0 / 0 loses the comparison
    best_fit = gain > best_gain ? fit : best_fit;
    best_gain = gain > best_gain ? gain : best_gain;
  }
  return best_fit * (Floats)largest;
}

// Packs from the low bits up, as MatMulNBits does.
void Encode(const Floats* block, Floats scale, int bits, Range range, Words* words) {
  const Floats inverse = scale != 0.0f ? 1.0f / scale : Floats{};
  for (int word = 0; word < bits; ++word) {
    words[word] = Words{};
    for (int shift = 0; shift < 32; shift += bits) {
      const Floats code = range.Nearest(*block++ * inverse) - range.lowest;
      words[word] |= (Words) __builtin_convertvector(code, Ints) << shift;
    }
  }
}

void Quantize(const Rows& weights, const Search& search, uint8_t* codes, uint16_t* scales) {
  const size_t blocks = (weights.columns + kBlock - 1) / kBlock;
  const float zero_point = static_cast<float>(1 << (search.bits - 1));
  const Range range{Floats{} - zero_point, Floats{} + (zero_point - 1)};
  for (size_t top = 0; top < weights.rows; top += kLanes) {
    const size_t lanes = weights.rows - top < kLanes ? weights.rows - top : kLanes;
    Floats row_scales{};
    for (size_t lane = 0; lane < lanes; ++lane) row_scales[lane] = search.row_scales[top + lane];
    float tile[kLanes][kBlock] = {};
    for (size_t index = 0; index < blocks; ++index) {
      const size_t first = index * kBlock;
      float column_scales[kBlock], importance[kBlock];
      LoadColumns(search.column_scales, weights.columns, first, column_scales);
      LoadColumns(search.importance, weights.columns, first, importance);
      for (size_t lane = 0; lane < lanes; ++lane) LoadBlock(weights, top + lane, first, tile[lane]);
      Floats block[kBlock];
      for (size_t i = 0; i < kBlock; ++i) {
        Floats column{};
        for (size_t lane = 0; lane < kLanes; ++lane) column[lane] = tile[lane][i];
        block[i] = column * column_scales[i] * row_scales;
      }

      const Ints halves = ToHalf(BestScale(block, importance, search, range));
      Floats stored{};
      for (size_t lane = 0; lane < kLanes; ++lane) stored[lane] = FromHalf(halves[lane]);
      Words words[8];
      Encode(block, stored, search.bits, range, words);

      for (size_t lane = 0; lane < lanes; ++lane) {
        const size_t at = (top + lane) * blocks + index;
        scales[at] = static_cast<uint16_t>(halves[lane]);
        for (int word = 0; word < search.bits; ++word) {
          const uint32_t packed = words[word][lane];
          std::memcpy(codes + (at * search.bits + word) * 4, &packed, 4);
        }
      }
    }
  }
}

void Measure(const Rows& weights, const float* importance, float* by_column, float* by_row) {
  std::memset(by_column, 0, weights.columns * sizeof(float));
  for (size_t row = 0; row < weights.rows; ++row) {
    float sums[kBlock] = {};  // one for each place in a block, whatever the vector width
    for (size_t first = 0; first < weights.columns; first += kBlock) {
      const size_t count = weights.columns - first < kBlock ? weights.columns - first : kBlock;
      float block[kBlock];
      LoadBlock(weights, row, first, block);
      for (size_t i = 0; i < count; ++i) {
        const float square = block[i] * block[i];
        by_column[first + i] += square;
        sums[i] += square * importance[first + i];
      }
    }
    by_row[row] = 0;
    for (const float sum : sums) by_row[row] += sum;
  }
}

}  // namespace

extern const Kernels kKernels{Quantize, Measure};

}  // namespace modelkiln::TIER
