// RMS norm and LayerNorm, as a value that the norm operation and the linears both read through.
#pragma once

#include <cmath>

#include "cpu/vectors.h"

namespace mk {

class Normalised {
 public:
  // With no `weights`, the values are given as they are. With `shifts`, they are centred first.
  Normalised(const float* values, int size, const float* weights, const float* shifts,
             float epsilon)
      : values_(values), weights_(weights), shifts_(shifts), size_(size) {
    if (!weights) return;
    if (shifts) mean_ = average(0, [](Floats x, Floats sum) { return x + sum; });
    const auto square = [](Floats x, Floats sum) { return multiply_add(x, x, sum); };
    factor_ = 1 / std::sqrt(average(mean_, square) + epsilon);
  }

  // Lanes past the end are zero.
  MK_INLINE Floats at(int i) const {
    if (i >= size_) return Floats{};
    Floats x = load(values_ + i);
    if (weights_) {
      x = shifts_ ? (x - mean_) * factor_ * load(weights_ + i) + load(shifts_ + i)
                  : x * factor_ * load(weights_ + i);
    }
    return first_lanes(x, size_ - i);
  }

  // Writes whole vectors.
  void write(float* out) const {
    for (int i = 0; i < size_; i += kLanes) store(out + i, at(i));
  }

 private:
  // Of the terms that `add` makes from each value less `centre`.
  template <class Add>
  MK_INLINE float average(float centre, Add add) const {
    Floats sums[2] = {};
    for (int i = 0; i < size_; i += 2 * kLanes) {
      MK_UNROLL for (int v = 0; v < 2; v++) {
        const int at = i + v * kLanes;
        sums[v] = add(first_lanes(load(values_ + at) - centre, size_ - at), sums[v]);
      }
    }
    return sum_of(sums[0] + sums[1]) / float(size_);
  }

  const float *values_, *weights_, *shifts_;
  int size_;
  float mean_ = 0, factor_ = 1;
};

}  // namespace mk
