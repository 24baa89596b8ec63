// The sampler and MK_TOP_K.
#include <algorithm>

#include "gpu/sampling_draw.h"

namespace mk::gpu {
namespace {

// A sampler's seen tokens are distinct, so each logit has one writer. Grid: seen tokens, draws.
struct Penalise {
  static constexpr int kThreads = 128;
  struct Shared {};

  Lines logits;
  const Draw* draws;
  const int32_t* indices;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    const Draw& draw = draws[block.y()];
    const int i = block.x() * kThreads + block.thread();
    if (i >= draw.sampler.seen_count) return;
    const int32_t* seen = indices + draw.sampler.seen + 2 * i;
    float& logit = logits[draw.line][seen[0]];
    logit = penalised(draw.sampler, logit, seen[1]);
  }
};

// A wave for each chunk. Grid: waves, lines.
struct Summarise {
  static constexpr int kThreads = 128;
  struct Shared {};

  ChunkedLines lines;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    const ChunkedLine line = lines[block.y()];
    const int chunk = block.x() * Block::kWaves + block.wave();
    if (chunk >= line.chunks()) return;
    const Level peak = line.highest_in(block, chunk).level;
    const float mass = line.mass_of(block, chunk, {logit_at(peak), lines.scale(block.y())});
    if (block.lane() == 0) line.summaries[chunk] = {peak, mass, 0};
  }
};

// One wave takes the highest logit k times, and each time lowers its chunk's peak to the next. The
// lane that reads a summary is the one that writes it, so there is no barrier. Grid: rows.
struct TakeHighest {
  static constexpr int kThreads = 64;
  struct Shared {};

  ChunkedLines lines;
  Lines out;
  int k;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    if (block.wave() > 0) return;
    const ChunkedLine line = lines[block.x()];
    const Weigher weigh{logit_at(line.highest_chunk(block).level), kLog2E};
    float total = 0;
    for (int i = block.lane(); i < line.chunks(); i += Block::kWave) {
      total += weigh(line.summaries[i].peak) * line.summaries[i].mass;
    }
    total = block.wave_sum(total);

    Highest last{~0u};
    for (int place = 0; place < k; place++) {
      const int chunk = line.highest_chunk(block).at;
      last = line.highest_in(block, chunk, last);
      const Level next = line.highest_in(block, chunk, last).level;
      if (block.lane() != chunk % Block::kWave) continue;
      line.summaries[chunk].peak = next;
      out[block.x()][place] = weigh(last.level) / total;
      out[block.x()][k + place] = float(last.at);
    }
  }
};

class ChunkSampler final : public Sampler {
 public:
  ChunkSampler(const Workspace& work, Arena& arena) {
    int widest = work.logits.width;
    for (const mk_op& op : work.ops) {
      if (op.kind == MK_TOP_K) widest = std::max(widest, op.a.width);
    }
    summaries_ = arena.take<ChunkSummary>(size_t(work.max_rows) * ceil_div(widest, kLogitChunk));
  }

  void run(const Workspace& work, const std::vector<Draw>& host_draws, const Draw* draws,
           int32_t* tokens) override {
    const int count = int(host_draws.size());
    int most_seen = 0;
    for (const Draw& draw : host_draws) most_seen = std::max(most_seen, draw.sampler.seen_count);
    launch(work.device, {ceil_div(most_seen, Penalise::kThreads), count},
           Penalise{work.lines(work.logits), draws, work.indices});
    launch(work.device, {count}, DrawToken{summarise(work, work.logits, draws, count), tokens});
  }

  void top_k(const Workspace& work, const mk_op& op) override {
    const ChunkedLines lines = summarise(work, op.a, nullptr, work.row_count);
    launch(work.device, {work.row_count}, TakeHighest{lines, work.lines(op.out), op.out.width / 2});
  }

 private:
  ChunkedLines summarise(const Workspace& work, const mk_view& view, const Draw* draws,
                         int count) const {
    const ChunkedLines lines{work.lines(view), summaries_, draws, view.width};
    const int waves = Summarise::kThreads / work.device.wave();
    launch(work.device, {ceil_div(view.width, kLogitChunk * waves), count}, Summarise{lines});
    return lines;
  }

  ChunkSummary* summaries_;
};

}  // namespace

std::unique_ptr<Sampler> make_sampler(const Workspace& work, Arena& arena) {
  return std::make_unique<ChunkSampler>(work, arena);
}

}  // namespace mk::gpu
