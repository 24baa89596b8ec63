// Rounding one block of columns with error feedback. All tiers give the same bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace modelkiln::feedback {

constexpr size_t kLargestBlock = 256;

// Column j is rounded from v[j] = weights[j] + carried[j] + the sum over i < j of
// feedback[j, i] * (weights[i] - rounded[i]), at a loss of costs[j] * (v[j] - rounded[j])^2.
struct Block {
  size_t columns, rows;
  const float* weights;   // [columns, rows]
  const float* carried;   // [columns, rows], from the errors of earlier blocks
  const float* feedback;  // [columns, columns]
  const float* costs;     // [columns]
};

// Without zero points a level is where the block's largest value goes, in steps from zero. With
// them, it is how many steps the block's values span.
struct Search {
  int bits;
  bool zero_points;
  const float* levels;
  size_t level_count;
};

struct Result {
  uint8_t* codes;        // [columns, rows]
  float* errors;         // [columns, rows]: weights - rounded
  float* scales;         // [rows]
  uint8_t* zero_points;  // [rows]
  float* losses;         // [rows]
};

namespace baseline {
void Round(const Block& block, const Search& search, const Result& result);
}
namespace avx2 {
void Round(const Block& block, const Search& search, const Result& result);
}

}  // namespace modelkiln::feedback
