// What each CPU tier provides. All tiers give the same bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace modelkiln {

constexpr size_t kBlock = 32;

// Numbered as in ONNX.
enum class Type { kFloat32 = 1, kFloat16 = 10, kBFloat16 = 16 };

// A row-major matrix, at any alignment.
struct Rows {
  const unsigned char* data;
  Type type;
  size_t rows, columns;
};

struct Search {
  int bits;                    // 4 or 8
  const float* row_scales;     // [rows], multiplied into the weights first
  const float* column_scales;  // [columns], likewise
  const float* importance;     // [columns], the weight of each column's squared error
  const float* levels;         // where to try putting a block's largest value, in steps from zero
  size_t level_count;
};

struct Kernels {
  // Writes codes [rows, blocks, 4 * bits] and fp16 scales [rows, blocks]. A block with a value
  // that is not finite, or too large for an fp16 scale, gets an infinite scale.
  void (*quantize)(const Rows& weights, const Search& search, uint8_t* codes, uint16_t* scales);

  // Writes each column's sum of squares, and each row's with its terms weighted by `importance`.
  void (*measure)(const Rows& weights, const float* importance, float* by_column, float* by_row);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}

}  // namespace modelkiln
