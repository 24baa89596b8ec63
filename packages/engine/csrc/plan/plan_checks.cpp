#include <algorithm>
#include <cmath>

#include "plan/checks.h"
#include "plan/failure.h"
#include "plan/layout.h"

namespace mk {
namespace {

constexpr int kMaxRows = 4096, kMaxThreads = 1024, kMaxOps = 1 << 20, kMaxBuffers = 4096;
constexpr int kMaxPages = INT32_MAX / kPage / 2;
constexpr int kMaxHeads = 4096;
constexpr double kMaxCacheBytes = 0x1p46;

bool within(int64_t value, int64_t least, int64_t most) { return value >= least && value <= most; }

bool has_output(const mk_op& op) { return op.kind != MK_SELECT && op.kind != MK_TAP; }

class PlanChecker {
 public:
  explicit PlanChecker(const mk_plan& plan)
      : plan_(plan), limits_{plan.max_rows, plan.page_count, plan.logits.width} {}

  RowLimits check() {
    require(within(plan_.max_rows, 1, kMaxRows), "the number of rows is out of range");
    require(within(plan_.threads, 1, kMaxThreads), "the number of threads is out of range");
    require(within(plan_.page_count, 1, kMaxPages), "the number of pages is out of range");
    require(within(plan_.op_count, 1, kMaxOps), "the number of operations is out of range");
    require(within(plan_.buffer_count, 1, kMaxBuffers), "the number of buffers is out of range");
    require(plan_.cache_type == MK_F32 || plan_.cache_type == MK_F16 || plan_.cache_type == MK_I8,
            "the cache's type is unknown");
    require(plan_.weight_bytes >= 0 && reinterpret_cast<uintptr_t>(plan_.weights) % kLineBytes == 0,
            "the weights are not aligned");
    for (int i = 0; i < plan_.buffer_count; i++) {
      require(within(plan_.buffer_widths[i], 1, kMaxWidth), "a buffer's width is out of range");
    }
    limits_.used_widths.resize(plan_.buffer_count);
    written_.resize(plan_.buffer_count);
    view(plan_.logits);
    require(plan_.logits.offset == 0, "the logits do not start a buffer");
    for (index_ = 0; index_ < plan_.op_count; index_++) {
      const mk_op& op = plan_.ops[index_];
      operation(op);
      if (has_output(op)) written_[op.out.buffer] = op.out.width;
    }
    index_ = MK_NONE;
    require(is_written(plan_.logits), "nothing has written the logits");
    return limits_;
  }

 private:
  void require(bool condition, const char* problem) const {
    if (condition) return;
    if (index_ == MK_NONE) fail(MK_INVALID, "in the plan, %s", problem);
    fail(MK_INVALID, "in operation %d of the plan, %s", index_, problem);
  }

  void view(const mk_view& view) {
    require(within(view.buffer, 0, plan_.buffer_count - 1), "a buffer does not exist");
    require(view.offset >= 0 && view.width > 0 &&
                int64_t{view.offset} + view.width <= plan_.buffer_widths[view.buffer],
            "a view lies outside its buffer");
    int& used = limits_.used_widths[view.buffer];
    used = std::max(used, view.offset + view.width);
  }

  // Otherwise it holds what an earlier step left, which may be of another request.
  bool is_written(const mk_view& view) const {
    return view.offset + view.width <= written_[view.buffer];
  }

  void input(const mk_op& op, const mk_view& in, int width) {
    view(in);
    require(!has_output(op) || in.buffer != op.out.buffer, "the output is also an input");
    require(in.width == width, "an input has the wrong width");
    require(is_written(in), "nothing has written an input");
  }

  void stored(const mk_tensor& tensor, int64_t (*bytes)(const mk_tensor&)) const {
    require(within(tensor.rows, 1, kMaxWidth) && within(tensor.columns, 1, kMaxWidth),
            "a tensor's shape is out of range");
    require(within(tensor.offset, 0, plan_.weight_bytes) && tensor.offset % kLineBytes == 0 &&
                round_up<int64_t>(bytes(tensor), kLineBytes) <= plan_.weight_bytes - tensor.offset,
            "a tensor lies outside the weights");
  }

  void matrix(const mk_tensor& tensor) const {
    require(within(tensor.type, MK_F32, MK_Q4), "a matrix's type is unknown");
    const int size = tensor.blocks & ~(MK_WIDE_SCALES | MK_ZERO_POINTS);
    require(
        !tensor.blocks || (is_quantized(tensor) && within(size, 16, 256) && !(size & (size - 1))),
        "a matrix's blocks are unknown");
    stored(tensor, matrix_bytes);
  }

  void floats(const mk_tensor& tensor, int rows, int columns) const {
    require(tensor.type == MK_F32 && tensor.rows == rows && tensor.columns == columns,
            "a tensor has the wrong type or shape");
    stored(tensor, [](const mk_tensor& t) { return int64_t{t.rows} * t.columns * 4; });
  }

  void heads(const mk_op& op, int width) const {
    require(within(op.head_size, 1, MK_MAX_HEAD_SIZE) && width % op.head_size == 0 &&
                width / op.head_size <= kMaxHeads,
            "the heads' size or number is out of range");
  }

  void brought(int& width, const mk_op& op) const {
    require(width == 0 || width == op.out.width, "two operations disagree on an input's width");
    width = op.out.width;
  }

  // An activation, a scale, a cap or a shift that the kind would pass over is refused.
  void settings(const mk_op& op) const {
    const bool maps = op.kind == MK_LINEAR || op.kind == MK_MAP;
    const bool caps = maps || op.kind == MK_ATTENTION, scales = caps || op.kind == MK_EMBED;
    require(within(op.activation, 0, maps ? MK_ACTIVATIONS - 1 : 0), "the activation is unknown");
    require(scales ? std::isfinite(op.scale) : op.scale == 1, "the scale is out of range");
    require(caps ? std::isfinite(op.cap * kLog2E) : op.cap == 0, "the cap is out of range");
    require(std::isfinite(op.epsilon) && op.epsilon >= 0, "the epsilon is out of range");
    if (!op.shift.rows) return;
    require((op.kind == MK_NORM || op.kind == MK_LINEAR) && op.norm.rows, "a shift has no norm");
    floats(op.shift, 1, op.norm.columns);
  }

  void table(const mk_op& op, int& rows) const {
    matrix(op.weight);
    require(op.out.width == op.weight.columns, "the output has the wrong width");
    rows = std::min(rows, op.weight.rows);
  }

  void operation(const mk_op& op) {
    require(within(op.kind, 0, MK_OP_KINDS - 1), "the kind is unknown");
    const int flags = op.kind == MK_LINEAR   ? MK_GATED | MK_INT8_INPUT
                      : op.kind == MK_ROTARY ? MK_INTERLEAVED
                                             : 0;
    require((op.flags & ~flags) == 0, "a flag is unknown");
    settings(op);
    if (has_output(op)) {
      view(op.out);
      require(op.out.offset == 0, "the output does not start a buffer");
    }
    switch (op.kind) {
      case MK_EMBED:
        table(op, limits_.tokens);
        return brought(limits_.embedding_width, op);
      case MK_POSITION:
        return table(op, limits_.positions);
      case MK_HIDDEN_IN:
        return brought(limits_.hidden_in_width, op);
      case MK_NORM:
        input(op, op.a, op.out.width);
        floats(op.norm, 1, op.norm.columns);
        if (op.b.buffer != MK_NONE) input(op, op.b, op.out.width);
        return require(op.out.width % op.norm.columns == 0, "the groups do not fill the input");
      case MK_LINEAR:
        return linear(op);
      case MK_ROTARY:
        return rotary(op);
      case MK_ATTENTION:
        return attention(op);
      case MK_CONCAT:
        input(op, op.a, op.a.width);
        return input(op, op.b, op.out.width - op.a.width);
      case MK_TOP_K:
        input(op, op.a, op.a.width);
        return require(
            op.out.width % 2 == 0 && op.out.width / 2 <= std::min<int>(MK_MAX_TOP_K, op.a.width),
            "the number of values to keep is out of range");
      case MK_SELECT:
        selected_ = true;
        return;
      case MK_TAP:
        input(op, op.a, op.a.width);
        limits_.hidden_out_width += op.a.width;
        return;
      default:
        input(op, op.a, op.out.width);
        if (op.kind == MK_ADD || op.kind == MK_MULTIPLY) input(op, op.b, op.out.width);
    }
  }

  void linear(const mk_op& op) {
    matrix(op.weight);
    input(op, op.a, op.weight.columns);
    const int rows = op.flags & MK_GATED ? 2 * round_up(op.out.width, kPanel / 2) : op.out.width;
    require(op.weight.rows == rows, "the output has the wrong width");
    require(!(op.flags & MK_INT8_INPUT) || is_quantized(op.weight),
            "int8 inputs meet float weights");
    if (op.norm.rows) floats(op.norm, 1, op.a.width);
    if (op.bias.rows) floats(op.bias, 1, round_up(rows, kPanel));
    if (op.b.buffer != MK_NONE) input(op, op.b, op.out.width);
  }

  void rotary(const mk_op& op) {
    input(op, op.a, op.out.width);
    heads(op, op.a.width);
    const int pairs = op.weight.columns;
    floats(op.weight, op.weight.rows, pairs);
    floats(op.bias, op.weight.rows, pairs);
    require(2 * pairs <= op.head_size, "the tables are wider than a head");
    require(within(op.axis_ends[0], 0, pairs) && within(op.axis_ends[1], op.axis_ends[0], pairs),
            "the axes are out of range");
    limits_.positions = std::min(limits_.positions, op.weight.rows);
  }

  void attention(const mk_op& op) {
    require(!selected_, "attention follows the selection of rows");
    input(op, op.a, op.out.width);
    input(op, op.b, op.c.width);
    input(op, op.c, op.b.width);
    heads(op, op.a.width);
    heads(op, op.b.width);
    require(op.a.width % op.b.width == 0, "the query heads do not share the key heads evenly");
    require(op.window >= 0, "the window is out of range");
  }

  const mk_plan& plan_;
  RowLimits limits_;
  std::vector<int> written_;  // for each buffer, the width of its last output
  int index_ = MK_NONE;
  bool selected_ = false;
};

}  // namespace

RowLimits check_plan(const mk_plan& plan) { return PlanChecker(plan).check(); }

void check_cache_size(int pages, size_t page_bytes) {
  if (double(page_bytes) * pages > kMaxCacheBytes) {
    fail(MK_NO_MEMORY, "a cache of %d pages of %zu bytes is too big", pages, page_bytes);
  }
}

void check_threads(int threads) {
  if (!within(threads, 1, kMaxThreads)) fail(MK_INVALID, "%d threads is out of range", threads);
}

}  // namespace mk
