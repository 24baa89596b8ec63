// Compiled once for each CPU tier, so the loops get each tier's vector instructions.

#include <cmath>

#include "rms_norm.h"

// Separate sums, since the compiler may not reorder one sum to fill a vector.
constexpr int kLanes = 16;

static float SumOfSquares(const float* x, int64_t count) {
  float lanes[kLanes] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += x[i + lane] * x[i + lane];
  }
  for (; i < count; ++i) sum += x[i] * x[i];
  for (float lane : lanes) sum += lane;
  return sum;
}

void RmsNorm(const RmsNormArguments& a, void*) {
  for (int64_t row = 0; row < a.rows; ++row) {
    const float* x = a.x + row * a.columns;
    float* out = a.out + row * a.columns;
    const float scale = 1 / std::sqrt(SumOfSquares(x, a.columns) / a.columns + a.epsilon);
    for (int64_t i = 0; i < a.columns; ++i) out[i] = x[i] * scale * a.weight[i];
  }
}

const char* Variant() { return MODELKILN_VARIANT; }
