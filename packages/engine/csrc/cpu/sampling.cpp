// Choosing a token, in a few vector passes over the logits and without sorting them.
#include "plan/sampling.h"

#include <cmath>
#include <functional>
#include <limits>

#include "cpu/workspace.h"

namespace mk {
namespace {

constexpr int kChunk = 256;  // logits are summarised in chunks, so that a search can skip most
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct SamplingScratch {
  float peaks[kMaxWidth / kChunk], masses[kMaxWidth / kChunk];
};

void penalise(const mk_sampler& sampler, const int32_t* seen, float* logits) {
  for (int i = 0; i < sampler.seen_count; i++) {
    float& logit = logits[seen[2 * i]];
    logit = penalised(sampler, logit, seen[2 * i + 1]);
  }
}

class Distribution {
 public:
  Distribution(float* logits, int count, SamplingScratch& scratch)
      : values_(logits),
        count_(round_up(count, kPanel)),
        chunks_(ceil_div(count, kChunk)),
        peaks_(scratch.peaks),
        masses_(scratch.masses) {
    std::fill(logits + count, logits + count_, -kInfinity);
    Ints not_a_number = {};
    for (int chunk = 0; chunk < chunks_; chunk++) {
      Floats peaks[2] = {splat(-kInfinity), splat(-kInfinity)};
      each_vector(chunk, [&](float* at, int v) {
        peaks[v] = max(load(at), peaks[v]);
        not_a_number |= load(at) != load(at);
      });
      peaks_[chunk] = max_of(max(peaks[0], peaks[1]));
    }
    peak_ = *std::max_element(peaks_, peaks_ + chunks_);
    finite_ = std::isfinite(peak_) && sum_of(to_floats(not_a_number)) == 0;
  }

  bool finite() const { return finite_; }

  int most_likely() const {
    const float* chunk = values_ + (std::find(peaks_, peaks_ + chunks_, peak_) - peaks_) * kChunk;
    return int(std::find(chunk, chunk + kChunk, peak_) - values_);
  }

  // The kth largest logit. At least k reach the kth largest peak, so smaller ones are passed over.
  float kth_largest(int k, float* room) const {
    auto select = [&](float* end) {
      std::nth_element(room, room + k - 1, end, std::greater<>());
      return room[k - 1];
    };
    const float bound = k <= chunks_ ? select(std::copy_n(peaks_, chunks_, room)) : -kInfinity;
    float* end = room;
    for (int chunk = 0; chunk < chunks_; chunk++) {
      if (peaks_[chunk] < bound) continue;
      end = std::copy_if(values_ + chunk * kChunk, values_ + end_of(chunk), end,
                         [&](float logit) { return logit >= bound; });
    }
    return select(end);
  }

  // Turns the logits, and the peaks, into weights of which the largest is 1. Returns their sum.
  double to_weights(float temperature, float least_logit) {
    const float scale = std::clamp(kLog2E / temperature, 1e-37f, 1e30f), peak = peak_;
    auto weigh = [=](Floats x) { return x < least_logit ? Floats{} : exp2((x - peak) * scale); };
    double total = 0;
    for (int chunk = 0; chunk < chunks_; chunk++) {
      peaks_[chunk] = weigh(splat(peaks_[chunk]))[0];
      Floats sums[2] = {};
      if (peaks_[chunk] > 0) {
        each_vector(chunk, [&](float* at, int v) {
          store(at, weigh(load(at)));
          sums[v] += load(at);
        });
      }
      total += masses_[chunk] = sum_of(sums[0] + sums[1]);
    }
    return total;
  }

  // Leaves only the weights above `floor` to be drawn. Returns their sum.
  double keep_above(float floor) {
    floor_ = floor;
    double total = 0;
    for (int chunk = 0; chunk < chunks_; chunk++) {
      Floats sums[2] = {};
      if (peaks_[chunk] > floor) {
        each_vector(chunk,
                    [&](float* at, int v) { sums[v] += load(at) > floor ? load(at) : Floats{}; });
      }
      total += masses_[chunk] = sum_of(sums[0] + sums[1]);
    }
    return total;
  }

  // The token at which the kept weights add up to `mass`, or the last if rounding leaves it short.
  int find(double mass) const {
    int chunk = 0, token = 0;
    for (int next = 0; next < chunks_ && mass >= 0; next++) {
      if (masses_[next] > 0) mass -= masses_[chunk = next];
    }
    mass += masses_[chunk];
    for (int next = chunk * kChunk; next < end_of(chunk) && mass >= 0; next++) {
      if (values_[next] > floor_) mass -= values_[token = next];
    }
    return token;
  }

 private:
  int end_of(int chunk) const { return std::min(count_, (chunk + 1) * kChunk); }

  // Alternates between two sums, which halves the chain of dependent instructions.
  template <class Body>
  MK_INLINE void each_vector(int chunk, Body body) const {
    float* const end = values_ + end_of(chunk);
    for (float* at = values_ + chunk * kChunk; at < end; at += 2 * kLanes) {
      body(at, 0);
      body(at + kLanes, 1);
    }
  }

  float* values_;
  int count_, chunks_;
  float *peaks_, *masses_;
  float peak_, floor_ = 0;
  bool finite_;
};

}  // namespace

int sample(const Workspace& work, const mk_sampler& sampler, float* logits, int count, int thread) {
  if (sampler.seen_count) penalise(sampler, work.step->indices + sampler.seen, logits);
  Distribution distribution(logits, count, work.scratch<SamplingScratch>(thread));
  if (!distribution.finite()) return MK_NONE;
  if (sampler.temperature == 0) return distribution.most_likely();

  float least_logit = -kInfinity;
  if (sampler.top_k > 0 && sampler.top_k < count) {
    float* room = work.ranking.as<float>() + thread * stride_for(count);
    least_logit = distribution.kth_largest(sampler.top_k, room);
  }
  const double total = distribution.to_weights(sampler.temperature, least_logit);
  double kept = total;
  if (sampler.min_p > 0) kept = distribution.keep_above(std::nextafter(sampler.min_p, 0.f));

  // A token is in the nucleus if the likelier ones fall short of top_p. When a draw is not, nor is
  // any token as unlikely, so the next is among the likelier ones: exact, and a few rounds at most.
  for (Random random(sampler);;) {
    const int token = distribution.find(random.uniform() * kept);
    if (sampler.top_p >= 1) return token;
    kept = distribution.keep_above(logits[token]);
    if (kept == 0 || kept < sampler.top_p * total) return token;
  }
}

}  // namespace mk
