// Chooses a linear's kernel, and prepares the inputs where that kernel cannot read them as they
// are.
#include "gpu/linear.h"

namespace mk::gpu {
namespace {

// Beyond this, rounding each input once and sharing it among 64 rows is worth a second launch.
constexpr int kStreamedTokens = 8;

// A block normalises one token, and writes it as floats, as int8, or both.
struct PrepareInputs {
  static constexpr int kThreads = 256;
  struct Shared {};

  Lines in;
  int columns;
  Norm norm;
  bool narrow;
  Lines floats;          // null if not wanted
  RoundedLines rounded;  // likewise

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    const int token = block.x(), quads = round_up(columns, RoundedLines::kStageInputs) / 4;
    const float* line = in[token];
    const Norm::Moments moments = norm.measure(line, columns, block.thread(), kThreads,
                                               [&](float value) { return block.sum(value); });
    // Whole waves go round, for the shuffles.
    for (int first = block.wave() * Block::kWave; first < quads; first += kThreads) {
      const int quad = first + block.lane();
      const Floats given = 4 * quad < columns ? load_view(line + 4 * quad) : Floats{};
      Floats values;
      MK_UNROLL for (int i = 0; i < 4; i++) {
        values[i] = 4 * quad + i < columns ? norm.apply(moments, given[i], 4 * quad + i) : 0;
      }
      if (floats.first && quad < quads) store(floats[token] + 4 * quad, values);
      if (!rounded.slices) continue;
      const RoundedQuad own = round_to_int8(block, values, narrow);
      int sum = block.template wave_sum<kTeam / 2>(sum_of_codes(own.codes));
      if (!narrow) sum += block.from_xor(sum, kTeam / 2);
      if (quad >= quads) continue;
      store(rounded.codes[token] + quad, Pack<uint32_t, 1>{{own.codes}});
      if (quad % 4 == 0) rounded.slices_of(token)[quad / 4] = {own.step, sum};
    }
  }
};

class DeviceLinears final : public Linears {
 public:
  DeviceLinears(const Workspace& work, Arena& arena) {
    size_t widest = 0, widest_int8 = 0;
    for (const mk_op& op : work.ops) {
      if (op.kind != MK_LINEAR) continue;
      const size_t width = round_up(op.a.width, RoundedLines::kStageInputs);
      widest = most(widest, width);
      if (op.flags & MK_INT8_INPUT) widest_int8 = most(widest_int8, width);
    }
    if (!widest) return;
    floats_ = {arena.take<float>(widest * work.max_rows), widest};
    if (const size_t codes = widest_int8 * work.max_rows) {
      rounded_ = {{arena.take<float>(codes / 4), widest_int8 / 4},
                  arena.take<InputSlice>(codes / RoundedLines::kSliceInputs)};
    }
    split_.room = Split::kBlocksPerUnit * work.device.units();
    split_.partials = arena.take<float>(size_t(split_.room) * Split::kMostTotals);
    split_.arrivals = arena.take<int32_t>(split_.room);
  }

  void run(const Workspace& work, size_t index) override {
    const mk_op& op = work.ops[index];
    const Matrix matrix(op.weight);
    const Norm norm{work.floats(op.norm), work.floats(op.shift), op.epsilon};
    const int columns = op.a.width, tokens = work.row_count, rank = widest_rank(work, index);
    const bool int8 = op.flags & MK_INT8_INPUT, tiled = tokens > kStreamedTokens;

    // The streamed kernel and the adapters apply an RMS norm themselves.
    const bool in_quads = op.a.offset % 4 == 0 && columns % 4 == 0;
    const bool rounds = tiled && int8, reads_floats = !rounds || rank;
    const bool copies =
        reads_floats && (!in_quads || norm.shifts || (norm.weights && tiled && !int8));
    if (rounds || copies) {
      launch(work.device, {tokens},
             PrepareInputs{work.lines(op.a), columns, norm, matrix.narrow,
                           copies ? floats_ : Lines{}, rounds ? rounded_ : RoundedLines{}});
    }
    const LinearInputs inputs =
        copies ? LinearInputs{floats_, ceil_div(columns, 4)}
               : LinearInputs{work.lines(op.a), columns / 4, norm.weights, norm.epsilon};

    const Linear linear{matrix,
                        inputs,
                        rank ? project_down(work, index, rank, inputs) : LowRank{},
                        split_,
                        tokens,
                        work.floats(op.bias),
                        op.b.buffer == MK_NONE ? Lines{} : work.lines(op.b),
                        work.lines(op.out),
                        op.out.width,
                        op.activation,
                        bool(op.flags & MK_GATED),
                        op.scale,
                        op.cap};
    if (tiled) return tile_linear(work.device, linear, rounds ? &rounded_ : nullptr);
    stream_linear(work.device, linear, int8);
  }

 private:
  Lines floats_{};
  RoundedLines rounded_{};
  Split split_{};
};

}  // namespace

std::unique_ptr<Linears> make_linears(const Workspace& work, Arena& arena) {
  return std::make_unique<DeviceLinears>(work, arena);
}

}  // namespace mk::gpu
