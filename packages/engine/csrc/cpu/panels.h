// How a matrix is laid out, the same on every tier. modelkiln/engine/packing.py writes it.
//
// A matrix is a run of panels of 32 output rows. Within a panel each 32-bit lane belongs to one
// row, so no kernel ever sums across lanes. A float panel is [input][32 rows]. A quantized panel
// is a run of blocks, each for 32 inputs. Rows and inputs are padded with zeros.
// cpu/groups.h has the layout for other sizes of block, zero points and fp32 scales.
#pragma once

#include "cpu/groups.h"

namespace mk {

constexpr int kQuads = kBlock / 4;  // a quad is four consecutive inputs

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

// One quad of the rows from `row` on, a code in each byte.
template <class Vector, class Block>
MK_INLINE Vector quad_of(const Block& block, int quad, int row) {
  if constexpr (sizeof block.codes == Block::kQuads * kPanel * 4) {
    return load<Vector>(block.codes[quad][row]);
  } else {
    return (load<Vector>(block.codes[quad / 2][row]) >> (quad % 2 * 4)) & 0x0f0f0f0fu;
  }
}

inline bool is_quantized(const mk_tensor& matrix) {
  return matrix.type == MK_Q4 || matrix.type == MK_Q8;
}

inline int panel_count(const mk_tensor& matrix) { return ceil_div(matrix.rows, kPanel); }

inline int64_t panel_bytes(const mk_tensor& matrix) {
  if (matrix.blocks) return Groups(matrix).panel_bytes();
  int64_t blocks = ceil_div(matrix.columns, kBlock);
  if (matrix.type == MK_Q4) return blocks * sizeof(Q4Block);
  if (matrix.type == MK_Q8) return blocks * sizeof(Q8Block);
  return int64_t{matrix.columns} * kPanel * (matrix.type == MK_F32 ? 4 : 2);
}

inline int64_t matrix_bytes(const mk_tensor& matrix) {
  return panel_count(matrix) * panel_bytes(matrix);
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
