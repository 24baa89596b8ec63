// The attention operation: a launch that stores the step's keys and values, one for each kind of
// part that the step has, and a merge if any row has several.
#include <algorithm>

#include "gpu/attention_few.h"
#include "gpu/attention_many.h"

namespace mk::gpu {
namespace {

// A wave takes 32 dimensions of a head, and each run of 8 lanes some of the row's lines.
// Grid: waves, merges.
struct MergeParts {
  static constexpr int kThreads = 128, kRun = 8;
  struct Shared {};

  AttentionTask task;
  const AttentionMerge* merges;

  MK_ANYWHERE int waves_per_head() const { return ceil_div(task.head_size, 4 * kRun); }
  MK_ANYWHERE int waves() const { return task.cache.heads * task.group * waves_per_head(); }

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    const int wave = block.x() * Block::kWaves + block.wave(), lane = block.lane();
    if (wave >= waves()) return;
    const AttentionMerge merge = merges[block.y()];
    const int head = wave / waves_per_head();
    const int at = 4 * (wave % waves_per_head() * kRun + lane % kRun);
    float peak = kNoPeak, sum = 0;
    for (int i = lane; i < merge.lines; i += Block::kWave) {
      peak = math::fmax(peak, task.partial(merge.line + i, head)[task.peak_at()]);
    }
    peak = block.wave_max(peak);

    Four values = {};
    for (int i = lane / kRun; i < merge.lines && at < task.head_size; i += Block::kWave / kRun) {
      const float* partial = task.partial(merge.line + i, head);
      const Pack<float, 2> peak_and_sum = load<float, 2>(partial + task.peak_at());
      const float weight = math::exp2(peak_and_sum[0] - peak);
      add_times(values, weight, load<float>(partial + at).values);
      sum = math::fma(weight, peak_and_sum[1], sum);
    }
    MK_UNROLL for (int mask = kRun; mask < Block::kWave; mask *= 2) {
      MK_UNROLL for (float& value : values.values) value += block.from_xor(value, mask);
      sum += block.from_xor(sum, mask);
    }
    if (lane < kRun && at < task.head_size) task.finish(merge.row, head, at, values, sum);
  }
};

class PagedAttention final : public Attention {
 public:
  PagedAttention(const Workspace& work, Arena& arena) : cache_(work, arena) {
    size_t floats = 0;
    for (const mk_op& op : work.ops) {
      if (op.kind != MK_ATTENTION || find(op) != shapes_.end()) continue;
      shapes_.push_back({AttentionParts(op, work.max_rows)});
      floats = std::max(floats, shapes_.back().parts.partial_floats());
    }
    partials_ = arena.take<float>(floats);
  }

  void prepare(const Workspace& work, Upload& upload) override {
    for (Shape& shape : shapes_) {
      shape.parts.divide(work.host_rows, work.row_count);
      shape.few = upload.add(shape.parts.few);
      shape.many = upload.add(shape.parts.many);
      shape.merges = upload.add(shape.parts.merges);
    }
  }

  void run(const Workspace& work, size_t index, int layer) override {
    const mk_op& op = work.ops[index];
    const Shape& shape = *find(op);
    const AttentionTask task{cache_.layer(layer),
                             work.lines(op.a),
                             work.lines(op.out),
                             work.rows,
                             work.indices,
                             partials_,
                             op.head_size,
                             op.a.width / op.b.width,
                             op.window,
                             op.scale,
                             op.cap};
    const int heads = task.cache.heads, slices = AttendMany::slices(op.head_size);
    const MergeParts merge{task, shape.merges};
    const int blocks = ceil_div(merge.waves(), MergeParts::kThreads / work.device.wave());

    cache_.store(work, op, layer);
    launch(work.device, {int(shape.parts.many.size()), heads * slices},
           AttendMany{task, shape.many});
    launch(work.device, {int(shape.parts.few.size()), heads}, AttendFew{task, shape.few});
    launch(work.device, {blocks, int(shape.parts.merges.size())}, merge);
  }

  void copy_slots(const Workspace& work, const int32_t* pairs, int64_t count) override {
    cache_.copy_slots(work, pairs, count);
  }

 private:
  // The parts on the host, and where the upload puts them.
  struct Shape {
    AttentionParts parts;
    const AttentionPart *few = nullptr, *many = nullptr;
    const AttentionMerge* merges = nullptr;
  };

  std::vector<Shape>::const_iterator find(const mk_op& op) const {
    return std::find_if(shapes_.begin(), shapes_.end(),
                        [&](const Shape& shape) { return shape.parts.suits(op); });
  }

  Cache cache_;
  std::vector<Shape> shapes_;
  float* partials_;
};

}  // namespace

std::unique_ptr<Attention> make_attention(const Workspace& work, Arena& arena) {
  return std::make_unique<PagedAttention>(work, arena);
}

}  // namespace mk::gpu
