// The operations that treat each row alone. A block's y is its row.
#include "gpu/curves.h"
#include "gpu/workspace.h"

namespace mk::gpu {
namespace {

constexpr int kRowwiseThreads = 256;

// A block for each wide group, or a wave for each narrow one, such as a head.
struct NormGroups {
  static constexpr int kThreads = kRowwiseThreads, kNarrow = 256;
  Lines in, residual, out;
  Norm norm;
  int size, groups;

  NormGroups(const Workspace& work, const mk_op& op)
      : in(work.lines(op.a)),
        residual(op.b.buffer == MK_NONE ? Lines{} : work.lines(op.b)),
        out(work.lines(op.out)),
        norm{work.floats(op.norm), work.floats(op.shift), op.epsilon},
        size(op.norm.columns),
        groups(op.out.width / size) {}

  int blocks(int wave) const { return size > kNarrow ? groups : ceil_div(groups, kThreads / wave); }

  template <class Block>
  MK_DEVICE void operator()(const Block& block, int number) const {
    // The whole block takes one branch, and the return takes a whole wave, past no barrier.
    if (size > kNarrow) {
      return run(block.y(), number, block.thread(), kThreads,
                 [&](float x) { return block.sum(x); });
    }
    const int group = number * Block::kWaves + block.wave();
    if (group >= groups) return;
    run(block.y(), group, block.lane(), Block::kWave, [&](float x) { return block.wave_sum(x); });
  }

  template <class Sum>
  MK_DEVICE void run(int row, int group, int index, int count, Sum sum) const {
    const int first = group * size;
    const float* values = in[row] + first;
    const Norm::Moments moments = norm.measure(values, size, index, count, sum);
    for (int i = index; i < size; i += count) {
      const float value = norm.apply(moments, values[i], i);
      out[row][first + i] = residual.first ? value + residual[row][first + i] : value;
    }
  }
};

// A thread for each two columns of a head: a pair to rotate, or two that pass as they are.
struct Rotate {
  static constexpr int kThreads = kRowwiseThreads;
  Lines in, out;
  const mk_row* rows;
  const float *cosines, *sines;
  int heads, head_size, pairs, first_axis_end, second_axis_end;
  bool interleaved;

  Rotate(const Workspace& work, const mk_op& op)
      : in(work.lines(op.a)),
        out(work.lines(op.out)),
        rows(work.rows),
        cosines(work.floats(op.weight)),
        sines(work.floats(op.bias)),
        heads(op.out.width / op.head_size),
        head_size(op.head_size),
        pairs(op.weight.columns),
        first_axis_end(op.axis_ends[0]),
        second_axis_end(op.axis_ends[1]),
        interleaved(op.flags & MK_INTERLEAVED) {}

  int blocks(int) const { return ceil_div(heads * ceil_div(head_size, 2), +kThreads); }

  template <class Block>
  MK_DEVICE void operator()(const Block& block, int number) const {
    const int each = ceil_div(head_size, 2), index = number * kThreads + block.thread();
    const int head = index / each, i = index % each;
    if (head >= heads) return;
    const float* from = in[block.y()] + head * head_size;
    float* to = out[block.y()] + head * head_size;
    if (i >= pairs) {
      to[2 * i] = from[2 * i];
      if (2 * i + 1 < head_size) to[2 * i + 1] = from[2 * i + 1];
      return;
    }
    const int axis = (i >= first_axis_end) + (i >= second_axis_end);
    const size_t angle = size_t(rows[block.y()].position[axis]) * pairs + i;
    const int first = interleaved ? 2 * i : i, second = interleaved ? first + 1 : i + pairs;
    const float x = from[first], y = from[second], cosine = cosines[angle], sine = sines[angle];
    to[first] = x * cosine - y * sine;
    to[second] = y * cosine + x * sine;
  }
};

// One launch for two operations, such as those on queries and on keys. The second may have no
// blocks.
template <class Part>
struct SideBySide {
  static constexpr int kThreads = Part::kThreads;
  struct Shared {};
  Part first, second;
  int first_blocks;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    // Two calls, since choosing between the arguments would put them in memory.
    if (block.x() < first_blocks) return first(block, block.x());
    second(block, block.x() - first_blocks);
  }
};

template <class Part>
void launch_side_by_side(const Workspace& work, const mk_op& op, const mk_op* beside) {
  const Part first(work, op), second(work, beside ? *beside : op);
  const int wave = work.device.wave(), blocks = first.blocks(wave);
  launch(work.device, {blocks + (beside ? second.blocks(wave) : 0), work.row_count},
         SideBySide<Part>{first, second, blocks});
}

// A thread for each four columns.
struct Columns {
  static constexpr int kThreads = kRowwiseThreads;
  struct Shared {};
  Lines a, b, out;  // for MK_HIDDEN_IN, `a` is what the rows bring
  const mk_row* rows;
  int kind, width, a_width, activation;
  float scale, cap;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    const int row = block.y(), first = 4 * (block.x() * kThreads + block.thread());
    if (first >= width) return;
    Pack<float> x{};
    if (kind == MK_HIDDEN_IN || kind == MK_CONCAT) {
      const float* start = a[kind == MK_CONCAT ? row : rows[row].hidden];
      MK_UNROLL for (int i = 0; i < 4; i++) {
        const int at = first + i;
        if (at < width) x[i] = at < a_width ? start[at] : b[row][at - a_width];
      }
    } else if (kind == MK_ADD || kind == MK_MULTIPLY) {
      x = load_view(a[row] + first);
      const Pack<float> y = load_view(b[row] + first);
      MK_UNROLL for (int i = 0; i < 4; i++) x[i] = kind == MK_ADD ? x[i] + y[i] : x[i] * y[i];
    } else {
      x = load_view(a[row] + first);
      MK_UNROLL for (int i = 0; i < 4; i++) {
        x[i] = kind == MK_SIGMOID ? sigmoid(x[i]) : scaled(activate(activation, x[i]), scale, cap);
      }
    }
    store(out[row] + first, x);
  }
};

// A thread moves one column of `each` lines, in order. So where one thread has all the lines, they
// may move up within their buffer: none is overwritten before it is read.
struct MoveLines {
  static constexpr int kThreads = kRowwiseThreads;
  struct Shared {};
  Lines from, to;
  const int32_t* lines;
  int width, each;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    const int column = block.x() * kThreads + block.thread();
    if (column >= width) return;
    for (int i = block.y() * each; i < (block.y() + 1) * each; i++) {
      to[i][column] = from[lines[i]][column];
    }
  }
};

}  // namespace

bool share_a_launch(const mk_op& op, const mk_op& next) {
  const auto reads = [](const mk_op& one, const mk_view& view) {
    return one.a.buffer == view.buffer || one.b.buffer == view.buffer;
  };
  return (op.kind == MK_NORM || op.kind == MK_ROTARY) && next.kind == op.kind &&
         op.out.buffer != next.out.buffer && !reads(next, op.out) && !reads(op, next.out);
}

void norm(const Workspace& work, const mk_op& op, const mk_op* beside) {
  launch_side_by_side<NormGroups>(work, op, beside);
}

void rotary(const Workspace& work, const mk_op& op, const mk_op* beside) {
  launch_side_by_side<Rotate>(work, op, beside);
}

void columnwise(const Workspace& work, const mk_op& op) {
  const int width = op.out.width;
  const bool brought = op.kind == MK_HIDDEN_IN;
  const bool two = op.kind == MK_ADD || op.kind == MK_MULTIPLY || op.kind == MK_CONCAT;
  const Lines a =
      brought ? Lines{const_cast<float*>(work.hidden_in), size_t(width)} : work.lines(op.a);
  launch(work.device, {ceil_div(width, 4 * Columns::kThreads), work.row_count},
         Columns{a, two ? work.lines(op.b) : Lines{}, work.lines(op.out), work.rows, op.kind, width,
                 brought ? width : op.a.width, op.activation, op.scale, op.cap});
}

void gather(const Device& device, Lines from, const int32_t* lines, int count, int width,
            Lines to) {
  launch(device, {ceil_div(width, MoveLines::kThreads), count},
         MoveLines{from, to, lines, width, 1});
}

void close_up(const Device& device, Lines buffer, const int32_t* lines, int count, int width) {
  launch(device, {ceil_div(width, MoveLines::kThreads)},
         MoveLines{buffer, buffer, lines, width, count});
}

}  // namespace mk::gpu
