// Quantized weights times inputs rounded to int8.
//
// A total is one chain over the blocks, in order, of exact integer products times scales. So it is
// the same whether the panel is streamed for a few rows or unpacked in pieces for many.
#include "cpu/linear.h"

namespace mk {
namespace {

// A 4-bit block with its nibbles already apart and its scales widened.
struct UnpackedBlock {
  static constexpr int kQuads = Q4Block::kQuads, kZero = Q4Block::kZero;
  uint8_t codes[kQuads][kPanel][4];
  float scales[kPanel];
};

constexpr int kMaxPiece = 18;
static_assert(kMaxPiece * sizeof(UnpackedBlock) <= kSpareBytes);

template <int Tokens, bool Streamed, class Block>
MK_NOINLINE void int8_tile(const Block* weights, int blocks, const InputBlock* inputs,
                           size_t stride, float (*totals)[kPanel], Fetch fetch) {
  constexpr int kVectors = DotFor<Block>::kVectors, kRows = kVectors * kDotLanes;
  for (const Block* block = weights; block < weights + blocks; block++, inputs++) {
    if constexpr (!Streamed) {
      __builtin_prefetch(fetch.next, 0, 2);
      fetch.next += fetch.bytes;
    }
    alignas(kLineBytes) float widened[kPanel];
    const float* scales = widened;
    if constexpr (std::is_same_v<Block, UnpackedBlock>) {
      scales = block->scales;
    } else {
      MK_UNROLL for (int i = 0; i < kPanel; i += kLanes)
          store(widened + i, widen(block->scales + i));
    }
#pragma GCC unroll 1
    for (int row = 0; row < kPanel; row += kRows) {
      if constexpr (Streamed) {
        constexpr size_t kShare = sizeof(Block) / kPanel;
        prefetch(reinterpret_cast<const char*>(block) + kAheadBytes + row * kShare, kRows * kShare);
      }
      // Or gcc keeps copies of every broadcast input and every total on the stack.
      asm volatile("" : "+r"(inputs), "+r"(totals));
      DotInts dots[Tokens][kVectors];
      block_dots(*block, row, inputs, stride, dots);
      MK_UNROLL for (int t = 0; t < Tokens; t++) {
        auto scale = splat<DotFloats>(inputs[t * stride].scale);
        auto bias = splat<DotFloats>(inputs[t * stride].bias);
        MK_UNROLL for (int v = 0; v < kVectors; v++) {
          const int at = row + v * kDotLanes;
          auto dot = multiply_add(__builtin_convertvector(dots[t][v], DotFloats), scale, bias);
          store(totals[t] + at,
                multiply_add(dot, load<DotFloats>(scales + at), load<DotFloats>(totals[t] + at)));
        }
      }
    }
  }
}

// While it works through a piece of `blocks`, it fetches as much again from `next`.
template <bool Streamed, int Tokens = kDotTokens, class Block>
void int8_tiles(const Block* weights, int blocks, const InputBlock* inputs, size_t stride, int rows,
                float (*totals)[kPanel], Fetch fetch) {
  int row = 0;
  for (; row + Tokens <= rows; row += Tokens, fetch.next += blocks * fetch.bytes) {
    int8_tile<Tokens, Streamed>(weights, blocks, inputs + row * stride, stride, totals + row,
                                fetch);
  }
  if constexpr (Tokens > 1) {
    constexpr int kFewer = Tokens > 4 || !Streamed ? Tokens / 2 : Tokens - 1;
    if (row == rows) return;
    int8_tiles<Streamed, kFewer>(weights, blocks, inputs + row * stride, stride, rows - row,
                                 totals + row, fetch);
  }
}

const UnpackedBlock* prepare(const Q4Block* weights, int blocks, char* spare) {
  auto* unpacked = reinterpret_cast<UnpackedBlock*>(spare);
  for (int b = 0; b < blocks; b++) {
    MK_UNROLL for (int row = 0; row < kPanel; row += kDotLanes) {
      MK_UNROLL for (int quad = 0; quad < kQuads; quad++) {
        store(unpacked[b].codes[quad][row], quad_of<DotWords>(weights[b], quad, row));
      }
    }
    MK_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
      store(unpacked[b].scales + i, widen(weights[b].scales + i));
    }
  }
  return unpacked;
}

const Q8Block* prepare(const Q8Block* weights, int, char*) { return weights; }

}  // namespace

Int8Product::Int8Product(const Workspace& work, const mk_op& op)
    : inputs_(work.inputs.as<InputBlock>()),
      type_(op.weight.type),
      rows_(work.row_count()),
      blocks_(ceil_div(op.weight.columns, kBlock)),
      piece_(rows_ <= kStreamedRows ? blocks_ : ceil_div(blocks_, ceil_div(blocks_, kMaxPiece))) {}

void Int8Product::set_input(int row, const Normalised& values) const {
  const float zero = type_ == MK_Q4 ? Q4Block::kZero : kByteZero;
  for (int first = 0; first < blocks_; first += piece_) {
    round_inputs<kBlock>(values, first, std::min(blocks_, first + piece_), zero,
                         piece_inputs(first, row));
  }
}

void Int8Product::multiply(const void* panel, int first_row, int rows,
                           LinearScratch& scratch) const {
  for (int row = 0; row < rows; row++) {
    MK_UNROLL for (int i = 0; i < kPanel; i += kLanes) store(scratch.totals[row] + i, Floats{});
  }
  auto run = [&](auto* weights) {
    if (rows_ <= kStreamedRows) {
      return int8_tiles<true>(weights, blocks_, piece_inputs(0, first_row), piece_, rows,
                              scratch.totals, {});
    }
    for (int first = 0; first < blocks_; first += piece_) {
      const int blocks = std::min(piece_, blocks_ - first);
      const size_t step = ceil_div<size_t>(sizeof *weights, ceil_div(rows, kDotTokens));
      const Fetch fetch{reinterpret_cast<const char*>(weights + first + blocks),
                        std::min<size_t>(step, kLineBytes)};
      int8_tiles<false>(prepare(weights + first, blocks, scratch.spare), blocks,
                        piece_inputs(first, first_row), piece_, rows, scratch.totals, fetch);
    }
  };
  if (type_ == MK_Q4) return run(static_cast<const Q4Block*>(panel));
  run(static_cast<const Q8Block*>(panel));
}

}  // namespace mk
