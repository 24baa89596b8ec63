// Weights of any type times float inputs.
#include "cpu/float_tile.h"
#include "cpu/linear.h"

namespace mk {
namespace {

constexpr int kPieceInputs = 4 * kBlock;
static_assert(kPieceInputs * kPanel * sizeof(float) <= kSpareBytes);

// Writes the block as a float panel of 32 inputs. The product of a code and a half is exact.
template <class Block>
void dequantize(const Block& block, float* out) {
  prefetch(reinterpret_cast<const char*>(&block) + kAheadBytes, sizeof block);
  for (int row = 0; row < kPanel; row += kLanes) {
    const Floats scales = widen(block.scales + row), zero = scales * float(-Block::kZero);
    MK_UNROLL for (int quad = 0; quad < kQuads; quad++) {
      const Words codes = quad_of<Words>(block, quad, row);
      MK_UNROLL for (int i = 0; i < 4; i++) {
        Floats code = to_floats(Ints(codes >> (8 * i) & 255u));
        store(out + (4 * quad + i) * kPanel + row, multiply_add(code, scales, zero));
      }
    }
  }
}

template <class T>
void multiply_piece(const Product& product, const T* panel, int first, float* spare) {
  if constexpr (sizeof(T) <= sizeof(float)) {
    const T* piece = panel + size_t(first) * kPanel;
    multiply_stored_panel(product, piece, piece + kAheadBytes / sizeof(T), spare);
  } else {
    for (int at = 0; at < product.depth; at += kBlock) {
      dequantize(panel[(first + at) / kBlock], spare + at * kPanel);
    }
    multiply_panel(product, spare);
  }
}

}  // namespace

FloatProduct::FloatProduct(const Workspace& work, const mk_op& op)
    : matrix_(op.weight), inputs_{work.inputs.as<float>(), stride_for(op.a.width)} {}

void FloatProduct::multiply(const void* data, int first_row, int rows,
                            LinearScratch& scratch) const {
  with_type(matrix_, data, [&](auto* panel) {
    for (int first = 0; first < matrix_.columns; first += kPieceInputs) {
      const int depth = std::min(kPieceInputs, matrix_.columns - first);
      const Product product{inputs_[first_row] + first,
                            inputs_.stride,
                            scratch.totals[0],
                            kPanel,
                            rows,
                            depth,
                            first > 0};
      multiply_piece(product, panel, first, reinterpret_cast<float*>(scratch.spare));
    }
  });
}

}  // namespace mk
