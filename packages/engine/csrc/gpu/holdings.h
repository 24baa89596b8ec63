// The device memory that a plan needs, and the operations that own some of it.
#pragma once

#include "gpu/workspace.h"
#include "plan/checks.h"

namespace mk::gpu {

struct Holdings {
  enum Purpose { kToCount, kToRun };

  // The plan has been checked. To count, nothing is allocated and no weight is read.
  Holdings(const mk_plan& plan, const RowLimits& limits, const Device& device, Purpose purpose);

  int64_t bytes() const { return arena.bytes() + int64_t(upload_bytes); }

  Arena arena;
  Workspace work;
  std::unique_ptr<Linears> linears;
  std::unique_ptr<Attention> attention;
  std::unique_ptr<Sampler> sampler;

  size_t upload_bytes;  // for the session to allocate, since an upload may outgrow it

  // What a step sends back: the word `misfit`, its tokens, its hidden states and its logits.
  char* results;
  size_t result_bytes;
  int logit_lines;  // as many as fit there
};

}  // namespace mk::gpu
