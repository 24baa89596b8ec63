// The matrices of cpu/groups.h times inputs rounded to int8.
//
// As with plain blocks, a total is one chain over the slices, in order, however the rows are tiled.
#include "cpu/linear.h"

namespace mk {
namespace {

// A 4-bit slice with its nibbles already apart.
struct ApartSlice {
  static constexpr int kQuads = 8, kZero = 8, kZeroBase = 0;
  uint8_t codes[kQuads][kPanel][4];
};

// A piece is whole groups, unless it is the whole panel. 16 slices of 32 are whole groups of any
// size.
constexpr int kPieceOfOne = 18 * kBlock, kPieceOfMany = 16 * kBlock;
constexpr int kLargestHeader = 5 * kPanel;
static_assert(kPieceOfOne / kBlock * (sizeof(ApartSlice) + kLargestHeader) <= kSpareBytes);

struct Piece {
  const char* start;
  int slices;
  const InputBlock* inputs;  // of the first token
  size_t stride;
};

template <int Tokens, class Slice>
MK_NOINLINE void group_tile(const Groups groups, Piece piece, float (*totals)[kPanel],
                            Fetch fetch) {
  // A lone token leaves registers for more rows, which then share each broadcast of its inputs.
  constexpr int kVectors =
      std::min(DotFor<Slice>::kVectors * (Tokens == 1 ? 2 : 1), kPanel / kDotLanes);
  constexpr int kRows = kVectors * kDotLanes;
  constexpr bool kStreamed = !std::is_same_v<Slice, ApartSlice>;
  // What takes a stored zero point to the one that the tier's products need.
  constexpr float kZeroShift = Slice::kZeroBase ? kByteZero : 0;
  alignas(kLineBytes) float scales[kPanel] = {}, zeros[kPanel] = {};
  const InputBlock* inputs = piece.inputs;
  const size_t stride = piece.stride;
  const char* at = piece.start;
  for (int left = piece.slices, in_group = 0; left > 0; left--, in_group--, inputs++) {
    if (in_group == 0) {
      if (kStreamed) prefetch(at + kAheadBytes, kLineBytes);
      if (kStreamed && groups.header_bytes > kLineBytes) {
        prefetch(at + kAheadBytes + kLineBytes, kLargestHeader - kLineBytes);
      }
      MK_UNROLL for (int i = 0; i < kPanel; i += kLanes) store(scales + i, groups.scales(at, i));
      if (groups.has_zeros) {
        MK_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
          const Floats stored = groups.stored_zeros(at, i);
          store(zeros + i, kZeroShift ? stored + kZeroShift : stored);
        }
      }
      at += groups.header_bytes;
      in_group = groups.slices_each;
    }
    if (!kStreamed) {
      __builtin_prefetch(fetch.next, 0, 2);
      fetch.next += fetch.bytes;
    }
#pragma GCC unroll 1
    for (int row = 0; row < kPanel; row += kRows) {
      constexpr size_t kShare = sizeof(Slice) / kPanel;
      if (kStreamed) prefetch(at + kAheadBytes + row * kShare, kRows * kShare);
      asm volatile("" : "+r"(inputs), "+r"(totals));  // as in int8_tile
      DotInts dots[Tokens][kVectors];
      block_dots(*reinterpret_cast<const Slice*>(at), row, inputs, stride, dots);
      MK_UNROLL for (int t = 0; t < Tokens; t++) {
        const auto scale = splat<DotFloats>(inputs[t * stride].scale);
        DotFloats biases[kVectors];
        MK_UNROLL for (auto& bias : biases) bias = splat<DotFloats>(inputs[t * stride].bias);
        if (groups.has_zeros) {
          MK_UNROLL for (int v = 0; v < kVectors; v++) {
            biases[v] *= load<DotFloats>(zeros + row + v * kDotLanes);
          }
        }
        MK_UNROLL for (int v = 0; v < kVectors; v++) {
          const int i = row + v * kDotLanes;
          auto dot = multiply_add(__builtin_convertvector(dots[t][v], DotFloats), scale, biases[v]);
          store(totals[t] + i,
                multiply_add(dot, load<DotFloats>(scales + i), load<DotFloats>(totals[t] + i)));
        }
      }
    }
    at += sizeof(Slice);
  }
}

template <class Slice, int Tokens = kDotTokens>
void group_tiles(const Groups& groups, Piece piece, int rows, float (*totals)[kPanel]) {
  for (; rows >= Tokens; rows -= Tokens, totals += Tokens, piece.inputs += Tokens * piece.stride) {
    group_tile<Tokens, Slice>(groups, piece, totals, {});
  }
  if constexpr (Tokens > 1) {
    if (rows) group_tiles<Slice, Tokens / 2>(groups, piece, rows, totals);
  }
}

void take_apart(const Groups& groups, const Piece& piece, char* out) {
  const char* at = piece.start;
  for (int slice = 0, in_group = 0; slice < piece.slices; slice++, in_group--) {
    if (in_group == 0) {
      for (const char* end = at + groups.header_bytes; at < end; at += kPanel, out += kPanel) {
        std::memcpy(out, at, kPanel);
      }
      in_group = groups.slices_each;
    }
    const auto& from = *reinterpret_cast<const NibbleSlice<8>*>(at);
    auto& to = *reinterpret_cast<ApartSlice*>(out);
    MK_UNROLL for (int row = 0; row < kPanel; row += kDotLanes) {
      MK_UNROLL for (int quad = 0; quad < ApartSlice::kQuads; quad++) {
        store(to.codes[quad][row], quad_of<DotWords>(from, quad, row));
      }
    }
    at += sizeof from, out += sizeof to;
  }
}

int piece_slices(const Groups& groups, int columns, int rows) {
  if (rows <= kStreamedRows || columns <= kPieceOfOne) return groups.slices;
  return round_up(ceil_div(groups.slices, ceil_div(columns, kPieceOfMany)), groups.slices_each);
}

}  // namespace

GroupProduct::GroupProduct(const Workspace& work, const mk_op& op)
    : groups_(op.weight),
      inputs_(work.inputs.as<InputBlock>()),
      type_(op.weight.type),
      rows_(work.row_count()),
      piece_(piece_slices(groups_, op.weight.columns, rows_)) {}

void GroupProduct::set_input(int row, const Normalised& values) const {
  // A tile multiplies the bias by each row's own zero point, if there is one.
  const float zero = groups_.has_zeros ? 1 : type_ == MK_Q4 ? Q4Block::kZero : kByteZero;
  const auto round = groups_.slice_inputs == kBlock ? round_inputs<kBlock> : round_inputs<16>;
  for (int first = 0; first < groups_.slices; first += piece_) {
    round(values, first, std::min(groups_.slices, first + piece_), zero, piece_inputs(first, row));
  }
}

void GroupProduct::multiply(const void* panel, int first_row, int rows,
                            LinearScratch& scratch) const {
  std::memset(scratch.totals, 0, rows * sizeof scratch.totals[0]);
  const bool apart = rows_ > kStreamedRows && type_ == MK_Q4 && groups_.slice_inputs == kBlock;
  const int tiles = apart ? rows / kDotTokens : 0;
  for (int first = 0; first < groups_.slices; first += piece_) {
    Piece piece{static_cast<const char*>(panel) + (first ? groups_.header_at(first) : 0),
                std::min(piece_, groups_.slices - first), piece_inputs(first, first_row),
                size_t(piece_)};
    if (tiles) {
      take_apart(groups_, piece, scratch.spare);
      const size_t bytes = groups_.slice_at(piece.slices - 1) + groups_.slice_bytes;
      Fetch fetch{piece.start + bytes,
                  std::min<size_t>(ceil_div<size_t>(bytes, tiles * piece.slices), kLineBytes)};
      for (int tile = 0; tile < tiles; tile++, fetch.next += piece.slices * fetch.bytes) {
        group_tile<kDotTokens, ApartSlice>(
            groups_, {scratch.spare, piece.slices, piece.inputs, piece.stride},
            scratch.totals + tile * kDotTokens, fetch);
        piece.inputs += kDotTokens * piece.stride;
      }
    }
    const int done = tiles * kDotTokens;
    with_slices(type_, groups_, [&](auto* kind) {
      group_tiles<std::decay_t<decltype(*kind)>>(groups_, piece, rows - done,
                                                 scratch.totals + done);
    });
  }
}

}  // namespace mk
