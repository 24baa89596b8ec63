// A plan with its memory and threads, ready to run steps.
#pragma once

#include <sys/types.h>

#include "cpu/workspace.h"
#include "plan/checks.h"

namespace mk {

class Session {
 public:
  explicit Session(const mk_plan& plan);
  ~Session();

  void step(const mk_step& step);
  void copy_slots(const int32_t* pairs, int64_t count) const;
  void release_pages(int first_page) const;

 private:
  void run(size_t index, int& layer, int64_t& tapped);
  void select(size_t index);
  void copy_out(int want, const mk_view& view, float* out, int64_t stride) const;
  void sample_rows() const;
  bool leave_pool_if_forked();

  const RowLimits limits_;
  const std::vector<mk_op> ops_;
  const mk_view logits_;
  const int threads_;
  std::vector<Upcoming> next_weights_;  // for each operation, those of the first linear after it
  Cache cache_;
  Memory buffers_;
  Workspace work_;
  pid_t process_;
};

}  // namespace mk
