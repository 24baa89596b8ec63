// Everything that a runner is handed is checked here, so that the kernels need check nothing.
#pragma once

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
};

// Each throws a Failure that names the first thing wrong.
RowLimits check_plan(const mk_plan& plan);
void check_step(const RowLimits& limits, const mk_step& step);
void check_slot(const RowLimits& limits, int slot);

// After check_step. Returns whether any row has an adapter.
bool check_adapters(const std::vector<mk_op>& ops, const mk_step& step);

}  // namespace mk
