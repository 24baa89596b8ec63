// Reading the panels of plan/layout.h. Each lane belongs to one row, so no kernel sums across
// lanes.
#pragma once

#include "cpu/groups.h"

namespace mk {

// One quad of the rows from `row` on, a code in each byte.
template <class Vector, class Block>
MK_INLINE Vector quad_of(const Block& block, int quad, int row) {
  if constexpr (sizeof block.codes == Block::kQuads * kPanel * 4) {
    return load<Vector>(block.codes[quad][row]);
  } else {
    return (load<Vector>(block.codes[quad / 2][row]) >> (quad % 2 * 4)) & 0x0f0f0f0fu;
  }
}

// Calls `use` with `data` as a pointer to the matrix's element or plain block type.
template <class Use>
MK_INLINE void with_type(const mk_tensor& matrix, const void* data, Use use) {
  switch (matrix.type) {
    case MK_Q4:
      return use(static_cast<const Q4Block*>(data));
    case MK_Q8:
      return use(static_cast<const Q8Block*>(data));
    case MK_F16:
      return use(static_cast<const Half*>(data));
    case MK_BF16:
      return use(static_cast<const BFloat*>(data));
    default:
      return use(static_cast<const float*>(data));
  }
}

}  // namespace mk
