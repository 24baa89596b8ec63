#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "plan/checks.h"
#include "plan/failure.h"
#include "plan/layout.h"

namespace mk {
namespace {

void check_index(const char* what, int64_t value, int64_t end) {
  if (value >= 0 && value < end) return;
  fail(MK_INVALID, "%s is %" PRId64 ", but must be at least 0 and below %" PRId64, what, value,
       end);
}

void check_slot(const RowLimits& limits, int slot) {
  check_index("a slot", slot, int64_t{limits.pages} * kPage);
}

const int32_t* indices(const mk_step& step, const char* what, int64_t first, int64_t count) {
  if (count == 0) return nullptr;
  if (first < 0 || count < 0 || first + count > step.index_count) {
    fail(MK_INVALID, "%s lies outside the step's %" PRId64 " indices", what, step.index_count);
  }
  return step.indices + first;
}

void check_room(const char* what, int64_t needed, int64_t size) {
  if (needed <= size) return;
  fail(MK_INVALID, "%s have room for %" PRId64 " values, not %" PRId64, what, size, needed);
}

void check_sampler(const RowLimits& limits, const mk_step& step, const mk_sampler& s) {
  const float all = s.temperature + s.repetition_penalty + s.presence_penalty + s.frequency_penalty;
  if (!(std::isfinite(all) && s.temperature >= 0 && s.top_k >= 0 && s.top_p >= 0 && s.top_p <= 1 &&
        s.min_p >= 0 && s.min_p <= 1 && s.repetition_penalty > 0)) {
    fail(MK_INVALID, "a sampler's setting is out of range");
  }
  const int32_t* seen = indices(step, "a list of seen tokens", s.seen, 2 * int64_t{s.seen_count});
  for (int i = 0; i < s.seen_count; i++) {
    check_index("a seen token", seen[2 * i], limits.logits_width);
    check_index("a seen token's count", seen[2 * i + 1], INT32_MAX);
  }
}

// `checked` counts the pages of this row's table that earlier rows have vouched for.
void check_attention(const RowLimits& limits, const mk_step& step, const mk_row& row,
                     int& checked) {
  check_slot(limits, row.slot);
  check_index("a context's length", row.context, int64_t{limits.pages} * kPage + 1);
  check_index("a number of ancestors", row.ancestor_count, MK_MAX_ANCESTORS + 1);
  const int page_count = ceil_div(row.context, kPage);
  const int32_t* pages = indices(step, "a page table", row.pages, page_count);
  for (; checked < page_count; checked++) check_index("a page", pages[checked], limits.pages);
  const int32_t* ancestors =
      indices(step, "a list of ancestors", row.ancestors, row.ancestor_count);
  for (int i = 0; i < row.ancestor_count; i++) check_slot(limits, ancestors[i]);
  const int last = row.ancestor_count ? ancestors[row.ancestor_count - 1]
                   : row.context      ? pages[page_count - 1] * kPage + (row.context - 1) % kPage
                                      : MK_NONE;
  if (last != row.slot) fail(MK_INVALID, "a row's slot is not the last that it attends to");
}

void check_inputs(const RowLimits& limits, const mk_step& step, const mk_row& row) {
  if (limits.embedding_width && row.token == MK_NONE) {
    check_index("an embedding's line", row.embedding,
                step.embeddings_size / limits.embedding_width);
  } else if (row.embedding != MK_NONE) {
    fail(MK_INVALID, "a row brings an embedding that would not be used");
  } else if (limits.embedding_width) {
    check_index("a token", row.token, limits.tokens);
  }
  if (limits.hidden_in_width) {
    check_index("a hidden state's line", row.hidden, step.hidden_in_size / limits.hidden_in_width);
  } else if (row.hidden != MK_NONE) {
    fail(MK_INVALID, "a row brings hidden states, but the plan takes none");
  }
  for (int position : row.position) check_index("a position", position, limits.positions);
}

bool fits(const mk_op& op, const mk_lora& lora, const mk_adapter& adapter) {
  if (op.kind != MK_LINEAR || (lora.type != MK_F32 && lora.type != MK_F16) || lora.rank < 0 ||
      lora.rank > MK_MAX_LORA_RANK || lora.rank % MK_LORA_RANKS || lora.depth < 1 ||
      lora.depth > lora.rank || !std::isfinite(lora.scale)) {
    return false;
  }
  auto holds = [&](int64_t offset, int64_t bytes) {
    return offset >= 0 && offset % kLineBytes == 0 && offset <= adapter.bytes - bytes;
  };
  const int64_t size = lora.type == MK_F16 ? 2 : 4, rows = round_up(op.weight.rows, kPanel);
  const int64_t strips = rows / MK_LORA_STRIP;
  if (!holds(lora.down, size * lora.rank * round_up<int>(op.a.width, MK_LORA_STRIP)) ||
      !holds(lora.up, size * rows * lora.depth) || !holds(lora.starts, 4 * strips) ||
      (lora.gains != MK_NONE && !holds(lora.gains, 4 * rows))) {
    return false;
  }
  const auto* starts = static_cast<const int32_t*>(adapter.data) + lora.starts / 4;
  int outside = 0;
  for (int64_t i = 0; i < strips; i++) {
    outside |= (starts[i] < MK_NONE) | (starts[i] > lora.rank - lora.depth);
  }
  return !outside;
}

void check_adapter(const std::vector<mk_op>& ops, const mk_step& step, int number) {
  if (number < 0 || number >= step.adapter_count || !step.adapters[number].data) {
    fail(MK_INVALID, "there is no adapter %d", number);
  }
  const mk_adapter& adapter = step.adapters[number];
  if (reinterpret_cast<uintptr_t>(adapter.data) % alignof(mk_lora) ||
      adapter.bytes < int64_t(ops.size() * sizeof(mk_lora))) {
    fail(MK_INVALID, "adapter %d is misaligned or cut short", number);
  }
  for (size_t i = 0; i < ops.size(); i++) {
    const mk_lora& lora = static_cast<const mk_lora*>(adapter.data)[i];
    if (lora.rank && !fits(ops[i], lora, adapter)) {
      fail(MK_INVALID, "adapter %d does not fit operation %zu", number, i);
    }
  }
}

}  // namespace

bool check_adapters(const std::vector<mk_op>& ops, const mk_step& step) {
  std::vector<int> checked;
  for (int i = 0; i < step.row_count; i++) {
    const int number = step.rows[i].adapter;
    if (number == MK_NONE || std::count(checked.begin(), checked.end(), number)) continue;
    check_adapter(ops, step, number);
    checked.push_back(number);
  }
  return !checked.empty();
}

void check_slot_pairs(const RowLimits& limits, const int32_t* pairs, int64_t count) {
  for (int64_t i = 0; i < 2 * count; i++) check_slot(limits, pairs[i]);
}

void check_first_page(const RowLimits& limits, int page) {
  if (page < 0 || page > limits.pages) fail(MK_INVALID, "there is no page %d", page);
}

void check_tokens(const int32_t* tokens, size_t count) {
  if (std::count(tokens, tokens + count, MK_NONE)) fail(MK_NOT_FINITE, "the logits are not finite");
}

void fail_for_misfit(bool in_fp16) {
  fail(MK_NOT_FINITE, "a key or value is not finite%s", in_fp16 ? " in fp16" : "");
}

void check_step(const RowLimits& limits, const mk_step& step) {
  check_index("the number of rows", step.row_count, limits.max_rows + 1);
  int64_t logits = 0, hidden = 0, tokens = 0;
  for (int i = 0, checked = 0; i < step.row_count; i++) {
    const mk_row& row = step.rows[i];
    if (i > 0 && row.pages != step.rows[i - 1].pages) checked = 0;
    check_inputs(limits, step, row);
    check_attention(limits, step, row, checked);
    check_index("what a row wants", row.wants, (MK_WANT_LOGITS | MK_WANT_HIDDEN) + 1);
    logits += bool(row.wants & MK_WANT_LOGITS);
    hidden += bool(row.wants & MK_WANT_HIDDEN);
    if (row.sampler == MK_NONE) continue;
    check_index("a sampler", row.sampler, step.sampler_count);
    check_sampler(limits, step, step.samplers[row.sampler]);
    tokens++;
  }
  if (hidden && !limits.hidden_out_width) fail(MK_INVALID, "the plan taps no hidden states");
  check_room("the logits", logits * limits.logits_width, step.logits_size);
  check_room("the hidden states", hidden * limits.hidden_out_width, step.hidden_out_size);
  check_room("the tokens", tokens, step.tokens_size);
}

}  // namespace mk
