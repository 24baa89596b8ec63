// Choosing a token from a summarised line. It draws the random numbers that the CPU's sampler does
// and adds up tokens in the same order, so a seed gives the same token unless rounding decides.
//
// All waves share out the chunks that are read again, and the first then searches their sums.
//
// Grid: draws.
#pragma once

#include "gpu/sampling_chunks.h"
#include "gpu/workspace.h"
#include "plan/sampling.h"

namespace mk::gpu {

// The lines that a launch works on: those of `draws`, or with none those of every row.
struct ChunkedLines {
  Lines logits;
  ChunkSummary* summaries;
  const Draw* draws;
  int count;

  MK_DEVICE ChunkedLine operator[](int i) const {
    return {logits[draws ? draws[i].line : i],
            summaries + size_t(i) * ceil_div(count, +kLogitChunk), count};
  }

  // From a logit to a power of two.
  MK_DEVICE float scale(int i) const {
    const float temperature = draws ? draws[i].sampler.temperature : 1.f;
    return math::fmin(math::fmax(kLog2E / temperature, 1e-37f), 1e30f);
  }
};

struct DrawToken {
  static constexpr int kThreads = 256, kDigits = kThreads;

  struct Found {
    int at;
    float left, total;  // what the items before it leave of the target; the sum of all
  };

  // A round has a barrier after its sums and one after its search. So the next round may change
  // the sums at once, and reaches `found` only when every thread has read it.
  struct Shared {
    int counts[kDigits];
    Found found;
  };

  ChunkedLines lines;
  int32_t* tokens;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared& shared) const {
    const ChunkedLine line = lines[block.x()];
    const mk_sampler& sampler = lines.draws[block.x()].sampler;
    const Highest top = line.highest_chunk(block);
    int token = MK_NONE;
    if (top.level > kMinusInfinityLevel && top.level < kInfinityLevel) {
      if (sampler.temperature == 0) {
        if (block.wave() == 0) token = line.highest_in(block, top.at).at;
      } else {
        Weigher weigh{logit_at(top.level), lines.scale(block.x())};
        if (sampler.top_k > 0 && sampler.top_k < line.count) {
          weigh.lowest = most(weigh.lowest, kth_level(block, line, sampler.top_k, shared));
        }
        token = draw(block, line, sampler, weigh, shared);
      }
    }
    if (block.thread() == 0) tokens[block.x()] = token;
  }

  // A token is in the nucleus if the likelier ones fall short of top_p. When a draw is not, the
  // next is among those, so every round rules more out.
  template <class Block>
  static MK_DEVICE int draw(const Block& block, const ChunkedLine& line, const mk_sampler& sampler,
                            Weigher weigh, Shared& shared) {
    Random random(sampler);
    float share = random.uniform_float(), nucleus = -1;
    weigh.lightest = sampler.top_p < 1 ? 0.f : sampler.min_p;  // top_p is of the mass before min_p
    for (int token = MK_NONE;;) {
      keep(block, line, weigh);
      block.sync();
      if (block.wave() == 0) {
        const Found found = find_token(block, line, weigh, share);
        if (block.lane() == 0) shared.found = found;
      }
      block.sync();
      const float kept = shared.found.total;
      if (nucleus < 0) nucleus = sampler.top_p * kept;
      if (weigh.lightest < sampler.min_p) {
        weigh.lightest = sampler.min_p;
        continue;
      }
      if (kept == 0 || (token != MK_NONE && kept < nucleus)) return token;
      token = shared.found.at;
      if (sampler.top_p >= 1) return token;
      weigh.lowest = level_of(line.logits[token]) + 1;
      share = random.uniform_float();
    }
  }

  // Sets each summary's `kept`.
  template <class Block>
  static MK_DEVICE void keep(const Block& block, const ChunkedLine& line, const Weigher& weigh) {
    each_chunk(
        block, line,
        [&](ChunkSummary& summary) {
          const float heaviest = weigh(summary.peak);
          if (heaviest > 0 && weigh.rules_out()) return true;
          summary.kept = heaviest * summary.mass;
          return false;
        },
        [&](int chunk) {
          const float mass = line.mass_of(block, chunk, weigh);
          if (block.lane() == 0) line.summaries[chunk].kept = mass;
        });
  }

  // The token at that share of the kept mass, if there is any.
  template <class Block>
  static MK_DEVICE Found find_token(const Block& block, const ChunkedLine& line,
                                    const Weigher& weigh, float share) {
    const Found chunk =
        find(block, line.chunks(), share, 0, [&](int i) { return line.summaries[i].kept; });
    if (chunk.total == 0) return chunk;
    const int first = chunk.at * kLogitChunk;
    const Found token = find(block, least(line.count - first, +kLogitChunk), 0, chunk.left,
                             [&](int i) { return weigh(level_of(line.logits[first + i])); });
    return {first + token.at, token.left, chunk.total};
  }

  // By counting, a byte at a time. At least k logits reach the kth highest peak, so two bytes of
  // that come first, and rule out most chunks.
  template <class Block>
  static MK_DEVICE Level kth_level(const Block& block, const ChunkedLine& line, int k,
                                   Shared& shared) {
    Level bound = 1, known = 0;
    float ahead = float(k - 1);  // of the levels that start as `known` does. Exact below 2^24.
    for (int round = k <= line.chunks() ? -2 : 0; round < 4; round++) {
      const int shift = 24 - 8 * (round < 0 ? round + 2 : round);
      auto count = [&](Level level, int) {
        if (level < bound || (level ^ known) >> shift >= kDigits) return;
        atomic_add(&shared.counts[kDigits - 1 - (level >> shift) % kDigits], 1);
      };
      shared.counts[block.thread()] = 0;
      block.sync();
      each_chunk(
          block, line,
          [&](const ChunkSummary& summary) {
            if (round < 0) count(summary.peak, 0);
            return round >= 0 && summary.peak >= most(bound, known);
          },
          [&](int chunk) { line.each_in(block, chunk, count); });
      block.sync();
      if (block.wave() == 0) {
        const Found found =
            find(block, kDigits, 0, ahead, [&](int i) { return float(shared.counts[i]); });
        if (block.lane() == 0) shared.found = found;
      }
      block.sync();
      known |= Level(kDigits - 1 - shared.found.at) << shift;
      ahead = shared.found.left;
      if (round == -1) bound = known, known = 0, ahead = float(k - 1);
    }
    return known;
  }

  // One thread calls `matters` with each summary. Where that is true, its wave calls `visit`.
  template <class Block, class Matters, class Visit>
  static MK_DEVICE void each_chunk(const Block& block, const ChunkedLine& line, Matters matters,
                                   Visit visit) {
    for (int first = 0; first < line.chunks(); first += kThreads) {
      // Likely tokens tend to have low numbers, so neighbouring chunks go to different waves.
      auto chunk_of = [&](int lane) { return first + lane * Block::kWaves + block.wave(); };
      const int own = chunk_of(block.lane());
      auto lanes = block.ballot(own < line.chunks() && matters(line.summaries[own]));
      for (; lanes; lanes &= lanes - 1) visit(chunk_of(lowest_bit(lanes)));
    }
  }

  // The item at which a running sum passes `share` * total + `amount`, or the last that has any
  // mass if rounding leaves it short.
  template <class Block, class Mass>
  static MK_DEVICE Found find(const Block& block, int count, float share, float amount, Mass mass) {
    const int each = ceil_div(count, +Block::kWave), lane = block.lane();
    const int first = lane * each, end = least(first + each, count);
    float total = 0, before = 0;
    MK_ROLLED for (int i = first; i < end; i++) total += mass(i);
    MK_UNROLL for (int mask = 1; mask < Block::kWave; mask *= 2) {
      const float other = block.from_xor(total, mask);
      before += lane & mask ? other : 0.f;
      total += other;
    }
    Found found{MK_NONE, 0, total};
    float left = math::fma(share, total, amount) - before;
    MK_ROLLED for (int i = first; i < end && left >= 0; i++) {
      const float own = mass(i);
      if (own > 0) found.at = i, found.left = left;
      left -= own;
    }
    found.at = block.wave_reduce(found.at, [](int a, int b) { return most(a, b); });
    found.left = block.from_lane(found.left, most(found.at, 0) / each);
    return found;
  }
};

}  // namespace mk::gpu
