// Weights that stay quantized: a few rows at a time are widened to float, and then used.

#include <algorithm>
#include <vector>

#include "quantized_ops.h"

namespace quantized {
namespace {

// Separate sums, since the compiler may not reorder one sum to fill a vector.
constexpr int kLanes = 16;
// Rows of the weight that share each load of the activations.
constexpr int kRows = 4;

template <typename T>
void Widen(float* out, const T* codes, int64_t stride, int64_t count, Grid grid) {
  for (int64_t i = 0; i < count; ++i) out[i] = (codes[i * stride] - grid.zero_point) * grid.scale;
}

void WidenNibbles(float* out, const uint8_t* bytes, int64_t count, Grid grid) {
  for (int64_t i = 0; i < count / 2; ++i) {
    out[2 * i] = ((bytes[i] & 15) - grid.zero_point) * grid.scale;
    out[2 * i + 1] = ((bytes[i] >> 4) - grid.zero_point) * grid.scale;
  }
  if (count % 2) out[count - 1] = ((bytes[count / 2] & 15) - grid.zero_point) * grid.scale;
}

void Dots(float (&sums)[kRows], const float* x, const float* rows, int64_t columns) {
  float lanes[kRows][kLanes] = {};
  int64_t k = 0;
  for (; k + kLanes <= columns; k += kLanes) {
    for (int row = 0; row < kRows; ++row) {
      const float* weights = rows + row * columns + k;
#pragma GCC unroll 1  // unrolled early, the lanes would not be seen as a vector
      for (int lane = 0; lane < kLanes; ++lane) lanes[row][lane] += x[k + lane] * weights[lane];
    }
  }
  for (int row = 0; row < kRows; ++row) {
    sums[row] = 0;
    for (int64_t i = k; i < columns; ++i) sums[row] += x[i] * rows[row * columns + i];
    for (float lane : lanes[row]) sums[row] += lane;
  }
}

}  // namespace

void EmbeddingRow(float* out, const Matrix& m, int64_t row) {
  const auto* bytes = static_cast<const uint8_t*>(m.codes.data);
  for (int64_t block = 0, k = 0; k < m.columns; ++block, k += m.block) {
    const Grid grid{
        m.scales[row * m.scale_stride + block],
        m.zero_points.data ? m.zero_points[row * m.zero_point_stride + block] : m.middle};
    const int64_t first = row * m.row_stride + k * m.column_stride;
    const int64_t count = std::min(m.block, m.columns - k);
    if (m.codes.type == Type::kUint4) {
      WidenNibbles(out + k, bytes + first / 2, count, grid);
    } else if (m.codes.type == Type::kUint8) {
      Widen(out + k, bytes + first, m.column_stride, count, grid);
    } else {
      Widen(out + k, reinterpret_cast<const int8_t*>(bytes) + first, m.column_stride, count, grid);
    }
  }
}

void MixedLinear(float* out, const float* x, int64_t count, const Matrix& weight,
                 const float* bias) {
  const int64_t columns = weight.columns;
  std::vector<float> rows(kRows * columns);
  for (int64_t n = 0; n < weight.rows; n += kRows) {
    const int64_t taken = std::min<int64_t>(kRows, weight.rows - n);
    for (int row = 0; row < taken; ++row)
      EmbeddingRow(rows.data() + row * columns, weight, n + row);
    for (int64_t m = 0; m < count; ++m) {
      float sums[kRows];
      Dots(sums, x + m * columns, rows.data(), columns);
      for (int row = 0; row < taken; ++row) {
        out[m * weight.rows + n + row] = sums[row] + (bias ? bias[n + row] : 0);
      }
    }
  }
}

}  // namespace quantized
