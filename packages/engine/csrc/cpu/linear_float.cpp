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

// The same for the slices of cpu/groups.h that hold `depth` inputs from `first` on.
template <class Slice>
void dequantize(const Groups& groups, const char* panel, int first, int depth, float* out) {
  constexpr int kInputs = 4 * Slice::kQuads;
  for (int at = 0; at < depth; at += kInputs, out += kInputs * kPanel) {
    const char* header = panel + groups.header_at((first + at) / kInputs);
    const char* slice = panel + groups.slice_at((first + at) / kInputs);
    prefetch(slice + kAheadBytes, sizeof(Slice) + 2 * kLineBytes);
    for (int row = 0; row < kPanel; row += kLanes) {
      const Floats scales = groups.scales(header, row), zeros = groups.zeros<Slice>(header, row);
      MK_UNROLL for (int quad = 0; quad < Slice::kQuads; quad++) {
        const Words codes = quad_of<Words>(*reinterpret_cast<const Slice*>(slice), quad, row);
        MK_UNROLL for (int i = 0; i < 4; i++) {
          Floats code = to_floats(Ints(codes >> (8 * i) & 255u));
          store(out + (4 * quad + i) * kPanel + row, (code - zeros) * scales);
        }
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
  auto* spare = reinterpret_cast<float*>(scratch.spare);
  auto each_piece = [&](auto use) {
    for (int first = 0; first < matrix_.columns; first += kPieceInputs) {
      const int depth = std::min(kPieceInputs, matrix_.columns - first);
      use(Product{inputs_[first_row] + first, inputs_.stride, scratch.totals[0], kPanel, rows,
                  depth, first > 0},
          first);
    }
  };
  if (!matrix_.blocks) {
    return with_type(matrix_, data, [&](auto* panel) {
      each_piece(
          [&](const Product& piece, int first) { multiply_piece(piece, panel, first, spare); });
    });
  }
  const Groups groups(matrix_);
  each_piece([&](const Product& piece, int first) {
    with_slices(matrix_.type, groups, [&](auto* kind) {
      using Slice = std::decay_t<decltype(*kind)>;
      dequantize<Slice>(groups, static_cast<const char*>(data), first, piece.depth, spare);
    });
    multiply_panel(piece, spare);
  });
}

}  // namespace mk
