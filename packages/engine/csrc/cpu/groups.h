// Quantized matrices whose blocks are not the plain ones of cpu/panels.h.
//
// A group is the inputs that share a scale: 16 to 256 of them. A panel is a run of groups, padded
// to 64 bytes. Each group holds, for the panel's 32 rows:
//
//   scales       fp16, or fp32 with MK_WIDE_SCALES
//   zero points  with MK_ZERO_POINTS; int8, less 128 for 8-bit codes
//   slices       codes as in a plain block, for 32 inputs each, or for 16 in a group of 16
//
// The last group ends with the last slice that holds an input.
#pragma once

#include <algorithm>

#include "cpu/storage.h"
#include "runner_abi.h"

namespace mk {

constexpr int kPanel = 32;
constexpr int kBlock = 32;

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

struct Groups {
  explicit Groups(const mk_tensor& matrix)
      : wide(matrix.blocks & MK_WIDE_SCALES),
        has_zeros(matrix.blocks & MK_ZERO_POINTS),
        size(matrix.blocks & MK_BLOCK_SIZE ? matrix.blocks & MK_BLOCK_SIZE : kBlock),
        slice_inputs(std::min(size, kBlock)),
        slices_each(size / slice_inputs),
        slices(ceil_div(matrix.columns, slice_inputs)),
        slice_bytes(slice_inputs * kPanel / (matrix.type == MK_Q4 ? 2 : 1)),
        scale_bytes(kPanel * (wide ? 4 : 2)),
        header_bytes(scale_bytes + kPanel * has_zeros) {}

  // Where the group of a slice starts, and where the slice itself does.
  int64_t header_at(int slice) const {
    return int64_t{slice / slices_each} * (header_bytes + slices_each * slice_bytes);
  }
  int64_t slice_at(int slice) const {
    return header_at(slice) + header_bytes + slice % slices_each * slice_bytes;
  }

  int64_t panel_bytes() const {
    return round_up<int64_t>(slice_at(slices - 1) + slice_bytes, kLineBytes);
  }

  // Of the rows from `row` on.
  MK_INLINE Floats scales(const char* header, int row) const {
    return wide ? load(header + 4 * row) : widen(reinterpret_cast<const Half*>(header) + row);
  }
  MK_INLINE Floats stored_zeros(const char* header, int row) const {
    return widen(reinterpret_cast<const int8_t*>(header + scale_bytes) + row);
  }
  template <class Slice>
  MK_INLINE Floats zeros(const char* header, int row) const {
    return has_zeros ? stored_zeros(header, row) + float(Slice::kZeroBase) : splat(Slice::kZero);
  }

  bool wide, has_zeros;
  int size, slice_inputs, slices_each, slices, slice_bytes, scale_bytes, header_bytes;
};

// Calls `use` with a null pointer to the matrix's kind of slice.
template <class Use>
MK_INLINE void with_slices(int type, const Groups& groups, Use use) {
  const bool narrow = groups.slice_inputs < kBlock;
  if (type == MK_Q4) {
    if (narrow) return use(static_cast<const NibbleSlice<4>*>(nullptr));
    return use(static_cast<const NibbleSlice<8>*>(nullptr));
  }
  if (narrow) return use(static_cast<const ByteSlice<4>*>(nullptr));
  use(static_cast<const ByteSlice<8>*>(nullptr));
}

}  // namespace mk
