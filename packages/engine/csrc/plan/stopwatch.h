#pragma once

#include <chrono>
#include <cstddef>
#include <utility>

namespace mk {

// Adds the time between laps to the step's totals, if it asked for them.
class Stopwatch {
 public:
  explicit Stopwatch(double* totals) : totals_(totals) {
    if (totals_) last_ = std::chrono::steady_clock::now();
  }

  void lap(size_t index) {
    if (!totals_) return;
    auto now = std::chrono::steady_clock::now();
    totals_[index] += std::chrono::duration<double>(now - std::exchange(last_, now)).count();
  }

 private:
  double* totals_;
  std::chrono::steady_clock::time_point last_;
};

}  // namespace mk
