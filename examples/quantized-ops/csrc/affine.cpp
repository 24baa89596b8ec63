// Activations: choosing a grid, rounding to it and back, and adding on it.

#include <algorithm>
#include <limits>

#include "quantized_ops.h"

namespace quantized {
namespace {

// Unlike nearbyint, this becomes vector code on every tier. It holds for |x| below 2^22.
float RoundToEven(float x) {
  constexpr float kNoFraction = 0x1.8p23f;
  return x + kNoFraction - kNoFraction;
}

// Comparisons that send NaN to `low`.
float Clamp(float x, float low, float high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

template <typename T>
T Encode(float x, Grid grid) {
  const float low = std::numeric_limits<T>::min() - grid.zero_point;
  const float high = std::numeric_limits<T>::max() - grid.zero_point;
  const float steps = RoundToEven(Clamp(x / grid.scale, low, high));
  return static_cast<T>(static_cast<int32_t>(steps) + grid.zero_point);
}

template <typename T>
float Decode(T code, Grid grid) {
  if constexpr (sizeof(T) == 1) {
    return static_cast<float>(code - grid.zero_point) * grid.scale;
  } else {
    return static_cast<float>(int64_t{code} - grid.zero_point) * grid.scale;
  }
}

template <typename Function>
void WithBytes(Codes codes, Function function) {
  if (codes.type == Type::kInt8) return function(static_cast<int8_t*>(codes.data));
  function(static_cast<uint8_t*>(codes.data));
}

// Calls `function` with the first index, the end and the grid of each run of one channel.
template <typename Function>
void ForEachRun(const Channels& c, Function function) {
  for (int64_t outer = 0, start = 0; outer < c.outer; ++outer) {
    for (int64_t channel = 0; channel < c.channels; ++channel, start += c.inner) {
      const int32_t zero_point = c.zero_points.data ? c.zero_points[channel] : 0;
      function(start, start + c.inner, Grid{c.scales[channel], zero_point});
    }
  }
}

template <typename T>
void QuantizeAs(T* out, const float* x, const Channels& channels) {
  ForEachRun(channels, [=](int64_t start, int64_t end, Grid grid) {
    T* __restrict codes = out;
    const float* values = x;
    for (int64_t i = start; i < end; ++i) codes[i] = Encode<T>(values[i], grid);
  });
}

template <typename T>
void DequantizeAs(float* out, const T* x, const Channels& channels) {
  ForEachRun(channels, [=](int64_t start, int64_t end, Grid grid) {
    for (int64_t i = start; i < end; ++i) out[i] = Decode(x[i], grid);
  });
}

template <typename T, typename A, typename B>
void AddRow(T* __restrict out, Grid grid, const A* a, int64_t a_step, Grid a_grid, const B* b,
            int64_t b_step, Grid b_grid, int64_t size) {
  for (int64_t i = 0; i < size; ++i) {
    out[i] = Encode<T>(Decode(a[i * a_step], a_grid) + Decode(b[i * b_step], b_grid), grid);
  }
}

// Where a term's values start for that row of the sum, a row being a run along the last axis.
int64_t RowStart(const Term& term, int64_t row, const int64_t* shape, int rank) {
  int64_t start = 0;
  for (int axis = rank - 2; axis >= 0; row /= shape[axis--]) {
    start += row % shape[axis] * term.strides[axis];
  }
  return start;
}

}  // namespace

Grid ChooseQparams(const float* x, int64_t count, int32_t low, int32_t high) {
  float least = 0, most = 0;
  for (int64_t i = 0; i < count; ++i) {
    least = std::min(least, x[i]);
    most = std::max(most, x[i]);
  }
  const float scale = (most - least) / static_cast<float>(high - low);
  if (scale == 0) return {1, std::clamp(0, low, high)};
  return {scale, static_cast<int32_t>(RoundToEven(Clamp(low - least / scale, low, high)))};
}

void Quantize(Codes out, const float* x, const Channels& channels) {
  WithBytes(out, [&](auto* codes) { QuantizeAs(codes, x, channels); });
}

void Dequantize(float* out, Codes x, const Channels& channels) {
  if (x.type == Type::kInt32) return DequantizeAs(out, static_cast<int32_t*>(x.data), channels);
  WithBytes(x, [&](auto* codes) { DequantizeAs(out, codes, channels); });
}

void Add(Codes out, Grid grid, const Term& a, const Term& b, const int64_t* shape, int rank) {
  const int last = rank - 1;
  int64_t rows = 1;
  for (int axis = 0; axis < last; ++axis) rows *= shape[axis];
  for (int64_t row = 0, size = shape[last]; row < rows; ++row) {
    const int64_t a_start = RowStart(a, row, shape, rank), b_start = RowStart(b, row, shape, rank);
    WithBytes(out, [&](auto* sum) {
      WithBytes(a.codes, [&](auto* left) {
        WithBytes(b.codes, [&](auto* right) {
          AddRow(sum + row * size, grid, left + a_start, a.strides[last], a.grid, right + b_start,
                 b.strides[last], b.grid, size);
        });
      });
    });
  }
}

}  // namespace quantized
