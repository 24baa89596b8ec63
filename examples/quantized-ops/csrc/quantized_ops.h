// The kernels. They are compiled once for each CPU tier, and trust their arguments.
// A code stands for the number (code - zero point) * scale.
#pragma once

#include <cstdint>

namespace quantized {

enum class Type { kUint4, kInt8, kUint8, kInt32 };  // kUint4: two in a byte, the low nibble first

struct Codes {
  void* data;
  Type type;

  int32_t operator[](int64_t i) const {
    switch (type) {
      case Type::kUint4:
        return static_cast<const uint8_t*>(data)[i / 2] >> (i % 2 * 4) & 15;
      case Type::kInt8:
        return static_cast<const int8_t*>(data)[i];
      case Type::kUint8:
        return static_cast<const uint8_t*>(data)[i];
      default:
        return static_cast<const int32_t*>(data)[i];
    }
  }
};

struct Grid {
  float scale;
  int32_t zero_point;
};

// A tensor seen as [outer, channels, inner]. One that is quantized per tensor has one channel.
struct Channels {
  int64_t outer, channels, inner;
  const float* scales;  // [channels]
  Codes zero_points;    // [channels]; no data stands for zeros
};

// The grid whose codes `low` to `high` span the values, and on which 0 is exact.
Grid ChooseQparams(const float* x, int64_t count, int32_t low, int32_t high);

// To 8 bits. Ties round to even, what is out of range saturates, and NaN gets the lowest code.
void Quantize(Codes out, const float* x, const Channels& channels);

void Dequantize(float* out, Codes x, const Channels& channels);

struct Term {
  Codes codes;
  Grid grid;
  const int64_t* strides;  // in elements; 0 along an axis that is broadcast
};

// Each of the three is int8 or uint8. `rank` is at least 1.
void Add(Codes out, Grid grid, const Term& a, const Term& b, const int64_t* shape, int rank);

// A matrix [rows, columns], each row of which has a grid for each block of columns.
struct Matrix {
  Codes codes;
  int64_t rows, columns, block;
  int64_t row_stride, column_stride;  // in codes
  const float* scales;
  int64_t scale_stride;  // between rows; 0 if they share their scales
  Codes zero_points;     // no data stands for `middle`
  int64_t zero_point_stride;
  int32_t middle;
};

// out[m][n] = bias[n] + sum over k of x[m][k] * weight[n][k]. `bias` may be null.
void MixedLinear(float* out, const float* x, int64_t count, const Matrix& weight,
                 const float* bias);

void EmbeddingRow(float* out, const Matrix& table, int64_t row);

}  // namespace quantized
