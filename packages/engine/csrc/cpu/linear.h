// The kinds of arithmetic behind a linear. Each multiplies one panel by a group of rows.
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

// Up to this many rows stream the panel in one piece.
constexpr int kStreamedRows = 2 * kDotTokens;

// Memory to fetch while a tile computes: `bytes` more for each block.
struct Fetch {
  const char* next;
  size_t bytes;
};

// Rounds the inputs of the blocks from `first` to `end`, for weights whose zero point is `zero`.
template <int Size>
void round_inputs(const Normalised& values, int first, int end, float zero, InputBlock* out) {
  constexpr int kVectors = Size / kLanes;
  for (int block = first; block < end; block++, out++) {
    Floats x[kVectors], largest = {}, sum = {};
    MK_UNROLL for (int v = 0; v < kVectors; v++) {
      x[v] = values.at(block * Size + v * kLanes);
      largest = max(largest, abs(x[v]));
    }
    const Int8Scale scale(max_of(largest));
    MK_UNROLL for (int v = 0; v < kVectors; v++) {
      Floats codes = round_to_whole(x[v] * scale.inverse);
      narrow(out->values + v * kLanes, codes);
      sum += codes;
    }
    out->scale = scale.step;
    out->bias = -zero * sum_of(sum) * scale.step;
  }
}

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

// The same for the matrices of cpu/groups.h, with a slice in the place of a block.
class GroupProduct {
 public:
  GroupProduct(const Workspace& work, const mk_op& op);
  void set_input(int row, const Normalised& values) const;
  void multiply(const void* panel, int first_row, int rows, LinearScratch& scratch) const;

 private:
  InputBlock* piece_inputs(int slice, int row) const {
    return inputs_ + size_t(slice) * rows_ + size_t(row) * piece_;
  }

  Groups groups_;
  InputBlock* inputs_;
  int type_, rows_, piece_;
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
