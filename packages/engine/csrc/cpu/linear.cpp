// A linear with its norm, bias, activation, gate and residual, shared out by panel and group of
// rows.
#include "cpu/linear.h"

#include "cpu/curves.h"
#include "cpu/lora.h"

namespace mk {
namespace {

// `Scaled` is false in most linears, which then load none of a soft cap's constants.
template <bool Scaled, class Activation>
MK_NOINLINE void finish(const Workspace& work, const mk_op& op, int panel, int first_row, int rows,
                        const LinearScratch& scratch, Activation activation) {
  const bool gated = op.flags & MK_GATED, has_residual = op.b.buffer != MK_NONE;
  const int columns = gated ? kPanel / 2 : kPanel, first = panel * columns;
  const float* bias = op.bias.rows ? work.floats(op.bias) + panel * kPanel : nullptr;
  const float scale = op.scale, cap = op.cap;
  const Lines out = work.lines(op.out), residual = has_residual ? work.lines(op.b) : out;
  for (int row = 0; row < rows; row++) {
    auto total = [&](int i) {
      return bias ? load(scratch.totals[row] + i) + load(bias + i) : load(scratch.totals[row] + i);
    };
    MK_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
      if (gated && i >= kPanel / 2) break;
      Floats y = activation(total(i));
      if (gated) y *= total(i + kPanel / 2);
      if (Scaled) y = scaled(y, scale, cap);
      if (has_residual) y += load(residual[first_row + row] + first + i);
      store(out[first_row + row] + first + i, y);
    }
  }
}

void finish_panel(const Workspace& work, const mk_op& op, int panel, int first_row, int rows,
                  const LinearScratch& scratch) {
  const bool is_scaled = op.scale != 1 || op.cap != 0;
  with_activation(op, [&](auto curve) {
    if (is_scaled) return finish<true>(work, op, panel, first_row, rows, scratch, curve);
    finish<false>(work, op, panel, first_row, rows, scratch, curve);
  });
}

template <class Arithmetic>
void run(const Workspace& work, const mk_op& op, LowRank& low_rank, Upcoming next) {
  const bool adapted = low_rank.active();
  const Arithmetic product(work, op);
  const Lines in = work.lines(op.a);
  const float *norm = work.floats(op.norm), *shift = work.floats(op.shift);
  work.each_row(op.a.width, [&](int row) {
    const Normalised values(in[row], op.a.width, norm, shift, op.epsilon);
    product.set_input(row, values);
    if (adapted) low_rank.set_input(row, values);
  });

  // Groups are made smaller while there would be too few items to keep every thread busy.
  const int panels = panel_count(op.weight), count = work.row_count();
  const int wanted = std::min(ceil_div(4 * work.pool->threads(), panels), count / 16);
  const int groups = std::max(ceil_div(count, kGroupRows), wanted);
  const int share = round_up(ceil_div(count, groups), 8);
  const char* matrix = work.weights + op.weight.offset;
  const int64_t bytes = panel_bytes(op.weight);
  work.pool->expect(next);
  work.pool->run(ceil_div(count, share) * panels, [&](int item, int thread) {
    const int panel = item % panels, first = item / panels * share;
    const int rows = std::min(share, count - first);
    auto& scratch = work.scratch<LinearScratch>(thread);
    if (adapted) low_rank.begin(panel);
    product.multiply(matrix + panel * bytes, first, rows, scratch);
    if (adapted) low_rank.add(panel, first, rows, scratch.totals);
    finish_panel(work, op, panel, first, rows, scratch);
  });
}

}  // namespace

void linear(Workspace& work, const mk_op& op, size_t index, Upcoming next) {
  LowRank low_rank(work, index, op.a.width);
  if (!(op.flags & MK_INT8_INPUT)) return run<FloatProduct>(work, op, low_rank, next);
  if (op.weight.blocks) return run<GroupProduct>(work, op, low_rank, next);
  run<Int8Product>(work, op, low_rank, next);
}

}  // namespace mk
