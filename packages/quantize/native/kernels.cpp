// Block quantization, compiled once for each tier.
//
// Each vector lane holds a block of a different row. No sum crosses lanes, so the vector width
// cannot change a result. Nothing here instantiates a library's template: the linker could hand the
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
template <size_t kBlock>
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

template <size_t kBlock>
void LoadColumns(const float* values, size_t columns, size_t first, float* out) {
  LoadBlock<kBlock>({reinterpret_cast<const unsigned char*>(values), Type::kFloat32, 1, columns}, 0,
                    first, out);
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

// A block divided by its largest value, and the best of the ways of rounding it that were tried.
template <size_t kBlock>
class Trials {
 public:
  Trials(const Floats* block, const float* importance) {
    Ints size{}, largest{};
    for (size_t i = 0; i < kBlock; ++i) {
      const Ints magnitude = (Ints)block[i] & 0x7fffffff;  // as integers, NaN is largest of all
      largest = magnitude > size ? (Ints)block[i] : largest;
      size = magnitude > size ? magnitude : size;
    }
    largest_ = (Floats)largest;
    const Floats inverse = size > BitCast<int32_t>(0x1p-100f) ? 1.0f / largest_ : Floats{};
    for (size_t i = 0; i < kBlock; ++i) {
      unit_[i] = block[i] * inverse;
      weight_[i] = Floats{} + importance[i];
    }
  }

  // A level and a range fix the codes, and the best scale for given codes is a least-squares fit.
  // Returns the lanes in which this one has the least weighted squared error so far.
  Ints Try(Floats level, Range range) {
    Floats cross{}, square{};
    for (size_t i = 0; i < kBlock; ++i) {
      const Floats code = range.Nearest(unit_[i] * level), weighted = weight_[i] * code;
      cross += weighted * unit_[i];
      square += weighted * code;
    }
    const Floats fit = cross / square, gain = fit * cross;
    const Ints better = gain > gain_;  // 0 / 0 loses the comparison
    fit_ = better ? fit : fit_;
    gain_ = better ? gain : gain_;
    return better;
  }

  Floats Lowest() const {
    Floats lowest{};
    for (const Floats value : unit_) lowest = value < lowest ? value : lowest;
    return lowest;
  }

  Floats Scale() const { return fit_ * largest_; }

 private:
  Floats unit_[kBlock], weight_[kBlock], largest_, fit_{}, gain_{};
};

// The scale's sign is free, so the largest value can use the side of the range that has one more
// code.
template <size_t kBlock>
void SearchScale(Trials<kBlock>& trials, const Search& search, Range range) {
  for (size_t at = 0; at < search.level_count; ++at)
    trials.Try(Floats{} + search.levels[at], range);
}

// Each level is tried with the two zero points that most nearly centre the block's values.
template <size_t kBlock>
Range SearchZeroPoint(Trials<kBlock>& trials, const Search& search, Range best) {
  const Floats top = best.highest - best.lowest, lowest = trials.Lowest();
  const Range codes{Floats{}, top};
  for (size_t at = 0; at < search.level_count; ++at) {
    const Floats level = search.levels[at] / (1.0f - lowest);
    const Floats centred = (top - search.levels[at]) * 0.5f - lowest * level;
    for (int side = 0; side < 2; ++side) {
      const Floats zero = codes.Nearest(centred + (side ? 0.5f : -0.5f));
      const Ints better = trials.Try(level, {-zero, top - zero});
      best.lowest = better ? -zero : best.lowest;
    }
  }
  return {best.lowest, best.lowest + top};
}

// Packs from the low bits up, as MatMulNBits does. Leaves in `block` what rounding took from it.
void Encode(Floats* block, Floats scale, int bits, Range range, Words* words, size_t count) {
  const Floats inverse = scale != 0.0f ? 1.0f / scale : Floats{};
  for (size_t word = 0; word < count; ++word) {
    words[word] = Words{};
    for (int shift = 0; shift < 32; shift += bits, ++block) {
      const Floats level = range.Nearest(*block * inverse);
      words[word] |= (Words) __builtin_convertvector(level - range.lowest, Ints) << shift;
      *block -= level * scale;
    }
  }
}

template <size_t kBlock>
Floats SquaredError(const Floats* lost, const float* column_scales) {
  float inverses[kBlock];
  for (size_t i = 0; i < kBlock; ++i) {
    inverses[i] = 1.0f / (column_scales[i] + (column_scales[i] == 0.0f));  // 0 is padding
  }
  Floats sum{};
  for (size_t i = 0; i < kBlock; ++i) {
    const Floats off = lost[i] * inverses[i];
    sum += off * off;
  }
  return sum;
}

template <size_t kBlock>
Error QuantizeBlocks(const Rows& weights, const Format& format, const Search& search, Output out) {
  const size_t blocks = (weights.columns + kBlock - 1) / kBlock;
  const size_t word_count = kBlock * format.bits / 32;
  const float middle = static_cast<float>(1 << (format.bits - 1));
  Error total{};
  for (size_t top = 0; top < weights.rows; top += kLanes) {
    const size_t lanes = weights.rows - top < kLanes ? weights.rows - top : kLanes;
    Floats row_scales{}, errors{}, norms{};
    for (size_t lane = 0; lane < lanes; ++lane) row_scales[lane] = format.row_scales[top + lane];
    float tile[kLanes][kBlock] = {};
    for (size_t index = 0; index < blocks; ++index) {
      const size_t first = index * kBlock;
      float column_scales[kBlock], importance[kBlock];
      LoadColumns<kBlock>(format.column_scales, weights.columns, first, column_scales);
      LoadColumns<kBlock>(search.importance, weights.columns, first, importance);
      for (size_t lane = 0; lane < lanes; ++lane) {
        LoadBlock<kBlock>(weights, top + lane, first, tile[lane]);
      }
      Floats block[kBlock], norm{};
      for (size_t i = 0; i < kBlock; ++i) {
        Floats column{};
        for (size_t lane = 0; lane < kLanes; ++lane) column[lane] = tile[lane][i];
        block[i] = column * column_scales[i] * row_scales;
        norm += column * column;
      }
      norms += norm;

      Trials<kBlock> trials(block, importance);
      Range range{Floats{} - middle, Floats{} + (middle - 1)};
      if (out.zero_points) {
        range = SearchZeroPoint(trials, search, range);
      } else {
        SearchScale(trials, search, range);
      }
      const Ints halves = ToHalf(trials.Scale());
      Floats stored{};
      for (size_t lane = 0; lane < kLanes; ++lane) stored[lane] = FromHalf(halves[lane]);
      Words words[kBlock / 4];
      Encode(block, stored, format.bits, range, words, word_count);
      errors += SquaredError<kBlock>(block, column_scales);

      for (size_t lane = 0; lane < lanes; ++lane) {
        const size_t at = (top + lane) * blocks + index;
        out.scales[at] = static_cast<uint16_t>(halves[lane]);
        if (out.zero_points) out.zero_points[at] = static_cast<uint8_t>(-range.lowest[lane]);
        for (size_t word = 0; word < word_count; ++word) {
          const uint32_t packed = words[word][lane];
          std::memcpy(out.codes + (at * word_count + word) * 4, &packed, 4);
        }
      }
    }
    for (size_t lane = 0; lane < lanes; ++lane) {
      total.squared_error += errors[lane] / (double{row_scales[lane]} * row_scales[lane]);
      total.squared_norm += norms[lane];
    }
  }
  return total;
}

Error Quantize(const Rows& weights, const Format& format, const Search& search, Output out) {
  if (format.block == 16) return QuantizeBlocks<16>(weights, format, search, out);
  if (format.block == 32) return QuantizeBlocks<32>(weights, format, search, out);
  if (format.block == 64) return QuantizeBlocks<64>(weights, format, search, out);
  if (format.block == 128) return QuantizeBlocks<128>(weights, format, search, out);
  return QuantizeBlocks<256>(weights, format, search, out);
}

// A vector of the codes from number `first` on. `shifts` has each one's place in its 32-bit word.
inline Ints Unpack(const uint8_t* codes, size_t first, int bits, Ints shifts) {
  int32_t low, high;  // the words of the first lane and of the last
  std::memcpy(&low, codes + first * bits / 32 * 4, 4);
  std::memcpy(&high, codes + (first + kLanes - 1) * bits / 32 * 4, 4);
  Ints words;
  for (size_t lane = 0; lane < kLanes; ++lane) words[lane] = lane < kLanes / 2 ? low : high;
  return words >> shifts & ((1 << bits) - 1);
}

Error Compare(const Rows& weights, const Format& format, Input in) {
  constexpr size_t kRun = 16, kVectors = kRun / kLanes;  // every block is a number of runs
  const size_t blocks = (weights.columns + format.block - 1) / format.block;
  Ints shifts[kVectors];
  for (size_t i = 0; i < kRun; ++i) shifts[i / kLanes][i % kLanes] = i * format.bits % 32;
  Error total{};
  for (size_t row = 0; row < weights.rows; ++row) {
    // One sum for each place in a run, whatever the vector width.
    Floats errors[kVectors] = {}, norms[kVectors] = {};
    const uint8_t* codes = in.codes + row * blocks * format.block * format.bits / 8;
    for (size_t at = row * blocks, first = 0; first < weights.columns; ++at) {
      const float scale = FromHalf(in.scales[at]) / format.row_scales[row];
      const int32_t zero = in.zero_points ? in.zero_points[at] : 1 << (format.bits - 1);
      for (size_t end = first + format.block; first < end && first < weights.columns;) {
        Floats wanted[kVectors], divisors[kVectors];
        LoadBlock<kRun>(weights, row, first, reinterpret_cast<float*>(wanted));
        LoadColumns<kRun>(format.column_scales, weights.columns, first,
                          reinterpret_cast<float*>(divisors));
        for (size_t v = 0; v < kVectors; ++v, first += kLanes) {
          const Ints levels = Unpack(codes, first, format.bits, shifts[v]) - zero;
          const Floats found = __builtin_convertvector(levels, Floats) * scale / divisors[v];
          const Floats off = divisors[v] != 0.0f ? found - wanted[v] : Floats{};  // 0 is padding
          errors[v] += off * off;
          norms[v] += wanted[v] * wanted[v];
        }
      }
    }
    for (size_t i = 0; i < kRun; ++i) {
      total.squared_error += errors[i / kLanes][i % kLanes];
      total.squared_norm += norms[i / kLanes][i % kLanes];
    }
  }
  return total;
}

void Measure(const Rows& weights, const float* importance, float* by_column, float* by_row) {
  constexpr size_t kBlock = 32;
  std::memset(by_column, 0, weights.columns * sizeof(float));
  for (size_t row = 0; row < weights.rows; ++row) {
    float sums[kBlock] = {};  // one for each place in a block, whatever the vector width
    for (size_t first = 0; first < weights.columns; first += kBlock) {
      const size_t count = weights.columns - first < kBlock ? weights.columns - first : kBlock;
      float block[kBlock];
      LoadBlock<kBlock>(weights, row, first, block);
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

extern const Kernels kKernels{Quantize, Measure, Compare};

}  // namespace modelkiln::TIER
