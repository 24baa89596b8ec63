// The two kinds of arithmetic behind a linear. Each multiplies one panel by a group of rows.
#pragma once

#include "cpu/dot.h"
#include "cpu/norm.h"
#include "cpu/workspace.h"

namespace mk {

// Rows that share one pass over a panel. Their inputs and totals stay in the second-level cache.
constexpr int kGroupRows = 128;

// How far a kernel that streams weights fetches ahead of itself.
constexpr size_t kAheadBytes = 2048;

// A piece of a panel, in the form that is quickest to use many times. It fits the first-level
// cache.
constexpr size_t kSpareBytes = 24 << 10;

struct LinearScratch {
  alignas(kLineBytes) float totals[kGroupRows][kPanel];
  alignas(kLineBytes) char spare[kSpareBytes];
};

class Int8Product {
 public:
  Int8Product(const Workspace& work, const mk_op& op);
  void set_input(int row, const Normalised& values) const;
  void multiply(const void* panel, int first_row, int rows, LinearScratch& scratch) const;

 private:
  // Inputs are [piece][row][block of the piece], which is the order that a panel reads them in.
  InputBlock* piece_inputs(int block, int row) const {
    return inputs_ + size_t(block) * rows_ + size_t(row) * piece_;
  }

  InputBlock* inputs_;
  int type_, rows_, blocks_, piece_;
};

class FloatProduct {
 public:
  FloatProduct(const Workspace& work, const mk_op& op);
  void set_input(int row, const Normalised& values) const { values.write(inputs_[row]); }
  void multiply(const void* panel, int first_row, int rows, LinearScratch& scratch) const;

 private:
  const mk_tensor& matrix_;
  Lines inputs_;
};

}  // namespace mk
