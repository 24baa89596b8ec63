// What each CPU tier provides. All tiers give the same bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace modelkiln {

// Numbered as in ONNX.
enum class Type { kFloat32 = 1, kFloat16 = 10, kBFloat16 = 16 };

// A row-major matrix, at any alignment.
struct Rows {
  const unsigned char* data;
  Type type;
  size_t rows, columns;
};

// How a matrix is stored: its weights times both scales, rounded in blocks along a row.
struct Format {
  int bits;                    // 4 or 8
  size_t block;                // 16, 32, 64, 128 or 256
  const float* row_scales;     // [rows]
  const float* column_scales;  // [columns]
};

struct Search {
  const float* importance;  // [columns], the weight of each column's squared error
  // Without zero points: where to try putting a block's largest value, in steps from zero.
  // With them: over how many steps to try spreading its range.
  const float* levels;
  size_t level_count;
};

template <class Byte, class Half>
struct Blocks {
  Byte* codes;        // [rows, blocks, block * bits / 8]
  Half* scales;       // [rows, blocks], fp16
  Byte* zero_points;  // [rows, blocks], or null for the middle code
};
using Output = Blocks<uint8_t, uint16_t>;
using Input = Blocks<const uint8_t, const uint16_t>;

struct Error {
  double squared_error, squared_norm;
};

struct Kernels {
  // A block with a value that is not finite, or too large for an fp16 scale, gets an infinite
  // scale. Returns what `compare` would, without a pass of its own.
  Error (*quantize)(const Rows& weights, const Format& format, const Search& search, Output out);

  // Writes each column's sum of squares, and each row's with its terms weighted by `importance`.
  void (*measure)(const Rows& weights, const float* importance, float* by_column, float* by_row);

  // How far the blocks are from the weights, once the format's scales are divided out.
  Error (*compare)(const Rows& weights, const Format& format, Input blocks);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}

}  // namespace modelkiln
