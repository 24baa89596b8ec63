// Logits as the sampler and MK_TOP_K read them.
//
// The whole device first summarises a line in chunks. One block then works on the summaries, and
// reads again only the few chunks that can matter. Nothing is sorted.
#pragma once

#include <climits>

#include "gpu/kernel.h"

namespace mk::gpu {

constexpr int kLogitChunk = 256;

// Logits are compared as levels: integers in the same order. Both zeros have one level, and a NaN
// has that of infinity. Level 0 stands for no logit.
using Level = uint32_t;
constexpr Level kMinusInfinityLevel = 0x007fffff, kInfinityLevel = 0xff800000;

MK_DEVICE Level level_of(float logit) {
  const uint32_t bits = bit_cast<uint32_t>(logit);
  if (!(logit < kInfinity)) return kInfinityLevel;
  return bits > 0x80000000 ? ~bits : bits | 0x80000000;
}

MK_DEVICE float logit_at(Level level) {
  return bit_cast<float>(level >> 31 ? level & 0x7fffffff : ~level);
}

// Weights of which the largest is 1, with zero for what is ruled out.
struct Weigher {
  float peak, scale;
  Level lowest = kMinusInfinityLevel + 1;
  float lightest = 0;

  MK_DEVICE bool rules_out() const { return lowest > kMinusInfinityLevel + 1 || lightest > 0; }

  MK_DEVICE float operator()(Level level) const {
    const float weight = math::exp2((logit_at(level) - peak) * scale);
    return level < lowest || weight < lightest ? 0.f : weight;
  }
};

struct ChunkSummary {
  Level peak;
  float mass;  // under the chunk's own peak
  float kept;  // the sampler's: under the line's peak, and without what is ruled out
};

// The highest level among some, and the first place that has it.
struct Highest {
  Level level = 0;
  int at = INT_MAX;

  // Places must come in ascending order.
  MK_DEVICE void see(Level other, int place) {
    if (other > level) *this = {other, place};
  }

  template <class Block>
  MK_DEVICE Highest in_wave(const Block& block) const {
    const Level top = block.wave_reduce(level, [](Level a, Level b) { return most(a, b); });
    return {top, block.wave_reduce(level == top ? at : INT_MAX,
                                   [](int a, int b) { return least(a, b); })};
  }
};

// One line. A whole wave calls each function that takes a block.
struct ChunkedLine {
  const float* logits;
  ChunkSummary* summaries;
  int count;

  MK_DEVICE int chunks() const { return ceil_div(count, +kLogitChunk); }

  // Calls visit(level, column) for this lane's share of a chunk, in ascending order.
  template <class Block, class Visit>
  MK_DEVICE void each_in(const Block& block, int chunk, Visit visit) const {
    MK_UNROLL for (int i = 0; i < kLogitChunk; i += 4 * Block::kWave) {
      const int at = chunk * kLogitChunk + i + 4 * block.lane();
      const Pack<float> four = load_view(logits + (at < count ? at : 0));
      MK_UNROLL for (int j = 0; j < 4; j++) visit(at + j < count ? level_of(four[j]) : 0, at + j);
    }
  }

  template <class Block>
  MK_DEVICE float mass_of(const Block& block, int chunk, const Weigher& weigh) const {
    float mass = 0;
    each_in(block, chunk, [&](Level level, int) { mass += weigh(level); });
    return block.wave_sum(mass);
  }

  // Lane i reads the summaries i, i + kWave and so on.
  template <class Block>
  MK_DEVICE Highest highest_chunk(const Block& block) const {
    Highest found;
    for (int i = block.lane(); i < chunks(); i += Block::kWave) found.see(summaries[i].peak, i);
    return found.in_wave(block);
  }

  // Of the logits that rank behind `before`.
  template <class Block>
  MK_DEVICE Highest highest_in(const Block& block, int chunk, Highest before = {~0u}) const {
    Highest found;
    each_in(block, chunk, [&](Level level, int at) {
      if (level < before.level || (level == before.level && at > before.at)) found.see(level, at);
    });
    return found.in_wave(block);
  }
};

}  // namespace mk::gpu
