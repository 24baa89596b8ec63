// How a matrix is laid out, the same for every runner. modelkiln/engine/packing.py writes it.
//
// A matrix is a run of panels of 32 output rows. Within a panel each 32-bit lane belongs to one
// row. A float panel is [input][32 rows]. A plain quantized panel is a run of blocks, each for 32
// inputs. Rows and inputs are padded with zeros.
//
// With other sizes of block, zero points or fp32 scales, a panel is a run of groups, padded to 64
// bytes. A group is the 16 to 256 inputs that share a scale, and holds, for the panel's 32 rows:
//
//   scales       fp16, or fp32 with MK_WIDE_SCALES
//   zero points  with MK_ZERO_POINTS; int8, less 128 for 8-bit codes
//   slices       codes as in a plain block, for 32 inputs each, or for 16 in a group of 16
//
// The last group ends with the last slice that holds an input.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runner_abi.h"

// For a function that both the host and a GPU's kernels call.
#if defined(__CUDACC__) || defined(__HIP__)
#define MK_ANYWHERE __attribute__((host)) __attribute__((device))
#else
#define MK_ANYWHERE
#endif

namespace mk {

constexpr int kLineBytes = 64;
constexpr int kPanel = 32;
constexpr int kBlock = 32;
constexpr int kQuads = kBlock / 4;  // a quad is four consecutive inputs
constexpr int kPage = MK_PAGE_SLOTS;
constexpr int kMaxWidth = 1 << 24;  // of a buffer, and so of a vocabulary
constexpr float kLog2E = 1.44269504f;
constexpr float kLargestHalf = 65504;

template <class T>
MK_ANYWHERE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
MK_ANYWHERE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// A line for each row of the step. Every line has a spare panel at its end, so a kernel may read
// a view, and write `out`, in whole panels.
struct Lines {
  float* first;
  size_t stride;
  MK_ANYWHERE float* operator[](size_t row) const { return first + row * stride; }
};

MK_ANYWHERE constexpr size_t stride_for(int width) { return round_up(width, kPanel) + kPanel; }

struct Half {
  uint16_t bits;
};

struct BFloat {
  uint16_t bits;
};

// A weight is (code - kZero) * scale. Line i has quad 2i in its low nibbles, 2i + 1 in its high.
struct Q4Block {
  static constexpr int kQuads = mk::kQuads, kZero = 8;
  uint8_t codes[kQuads / 2][kPanel][4];
  Half scales[kPanel];
};

struct Q8Block {
  static constexpr int kQuads = mk::kQuads, kZero = 128;
  uint8_t codes[kQuads][kPanel][4];
  Half scales[kPanel];
};

template <int Quads>
struct NibbleSlice {
  static constexpr int kQuads = Quads, kZero = 8, kZeroBase = 0;
  uint8_t codes[Quads / 2][kPanel][4];
};

template <int Quads>
struct ByteSlice {
  static constexpr int kQuads = Quads, kZero = 128, kZeroBase = 128;
  uint8_t codes[Quads][kPanel][4];
};

struct GroupLayout {
  explicit GroupLayout(const mk_tensor& matrix)
      : wide(matrix.blocks & MK_WIDE_SCALES),
        has_zeros(matrix.blocks & MK_ZERO_POINTS),
        size(matrix.blocks & MK_BLOCK_SIZE ? matrix.blocks & MK_BLOCK_SIZE : kBlock),
        slice_inputs(size < kBlock ? size : kBlock),
        slices_each(size / slice_inputs),
        slices(ceil_div(matrix.columns, slice_inputs)),
        slice_bytes(slice_inputs * kPanel / (matrix.type == MK_Q4 ? 2 : 1)),
        scale_bytes(kPanel * (wide ? 4 : 2)),
        header_bytes(scale_bytes + kPanel * has_zeros) {}

  // Where the group of a slice starts, and where the slice itself does.
  MK_ANYWHERE int64_t header_at(int slice) const {
    return int64_t{slice / slices_each} * (header_bytes + slices_each * slice_bytes);
  }
  MK_ANYWHERE int64_t slice_at(int slice) const {
    return header_at(slice) + header_bytes + slice % slices_each * slice_bytes;
  }

  int64_t panel_bytes() const {
    return round_up<int64_t>(slice_at(slices - 1) + slice_bytes, kLineBytes);
  }

  bool wide, has_zeros;
  int size, slice_inputs, slices_each, slices, slice_bytes, scale_bytes, header_bytes;
};

inline bool is_quantized(const mk_tensor& matrix) {
  return matrix.type == MK_Q4 || matrix.type == MK_Q8;
}

inline int panel_count(const mk_tensor& matrix) { return ceil_div(matrix.rows, kPanel); }

inline int64_t panel_bytes(const mk_tensor& matrix) {
  if (matrix.blocks) return GroupLayout(matrix).panel_bytes();
  int64_t blocks = ceil_div(matrix.columns, kBlock);
  if (matrix.type == MK_Q4) return blocks * sizeof(Q4Block);
  if (matrix.type == MK_Q8) return blocks * sizeof(Q8Block);
  return int64_t{matrix.columns} * kPanel * (matrix.type == MK_F32 ? 4 : 2);
}

inline int64_t matrix_bytes(const mk_tensor& matrix) {
  return panel_count(matrix) * panel_bytes(matrix);
}

}  // namespace mk
