// Activations, soft caps and norms, which the row-wise kernels and the linears share.
#pragma once

#include "gpu/kernel.h"

namespace mk::gpu {

MK_DEVICE float sigmoid(float x) { return 1 / (1 + math::exp2(x * -kLog2E)); }

MK_DEVICE float activate(int activation, float x) {
  constexpr float kSlope = 1.59576912f;  // 2 sqrt(2 / pi); (1 + tanh(u)) / 2 is sigmoid(2u)
  if (activation == MK_IDENTITY) return x;
  if (activation == MK_GELU_ERF) return x * 0.5f * math::erfc(x * -0.707106781f);
  return x * sigmoid(activation == MK_SILU ? x : x * (x * x * (0.044715f * kSlope) + kSlope));
}

MK_DEVICE float scaled(float x, float scale, float cap) {
  return cap != 0 ? math::tanh(x * scale) * cap : x * scale;
}

// An operation's norm. With no `weights` it changes nothing; with `shifts` it centres first.
struct Norm {
  const float *weights, *shifts;
  float epsilon;

  struct Moments {
    float mean = 0, factor = 1;
  };

  // Thread `index` of the `count` that share `size` values. `sum` adds a float over those threads,
  // so all of them must call this.
  template <class Sum>
  MK_DEVICE Moments measure(const float* values, int size, int index, int count, Sum sum) const {
    Moments moments;
    if (!weights) return moments;
    if (shifts) {
      float total = 0;
      for (int i = index; i < size; i += count) total += values[i];
      moments.mean = sum(total) / float(size);
    }
    float squares = 0;
    for (int i = index; i < size; i += count) {
      squares = math::fma(values[i] - moments.mean, values[i] - moments.mean, squares);
    }
    moments.factor = 1 / math::sqrt(sum(squares) / float(size) + epsilon);
    return moments;
  }

  MK_DEVICE float apply(const Moments& moments, float value, int column) const {
    if (!weights) return value;
    value = (value - moments.mean) * moments.factor * weights[column];
    return shifts ? value + shifts[column] : value;
  }
};

}  // namespace mk::gpu
