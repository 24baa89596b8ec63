// Reading the quantized matrices whose blocks are not the plain ones of plan/layout.h.
#pragma once

#include <algorithm>

#include "cpu/storage.h"
#include "runner_abi.h"

namespace mk {

struct Groups : GroupLayout {
  using GroupLayout::GroupLayout;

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
