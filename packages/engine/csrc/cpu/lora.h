// What the rows' adapters add to one linear: up * (down * input), before the linear's bias.
//
// It adds no barrier. The products with `down` are small pieces of work that the linear's own
// items claim before they start on a panel, and by the end of that panel they are nearly always
// done.
#pragma once

#include <atomic>

#include "cpu/norm.h"
#include "cpu/panels.h"
#include "cpu/workspace.h"

namespace mk {

class LowRank {
 public:
  // For operation `index` of the plan.
  LowRank(Workspace& work, size_t index, int columns);

  bool active() const { return !runs_.empty(); }

  // For each row, before the job starts.
  void set_input(int row, const Normalised& values) const;

  // An item calls both, around its own product with the panel.
  void begin(int panel);
  void add(int panel, int first_row, int rows, float (*totals)[kPanel]) const;

 private:
  void project(const AdapterPiece& piece) const;

  std::vector<AdapterRun>& runs_;
  std::vector<AdapterPiece>& pieces_;
  Lines inputs_{}, reduced_{};
  int columns_;
  alignas(128) std::atomic<int> claimed_{0};
  alignas(128) std::atomic<int> finished_{0};
};

}  // namespace mk
