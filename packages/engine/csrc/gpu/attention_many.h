// Attention of up to 64 queries, as in prefill, which arithmetic bounds.
//
// Both products go through shared memory in squares of 64 by 64, of which a thread has 4 by 4: its
// four queries against four positions, and then against four dimensions. The softmax is online.
// Heads of more than 128 dimensions take two blocks, which each find all the scores.
//
// Grid: parts, key-value heads times their slices.
#pragma once

#include "gpu/attention_task.h"

namespace mk::gpu {

struct AttendMany {
  static constexpr int kThreads = 256, kSide = kManyQueries, kFours = kSide / 4;
  static constexpr int kSquares = 2, kSlice = kSquares * kSide;  // of dimensions, in a block
  static constexpr int kLoads = kSide * kSide / kPiece / kThreads;
  static_assert(kThreads == kFours * kFours);

  // A barrier lies between filling these and reading them, and another before the next filling.
  // Lanes read `left` at one address and `right` side by side, so neither has a bank conflict.
  struct Shared {
    Four left[kSide][kFours];    // [query][dimensions], then [query][its weights]
    Four right[kSide * kFours];  // keys [dimensions][position], then values [position][dimensions]
  };

  // One of a thread's queries. It has the positions `column` + 16 j of each square.
  struct Query {
    const float* values;
    Span span;
    float peak, sum;  // the sum is over this thread's positions
    Four weights, results[kSquares];
  };

  AttentionTask task;
  const AttentionPart* parts;

  static MK_ANYWHERE int slices(int head_size) { return ceil_div(head_size, +kSlice); }

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared& shared) const {
    const AttentionPart part = parts[block.x()];
    const int size = task.head_size, thread = block.thread();
    const int head = block.y() / slices(size), slice = block.y() % slices(size) * kSlice;
    const int first = thread / kFours * 4, column = thread % kFours;
    const bool busy = first < part.queries;  // the others only help to load
    Query queries[4];
    MK_UNROLL for (int i = 0; i < 4; i++) {
      const int q = least(first + i, part.queries - 1);
      queries[i] = {task.query(part, head, q), task.seen(part, q), kNoPeak, 0, {}, {}};
    }

    for (int base = part.span.begin; base < part.span.end; base += kSide) {
      MK_UNROLL for (Query& query : queries) query.weights = {};
      for (int at = 0; at < size; at += kSide) {
        fetch_keys(part, head, thread, base, at, shared);
        MK_UNROLL for (int i = 0; i < 4; i++) {
          shared.left[first + i][column] = task.four_of(queries[i].values, at + 4 * column);
        }
        block.sync();
        if (busy) multiply_keys(first, column, least(size - at, +kSide), shared, queries);
        block.sync();
      }
      MK_UNROLL for (int i = 0; i < 4; i++) {
        weigh(block, base + column, queries[i]);
        shared.left[first + i][column] = queries[i].weights;
      }
      MK_UNROLL for (int square = 0; square < kSquares; square++) {
        if (slice + square * kSide >= size) continue;
        fetch_values(part, head, thread, base, slice + square * kSide, shared);
        block.sync();
        if (busy) add_values(first, column, square, shared, queries);
        block.sync();
      }
    }

    MK_UNROLL for (int i = 0; i < 4; i++) {
      const float sum = block.template wave_sum<kFours>(queries[i].sum);
      MK_UNROLL for (int square = 0; square < kSquares; square++) {
        const int at = slice + square * kSide + 4 * column;
        if (first + i >= part.queries || at >= size) continue;
        task.put(part, head, first + i, at, queries[i].results[square], queries[i].peak, sum);
      }
    }
  }

  // In both, a piece past the head's end stands for its last, and nothing comes of it.
  MK_DEVICE void fetch_keys(const AttentionPart& part, int head, int thread, int base, int at,
                            Shared& shared) const {
    const CacheLayer& cache = task.cache;
    const int position = thread % kSide, first = thread / kSide * kLoads;
    const int slot = task.slot(part, base + position);
    const float scale = cache.scales(slot, head)[0];
    const char* from[kLoads];
    Piece keys[kLoads];
    MK_UNROLL for (int i = 0; i < kLoads; i++) {
      from[i] = cache.key(slot, head, least(at / kPiece + first + i, cache.pieces - 1));
    }
    cache.read(from, keys);
    MK_UNROLL for (int i = 0; i < 2 * kLoads; i++) {
      shared.right[(2 * first + i) * kSide + position] = times(keys[i / 2] + i % 2 * 4, scale);
    }
  }

  MK_DEVICE void fetch_values(const AttentionPart& part, int head, int thread, int base, int at,
                              Shared& shared) const {
    constexpr int kPieces = kSide / kPiece;
    const CacheLayer& cache = task.cache;
    const int piece = least(at / kPiece + thread % kPieces, cache.pieces - 1);
    const char* from[kLoads];
    float scales[kLoads];
    Piece values[kLoads];
    MK_UNROLL for (int i = 0; i < kLoads; i++) {
      const int slot = task.slot(part, base + (i * kThreads + thread) / kPieces);
      from[i] = cache.value(slot, head, piece);
      scales[i] = cache.scales(slot, head)[1];
    }
    cache.read(from, values);
    MK_UNROLL for (int i = 0; i < 2 * kLoads; i++) {
      shared.right[2 * (i / 2 * kThreads + thread) + i % 2] =
          times(values[i / 2] + i % 2 * 4, scales[i / 2]);
    }
  }

  static MK_DEVICE void multiply_keys(int first, int column, int dimensions, const Shared& shared,
                                      Query (&queries)[4]) {
    for (int four = 0; 4 * four < dimensions; four++) {
      Four keys[4];
      MK_UNROLL for (int j = 0; j < 4; j++) {
        keys[j] = shared.right[four * kSide + j * kFours + column];
      }
      MK_UNROLL for (int i = 0; i < 4; i++) {
        const Four query = shared.left[first + i][four];
        Four& products = queries[i].weights;
        MK_UNROLL for (int j = 0; j < 4; j++) {
          products[j] = add_dot(query, keys[j].values, products[j]);
        }
      }
    }
  }

  // Turns products into weights. The 16 threads that have a query are neighbours in one wave.
  template <class Block>
  MK_DEVICE void weigh(const Block& block, int position, Query& query) const {
    float peak = query.peak;
    MK_UNROLL for (int j = 0; j < 4; j++) {
      query.weights[j] = task.score(query.weights[j], position + j * kFours, query.span);
      peak = math::fmax(peak, query.weights[j]);
    }
    peak = block.template wave_max<kFours>(peak);
    const float shrink = math::exp2(query.peak - peak);
    query.peak = peak;
    query.sum *= shrink;
    MK_UNROLL for (Four& result : query.results) result = times(result.values, shrink);
    MK_UNROLL for (int j = 0; j < 4; j++) {
      query.weights[j] = math::exp2(query.weights[j] - peak);
      query.sum += query.weights[j];
    }
  }

  static MK_DEVICE void add_values(int first, int column, int square, const Shared& shared,
                                   Query (&queries)[4]) {
    MK_ROLLED for (int four = 0; four < kFours; four++) {
      Four values[4];
      MK_UNROLL for (int j = 0; j < 4; j++) {
        values[j] = shared.right[(four + j * kFours) * kFours + column];
      }
      MK_UNROLL for (int i = 0; i < 4; i++) {
        const Four weights = shared.left[first + i][four];
        MK_UNROLL for (int j = 0; j < 4; j++) {
          add_times(queries[i].results[square], weights[j], values[j].values);
        }
      }
    }
  }
};

}  // namespace mk::gpu
