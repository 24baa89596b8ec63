// Attention of a few queries, as in decoding, which the cache's bandwidth bounds.
//
// Keys and values go straight to registers, once for all the queries. For each 128 positions:
//
//   1. a thread takes a position and multiplies its key with every query, with no sum across lanes;
//   2. a wave takes a query, and turns its scores into weights under the highest score so far;
//   3. a thread takes one piece of the values, at every position that falls to its team.
//
// Grid: parts, key-value heads.
#pragma once

#include "gpu/attention_task.h"

namespace mk::gpu {

struct AttendFew {
  static constexpr int kThreads = 128, kLoads = 4;  // that a thread has under way at once

  // A barrier ends each phase. What one writes, no other thread touches within it.
  struct Shared {
    Four queries[kFewQueries][MK_MAX_HEAD_SIZE / 4];
    Four weights[kFewQueries][kThreads / 4];  // scores at first
    int slots[kThreads];
    float value_scales[kThreads];
    Span spans[kFewQueries];
    float peaks[kFewQueries], sums[kFewQueries], shrinks[kFewQueries];
    Four results[2 * kThreads];
  };
  using Sums = Four[kFewQueries][2];

  AttentionTask task;
  const AttentionPart* parts;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared& shared) const {
    const AttentionPart part = parts[block.x()];
    const int head = block.y(), thread = block.thread();
    const int fours = 2 * round_up(task.cache.pieces, kLoads);
    for (int i = thread; i < part.queries * fours; i += kThreads) {
      const int q = i / fours, four = i % fours;
      shared.queries[q][four] = task.four_of(task.query(part, head, q), 4 * four);
    }
    if (thread < part.queries) {
      shared.spans[thread] = task.seen(part, thread);
      shared.peaks[thread] = kNoPeak;
      shared.sums[thread] = 0;
    }
    block.sync();

    Sums sums = {};
    for (int base = part.span.begin; base < part.span.end; base += kThreads) {
      multiply_key(part, head, thread, base + thread, shared);
      block.sync();
      for (int q = block.wave(); q < part.queries; q += Block::kWaves) {
        weigh(block, q, base, shared);
      }
      block.sync();
      add_values(part, head, thread, least(part.span.end - base, +kThreads), shared, sums);
      block.sync();
    }

    for (int q = 0; q < part.queries; q++) {
      MK_UNROLL for (int i = 0; i < kFewQueries; i++) {  // registers take no computed index
        if (i != q) continue;
        shared.results[2 * thread] = sums[i][0];
        shared.results[2 * thread + 1] = sums[i][1];
      }
      block.sync();
      if (4 * thread < task.head_size) {
        Four total = {};
        for (int team = 0; team < teams(); team++) {
          add_times(total, 1, shared.results[2 * team * task.cache.pieces + thread].values);
        }
        task.put(part, head, q, 4 * thread, total, shared.peaks[q], shared.sums[q]);
      }
      block.sync();
    }
  }

  // A team has a thread for each piece.
  MK_DEVICE int teams() const { return least(kThreads / task.cache.pieces, kThreads / kLoads); }

  MK_DEVICE void multiply_key(const AttentionPart& part, int head, int thread, int position,
                              Shared& shared) const {
    const CacheLayer& cache = task.cache;
    const int slot = task.slot(part, position);
    const Pack<float, 2> scales = cache.scales(slot, head);
    float products[kFewQueries] = {};
    for (int piece = 0; piece < cache.pieces && position < part.span.end; piece += kLoads) {
      const char* from[kLoads];
      Piece keys[kLoads];
      MK_UNROLL for (int i = 0; i < kLoads; i++) {  // past the last piece, the queries are zero
        from[i] = cache.key(slot, head, least(piece + i, cache.pieces - 1));
      }
      cache.read(from, keys);
      MK_UNROLL for (int q = 0; q < kFewQueries; q++) {
        if (q >= part.queries) continue;
        MK_UNROLL for (int i = 0; i < 2 * kLoads; i++) {
          const Four query = shared.queries[q][2 * piece + i];
          products[q] = add_dot(query, keys[i / 2] + i % 2 * 4, products[q]);
        }
      }
    }
    MK_UNROLL for (int q = 0; q < kFewQueries; q++) {
      shared.weights[q][thread / 4][thread % 4] = products[q] * scales[0];
    }
    shared.slots[thread] = slot;
    shared.value_scales[thread] = scales[1];
  }

  template <class Block>
  MK_DEVICE void weigh(const Block& block, int q, int base, Shared& shared) const {
    constexpr int kEach = kThreads / Block::kWave;
    const float before = shared.peaks[q];
    float scores[kEach], peak = before, sum = 0;
    MK_UNROLL for (int i = 0; i < kEach; i++) {
      const int at = i * Block::kWave + block.lane();
      scores[i] = task.score(shared.weights[q][at / 4][at % 4], base + at, shared.spans[q]);
      peak = math::fmax(peak, scores[i]);
    }
    peak = block.wave_max(peak);
    MK_UNROLL for (int i = 0; i < kEach; i++) {
      const int at = i * Block::kWave + block.lane();
      const float weight = math::exp2(scores[i] - peak);
      shared.weights[q][at / 4][at % 4] = weight * shared.value_scales[at];
      sum += weight;
    }
    sum = block.wave_sum(sum);
    block.sync_wave();  // every lane has read the last peak
    if (block.lane() == 0) {
      shared.shrinks[q] = math::exp2(before - peak);
      shared.sums[q] = math::fma(shared.sums[q], shared.shrinks[q], sum);
      shared.peaks[q] = peak;
    }
  }

  MK_DEVICE void add_values(const AttentionPart& part, int head, int thread, int positions,
                            const Shared& shared, Sums& sums) const {
    static_assert(kLoads == 4, "one load from shared memory gives their weights");
    const CacheLayer& cache = task.cache;
    const int team = thread / cache.pieces, piece = thread % cache.pieces;
    if (team >= teams()) return;
    MK_UNROLL for (int q = 0; q < kFewQueries; q++) {
      const float shrink = q < part.queries ? shared.shrinks[q] : 0.f;
      MK_UNROLL for (Four& sum : sums[q]) sum = times(sum.values, shrink);
    }
    for (int at = team * kLoads; at < positions; at += teams() * kLoads) {
      const char* from[kLoads];
      Piece values[kLoads];
      MK_UNROLL for (int i = 0; i < kLoads; i++) {
        from[i] = cache.value(shared.slots[at + i], head, piece);
      }
      cache.read(from, values);
      MK_UNROLL for (int q = 0; q < kFewQueries; q++) {
        if (q >= part.queries) continue;
        const Four weights = shared.weights[q][at / 4];
        MK_UNROLL for (int i = 0; i < 2 * kLoads; i++) {
          add_times(sums[q][i % 2], weights[i / 2], values[i / 2] + i % 2 * 4);
        }
      }
    }
  }
};

}  // namespace mk::gpu
