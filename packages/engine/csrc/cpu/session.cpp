#include "cpu/session.h"

#include <unistd.h>

#include "plan/stopwatch.h"

namespace mk {

Session::Session(const mk_plan& plan)
    : limits_(check_plan(plan)),
      ops_(plan.ops, plan.ops + plan.op_count),
      logits_(plan.logits),
      threads_(plan.threads),
      next_weights_(ops_.size()),
      cache_(plan),
      process_(getpid()) {
  work_.weights = static_cast<const char*>(plan.weights);
  auto bytes_for = [&](int width) { return stride_for(width) * plan.max_rows * sizeof(float); };
  size_t bytes = 0;
  for (int width : limits_.used_widths) bytes += bytes_for(width) + kGapBytes;
  buffers_ = Memory(bytes);
  char* next = buffers_.as();
  for (int width : limits_.used_widths) {
    buffers_.forbid(next, kGapBytes);
    work_.buffers.push_back({reinterpret_cast<float*>(next + kGapBytes), stride_for(width)});
    next += kGapBytes + bytes_for(width);
  }

  int widest_input = 1;
  Upcoming upcoming;
  for (size_t i = ops_.size(); i-- > 0;) {
    next_weights_[i] = upcoming;
    if (ops_[i].kind != MK_LINEAR) continue;
    upcoming = {work_.weights + ops_[i].weight.offset, size_t(matrix_bytes(ops_[i].weight))};
    widest_input = std::max(widest_input, ops_[i].a.width);
  }
  work_.inputs = Memory(bytes_for(widest_input));
  work_.partials = Memory(kPartialsBytes);
  work_.ranking = Memory(stride_for(logits_.width) * threads_ * sizeof(float));
  work_.scratches = Memory(Workspace::kScratchBytes * threads_);
  for (int thread = 0; thread < threads_; thread++) {
    work_.scratches.forbid(work_.scratches.as() + thread * Workspace::kScratchBytes, kGapBytes);
  }
  work_.pool = std::make_unique<Pool>(threads_);
}

Session::~Session() { leave_pool_if_forked(); }

// A forked child has none of the pool's threads, and its locks may be held for ever.
bool Session::leave_pool_if_forked() {
  const pid_t process = getpid();
  if (std::exchange(process_, process) == process) return false;
  static_cast<void>(work_.pool.release());
  return true;
}

void Session::step(const mk_step& step) {
  check_step(limits_, step);
  work_.adapted = check_adapters(ops_, step);
  if (leave_pool_if_forked() || !work_.pool) work_.pool = std::make_unique<Pool>(threads_);
  FlushSubnormals flush;
  const Pool::Turn turn(*work_.pool);
  work_.step = &step;
  work_.rows.clear();
  for (int i = 0; i < step.row_count; i++) work_.rows.push_back(step.rows + i);

  Stopwatch stopwatch(step.seconds);
  int layer = 0;
  int64_t tapped = 0;
  for (size_t i = 0; i < ops_.size() && !work_.rows.empty(); i++) {
    run(i, layer, tapped);
    stopwatch.lap(i);
  }
  copy_out(MK_WANT_LOGITS, logits_, step.logits, logits_.width);
  sample_rows();
  stopwatch.lap(ops_.size());
}

void Session::run(size_t index, int& layer, int64_t& tapped) {
  const mk_op& op = ops_[index];
  switch (op.kind) {
    case MK_EMBED:
      return embed(work_, op);
    case MK_POSITION:
      return position(work_, op);
    case MK_HIDDEN_IN:
      return hidden_in(work_, op);
    case MK_NORM:
      return norm(work_, op);
    case MK_LINEAR:
      return linear(work_, op, index, next_weights_[index]);
    case MK_MAP:
      return map(work_, op);
    case MK_CONCAT:
      return concat(work_, op);
    case MK_TOP_K:
      return top_k(work_, op);
    case MK_ROTARY:
      return rotary(work_, op);
    case MK_ATTENTION:
      return attention(work_, op, cache_, layer++);
    case MK_SELECT:
      return select(index);
    case MK_TAP:
      if (work_.step->hidden_out) {
        copy_out(MK_WANT_HIDDEN, op.a, work_.step->hidden_out + tapped, limits_.hidden_out_width);
      }
      tapped += op.a.width;
      return;
    default:
      return elementwise(work_, op);
  }
}

void Session::select(size_t index) {
  const bool taps = std::any_of(ops_.begin() + index, ops_.end(),
                                [](const mk_op& op) { return op.kind == MK_TAP; });
  const int to_come = MK_WANT_LOGITS | (taps ? MK_WANT_HIDDEN : 0);
  int kept = 0;
  for (int row = 0; row < work_.row_count(); row++) {
    if (!goes_on(*work_.rows[row], to_come)) continue;
    for (const Lines& buffer : work_.buffers) {
      if (kept < row) std::memcpy(buffer[kept], buffer[row], buffer.stride * sizeof(float));
    }
    work_.rows[kept++] = work_.rows[row];
  }
  work_.rows.resize(kept);
}

void Session::copy_out(int want, const mk_view& view, float* out, int64_t stride) const {
  for (int row = 0, line = 0; row < work_.row_count(); row++) {
    if (!(work_.rows[row]->wants & want)) continue;
    std::memcpy(out + line++ * stride, work_.lines(view)[row], view.width * sizeof(float));
  }
}

void Session::sample_rows() const {
  std::vector<int> rows;
  for (int row = 0; row < work_.row_count(); row++) {
    if (work_.rows[row]->sampler != MK_NONE) rows.push_back(row);
  }
  const mk_step& step = *work_.step;
  work_.pool->run(int(rows.size()), [&](int item, int thread) {
    const mk_sampler& sampler = step.samplers[work_.rows[rows[item]]->sampler];
    float* logits = work_.lines(logits_)[rows[item]];
    step.tokens[item] = sample(work_, sampler, logits, logits_.width, thread);
  });
  check_tokens(step.tokens, rows.size());
}

void Session::release_pages(int first_page) const {
  check_first_page(limits_, first_page);
  cache_.release_pages(first_page);
}

void Session::copy_slots(const int32_t* pairs, int64_t count) const {
  check_slot_pairs(limits_, pairs, count);
  for (int64_t i = 0; i < count; i++) cache_.copy_slot(pairs[2 * i], pairs[2 * i + 1]);
}

}  // namespace mk
