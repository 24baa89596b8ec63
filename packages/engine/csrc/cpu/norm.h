// RMS normalisation, as a value that the norm operation and the linears both read through.
#pragma once

#include <cmath>

#include "cpu/vectors.h"

namespace mk {

class Normalised {
 public:
  // With no `weights`, the values are given as they are.
  Normalised(const float* values, int size, const float* weights, float epsilon)
      : values_(values), weights_(weights), size_(size) {
    if (!weights) return;
    Floats sums[2] = {};
    for (int i = 0; i < size; i += 2 * kLanes) {
      MK_UNROLL for (int v = 0; v < 2; v++) {
        Floats x = first_lanes(load(values + i + v * kLanes), size - i - v * kLanes);
        sums[v] = multiply_add(x, x, sums[v]);
      }
    }
    factor_ = 1 / std::sqrt(sum_of(sums[0] + sums[1]) / float(size) + epsilon);
  }

  // Lanes past the end are zero.
  MK_INLINE Floats at(int i) const {
    if (i >= size_) return Floats{};
    Floats x = load(values_ + i);
    return first_lanes(weights_ ? x * factor_ * load(weights_ + i) : x, size_ - i);
  }

  // Writes whole vectors.
  void write(float* out) const {
    for (int i = 0; i < size_; i += kLanes) store(out + i, at(i));
  }

 private:
  const float *values_, *weights_;
  int size_;
  float factor_ = 1;
};

}  // namespace mk
