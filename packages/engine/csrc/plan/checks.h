// Everything that a runner is handed is checked here, so that the kernels need check nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runner_abi.h"

namespace mk {

// What a plan asks of the rows of a step.
struct RowLimits {
  int max_rows, pages, logits_width;
  int tokens = INT32_MAX, positions = INT32_MAX;
  int embedding_width = 0, hidden_in_width = 0;
  int64_t hidden_out_width = 0;
  // How far the views of each buffer reach. A buffer need have no more, whatever the plan declares.
  std::vector<int> used_widths = {};
};

// Each throws a Failure that names the first thing wrong.
RowLimits check_plan(const mk_plan& plan);
void check_cache_size(int pages, size_t page_bytes);
void check_threads(int threads);
void check_step(const RowLimits& limits, const mk_step& step);
void check_slot_pairs(const RowLimits& limits, const int32_t* pairs, int64_t count);
void check_first_page(const RowLimits& limits, int page);

// After check_step. Returns whether any row has an adapter.
bool check_adapters(const std::vector<mk_op>& ops, const mk_step& step);

// What only running a step shows: a token of MK_NONE, or a key or value that the cache cannot hold.
void check_tokens(const int32_t* tokens, size_t count);
[[noreturn]] void fail_for_misfit(bool in_fp16);

// Whether MK_SELECT keeps a row, when the operations after it can give `wants`.
inline bool goes_on(const mk_row& row, int wants) {
  return row.wants & wants || row.sampler != MK_NONE;
}

}  // namespace mk
