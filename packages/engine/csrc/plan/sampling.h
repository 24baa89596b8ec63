// What an mk_sampler means on every runner: its random numbers and its penalties.
#pragma once

#include "plan/layout.h"

namespace mk {

// SplitMix64, started from the seed and counter alone, so no draw depends on the batch.
class Random {
 public:
  MK_ANYWHERE explicit Random(const mk_sampler& sampler)
      : state_(mix(mix(sampler.seed) + sampler.counter)) {}

  // In [0, 1). A float has the first bits of what a double would have been.
  double uniform() { return double(next() >> 11) * 0x1p-53; }
  MK_ANYWHERE float uniform_float() { return float(uint32_t(next() >> 40)) * 0x1p-24f; }

 private:
  MK_ANYWHERE uint64_t next() { return mix(state_ += 0x9e3779b97f4a7c15); }
  MK_ANYWHERE static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }
  uint64_t state_;
};

// The logit of a token that has been seen, and generated that many times.
MK_ANYWHERE inline float penalised(const mk_sampler& sampler, float logit, int generated) {
  logit = logit < 0 ? logit * sampler.repetition_penalty : logit / sampler.repetition_penalty;
  if (generated) logit -= sampler.presence_penalty + sampler.frequency_penalty * float(generated);
  return logit;
}

}  // namespace mk
