// What the operations of a step work on, and the operations themselves.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/cache.h"
#include "cpu/memory.h"
#include "cpu/pool.h"

namespace mk {

// Neighbouring rows with one adapter, and what it has for the linear at hand.
struct AdapterRun {
  const char* data;
  const mk_lora* lora;
  int first, end;
};

struct AdapterPiece {
  AdapterRun rows;
  int first_rank, end_rank;
};

struct Workspace {
  static constexpr size_t kScratchBytes = 1 << 20;
  // Below this many values, sharing out the rows costs more than it saves.
  static constexpr int kValuesPerItem = 8192;

  const char* weights;
  std::unique_ptr<Pool> pool;
  std::vector<Lines> buffers;
  Memory inputs;    // a linear's inputs, once normalised or quantized
  Memory partials;  // attention's results for parts of a sequence
  Memory ranking;   // a line of logits for each thread
  Memory scratches;

  const mk_step* step = nullptr;
  std::vector<const mk_row*> rows;  // those that MK_SELECT has not dropped

  // For cpu/lora.h, and kept here so that every linear reuses them.
  bool adapted = false;  // whether any row of the step has an adapter
  Memory adapter_lines;
  std::vector<AdapterRun> adapter_runs;
  std::vector<AdapterPiece> adapter_pieces;

  int row_count() const { return int(rows.size()); }

  Lines lines(const mk_view& view) const {
    return {buffers[view.buffer].first + view.offset, buffers[view.buffer].stride};
  }

  // Null for an unused tensor.
  const float* floats(const mk_tensor& tensor) const {
    return tensor.rows ? reinterpret_cast<const float*>(weights + tensor.offset) : nullptr;
  }

  // With guards, it ends where the next thread's gap begins.
  template <class T>
  T& scratch(int thread) const {
    static_assert(sizeof(T) <= kScratchBytes - kGapBytes);
    constexpr size_t kOffset = kGuarded ? kScratchBytes - sizeof(T) : 0;
    return *reinterpret_cast<T*>(scratches.as() + thread * kScratchBytes + kOffset);
  }

  // Calls body(row) for each row, in parallel where rows of `width` values make that worthwhile.
  template <class Body>
  void each_row(int width, const Body& body) const {
    const int count = row_count(), share = ceil_div(kValuesPerItem, width);
    pool->run(ceil_div(count, share), [&](int item, int) {
      for (int row = item * share; row < std::min(count, (item + 1) * share); row++) body(row);
    });
  }
};

constexpr size_t kPartialsBytes = 16 << 20;

void embed(const Workspace& work, const mk_op& op);
void position(const Workspace& work, const mk_op& op);
void hidden_in(const Workspace& work, const mk_op& op);
void norm(const Workspace& work, const mk_op& op);
void rotary(const Workspace& work, const mk_op& op);
void elementwise(const Workspace& work, const mk_op& op);
void map(const Workspace& work, const mk_op& op);
void concat(const Workspace& work, const mk_op& op);
void top_k(const Workspace& work, const mk_op& op);
void linear(Workspace& work, const mk_op& op, size_t index, Upcoming next);
void attention(const Workspace& work, const mk_op& op, const Cache& cache, int layer);

// Draws a token, or gives MK_NONE if the logits are not finite. Overwrites them.
int sample(const Workspace& work, const mk_sampler& sampler, float* logits, int count, int thread);

mk_limits measure_limits(int threads);

}  // namespace mk
