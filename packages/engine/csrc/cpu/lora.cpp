// Each sum here has one order, whatever the tiles and pieces, so no row depends on its batch.
#include "cpu/lora.h"

#include <thread>

namespace mk {
namespace {

constexpr int kStrip = MK_LORA_STRIP, kRanks = MK_LORA_RANKS, kStripVectors = kStrip / kLanes;
constexpr int kPieceRows = 16, kUpRows = 4;
constexpr size_t kDownAheadBytes = 2048;

// `kRanks` rows of `down` times the inputs of `Rows` rows.
template <int Rows, class T>
MK_NOINLINE void down_tile(const T* down, int columns, Lines in, Lines out, float scale) {
  Floats sums[Rows][kRanks] = {};
  for (int first = 0; first < columns; first += kStrip, down += kRanks * kStrip) {
    prefetch(down + kDownAheadBytes / sizeof(T), kRanks * kStrip * sizeof(T));
    MK_UNROLL for (int i = 0; i < kStrip; i += kLanes) {
      MK_UNROLL for (int rank = 0; rank < kRanks; rank++) {
        const Floats weights = widen(down + rank * kStrip + i);
        MK_UNROLL for (int r = 0; r < Rows; r++) {
          sums[r][rank] = multiply_add(load(in[r] + first + i), weights, sums[r][rank]);
        }
      }
    }
  }
  MK_UNROLL for (int r = 0; r < Rows; r++) {
    MK_UNROLL for (int rank = 0; rank < kRanks; rank++) out[r][rank] =
        sum_of(sums[r][rank]) * scale;
  }
}

// The sum starts from zero, so that a small update is not rounded to the total's precision.
template <int Rows, class T>
MK_INLINE void up_tile(const T* up, int depth, Lines in, float* totals) {
  Floats sums[Rows][kStripVectors] = {};
  for (int k = 0; k < depth; k++, up += kStrip) {
    MK_UNROLL for (int v = 0; v < kStripVectors; v++) {
      const Floats weights = widen(up + v * kLanes);
      MK_UNROLL for (int r = 0; r < Rows; r++) {
        sums[r][v] = multiply_add(splat(in[r][k]), weights, sums[r][v]);
      }
    }
  }
  MK_UNROLL for (int r = 0; r < Rows; r++) {
    MK_UNROLL for (int v = 0; v < kStripVectors; v++) {
      float* at = totals + r * kPanel + v * kLanes;
      store(at, load(at) + sums[r][v]);
    }
  }
}

template <class Use>
MK_INLINE void with_values(const AdapterRun& run, int64_t offset, Use use) {
  if (run.lora->type == MK_F16) return use(reinterpret_cast<const Half*>(run.data + offset));
  use(reinterpret_cast<const float*>(run.data + offset));
}

Lines from(Lines lines, int row, int column) { return {lines[row] + column, lines.stride}; }

}  // namespace

LowRank::LowRank(Workspace& work, size_t index, int columns)
    : runs_(work.adapter_runs), pieces_(work.adapter_pieces), columns_(columns) {
  runs_.clear();
  if (!work.adapted) return;
  int widest = 0;
  for (int row = 0, end; row < work.row_count(); row = end) {
    const int number = work.rows[row]->adapter;
    for (end = row + 1; end < work.row_count() && work.rows[end]->adapter == number;) end++;
    if (number == MK_NONE) continue;
    const auto* data = static_cast<const char*>(work.step->adapters[number].data);
    const mk_lora* lora = reinterpret_cast<const mk_lora*>(data) + index;
    if (lora->rank) runs_.push_back({data, lora, row, end});
    widest = std::max(widest, lora->rank);
  }
  if (!active()) return;

  // With few rows, the ranks are divided too, so that every thread has some of `down` to read.
  pieces_.clear();
  const int parts = ceil_div(work.pool->threads(), ceil_div(work.row_count(), kPieceRows));
  for (const AdapterRun& run : runs_) {
    const int ranks = run.lora->rank, share = round_up(ceil_div(ranks, parts), kRanks);
    for (int row = run.first; row < run.end; row += kPieceRows) {
      for (int rank = 0; rank < ranks; rank += share) {
        const AdapterRun rows{run.data, run.lora, row, std::min(run.end, row + kPieceRows)};
        pieces_.push_back({rows, rank, std::min(ranks, rank + share)});
      }
    }
  }
  const size_t stride = stride_for(columns) + stride_for(widest);
  const size_t bytes = stride * work.row_count() * sizeof(float);
  if (work.adapter_lines.size() < bytes) work.adapter_lines = Memory(bytes);
  inputs_ = {work.adapter_lines.as<float>(), stride};
  reduced_ = from(inputs_, 0, int(stride_for(columns)));
}

void LowRank::set_input(int row, const Normalised& values) const {
  for (int i = 0; i < round_up(columns_, kStrip); i += kLanes)
    store(inputs_[row] + i, values.at(i));
}

void LowRank::project(const AdapterPiece& piece) const {
  const AdapterRun& run = piece.rows;
  const size_t padded = round_up(columns_, kStrip);
  with_values(run, run.lora->down, [&](auto* down) {
    for (int rank = piece.first_rank; rank < piece.end_rank; rank += kRanks) {
      auto tile = [&](auto call, int row) {
        call(down + rank * padded, columns_, from(inputs_, row, 0), from(reduced_, row, rank),
             run.lora->scale);
      };
      using T = std::decay_t<decltype(*down)>;
      int row = run.first;
      for (; row + 2 <= run.end; row += 2) tile(down_tile<2, T>, row);
      if (row < run.end) tile(down_tile<1, T>, row);
    }
  });
}

void LowRank::begin(int panel) {
  const int count = int(pieces_.size());
  for (int piece; claimed_.load(std::memory_order_relaxed) < count &&
                  (piece = claimed_.fetch_add(1, std::memory_order_relaxed)) < count;) {
    project(pieces_[piece]);
    finished_.fetch_add(1, std::memory_order_release);
  }
  for (const AdapterRun& run : runs_) {
    const size_t bytes = size_t(run.lora->depth) * kPanel * (run.lora->type == MK_F16 ? 2 : 4);
    const auto* starts = reinterpret_cast<const int32_t*>(run.data + run.lora->starts) + 2 * panel;
    if (starts[0] == MK_NONE && starts[1] == MK_NONE) continue;
    for (size_t at = 0; at < bytes; at += kLineBytes) {
      __builtin_prefetch(run.data + run.lora->up + panel * bytes + at);
    }
  }
}

void LowRank::add(int panel, int first_row, int rows, float (*totals)[kPanel]) const {
  // Every piece is claimed by now, and its thread waits for nothing before it finishes it.
  for (int spins = 0; finished_.load(std::memory_order_acquire) < int(pieces_.size()); spins++) {
    if (spins > 4096) std::this_thread::yield();
  }
  for (const AdapterRun& run : runs_) {
    const int first = std::max(run.first, first_row), end = std::min(run.end, first_row + rows);
    const int depth = run.lora->depth;
    const auto* starts = reinterpret_cast<const int32_t*>(run.data + run.lora->starts);
    with_values(run, run.lora->up, [&](auto* up) {
      for (int strip = 2 * panel; strip < 2 * panel + 2; strip++) {
        if (starts[strip] == MK_NONE) continue;
        const auto* weights = up + size_t(strip) * depth * kStrip;
        auto in = [&](int row) { return from(reduced_, row, starts[strip]); };
        auto out = [&](int row) { return totals[row - first_row] + strip % 2 * kStrip; };
        int row = first;
        for (; row + kUpRows <= end; row += kUpRows) {
          up_tile<kUpRows>(weights, depth, in(row), out(row));
        }
        for (; row < end; row++) up_tile<1>(weights, depth, in(row), out(row));
      }
    });
    if (run.lora->gains == MK_NONE) continue;
    const auto* gains = reinterpret_cast<const float*>(run.data + run.lora->gains) + panel * kPanel;
    for (int row = first - first_row; row < end - first_row; row++) {
      MK_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        store(totals[row] + i, load(totals[row] + i) * load(gains + i));
      }
    }
  }
}

}  // namespace mk
