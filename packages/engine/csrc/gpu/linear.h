// What the kernels of a linear share: the split along its inputs, and all that follows the product.
//
// Here a row of the step is called a token, and a row is one of the matrix.
#pragma once

#include "gpu/curves.h"
#include "gpu/lora.h"

namespace mk::gpu {

// Where there are too few tiles of outputs to fill the device, each is shared by several blocks:
// block (x, y) multiplies part y of the inputs for tile x. No block waits for another. The last to
// finish adds the parts in their own order, so the sum does not depend on which one that is.
struct Split {
  static constexpr int kBlocksPerUnit = 4, kMostParts = 16, kMostTotals = 64 * 64;

  int room;           // the blocks that fill the device
  float* partials;    // [room][kMostTotals]
  int32_t* arrivals;  // [room], all zero between launches
  int parts = 1, share = 0;

  // For `tiles` tiles of `rounds` rounds. A part is `share` rounds, at least `fewest`.
  Split over(int tiles, int rounds, int fewest = 1) const {
    const int wanted = least(most(room / tiles, 1), kMostParts);
    const int each = most(ceil_div(rounds, wanted), fewest);
    return {room, partials, arrivals, ceil_div(rounds, each), each};
  }

  // `totals` and `arrived` are shared, and a barrier has followed the last write to them. In the
  // one block for which this returns true, `totals` are then those of all the inputs.
  template <class Block>
  MK_DEVICE bool merge(const Block& block, float* totals, int count, int& arrived) const {
    if (parts == 1) return true;
    float* tile = partials + size_t(block.x()) * parts * kMostTotals;
    MK_ROLLED for (int i = 4 * block.thread(); i < count; i += 4 * Block::kThreads) {
      store(tile + block.y() * count + i, load<float>(totals + i));
    }
    fence_device();  // every thread's stores come before the arrival
    block.sync();
    if (block.thread() == 0) {
      arrived = atomic_add(arrivals + block.x(), 1) + 1;
      fence_device();
    }
    block.sync();
    if (arrived != parts) return false;
    fence_device();  // and every thread's loads after it
    MK_ROLLED for (int i = 4 * block.thread(); i < count; i += 4 * Block::kThreads) {
      Floats sums{};
      MK_UNROLL_4 for (int part = 0; part < parts; part++) {
        const Floats more = load<float>(tile + part * count + i);
        MK_UNROLL for (int j = 0; j < 4; j++) sums[j] += more[j];
      }
      store(totals + i, sums);
    }
    if (block.thread() == 0) arrivals[block.x()] = 0;
    block.sync();
    return true;
  }
};

// A block's outputs. Tiles of the same weights are neighbours in the grid, so that they run
// together and all but one find the weights in the cache.
template <int Tokens, int Panels>
struct Tile {
  static constexpr int kTokens = Tokens, kRows = Panels * kPanel;
  int first_token, tokens, first_panel;

  static int count(int all_tokens, int panels) {
    return ceil_div(all_tokens, Tokens) * ceil_div(panels, Panels);
  }

  MK_DEVICE Tile(int index, int all_tokens) {
    const int across = ceil_div(all_tokens, Tokens);
    first_token = index % across * Tokens;
    tokens = least(all_tokens - first_token, Tokens);
    first_panel = index / across * Panels;
  }

  // Past the end, the last one again.
  MK_DEVICE int token(int index) const { return first_token + least(index, tokens - 1); }
};

struct Linear {
  Matrix matrix;
  LinearInputs inputs;
  LowRank low_rank;
  Split split;
  int tokens;

  const float* bias;
  Lines residual, out;  // the first is null if there is none
  int width, activation;
  bool gated;
  float scale, cap;

  // `total(token, row)` is the product, both counted within the tile. A panel's rows are 32
  // neighbouring lanes, and whole waves go round the loop, so a gate gets its row by a shuffle.
  template <class Block, class Outputs, class Total>
  MK_DEVICE void finish(const Block& block, const Outputs& tile, Total total) const {
    const int count = tile.tokens * Outputs::kRows, columns = gated ? kPanel / 2 : kPanel;
    MK_ROLLED for (int first = block.wave() * Block::kWave; first < count;
                   first += Block::kThreads) {
      const int i = first + block.lane(), token = tile.first_token + i / Outputs::kRows;
      const int row = tile.first_panel * kPanel + i % Outputs::kRows;
      const int column = row / kPanel * columns + row % kPanel;
      const bool exists = i < count && row / kPanel < matrix.panels;
      const bool writes = exists && row % kPanel < columns && column < width;
      const float added = writes && residual.first ? residual[token][column] : 0;
      float value = 0;
      if (exists) {
        const float offset = bias ? bias[row] : 0;
        value = low_rank.adapt(total(i / Outputs::kRows, i % Outputs::kRows), token, row) + offset;
      }
      const float up = gated ? block.from_xor(value, kPanel / 2) : 1;
      if (writes) out[token][column] = scaled(activate(activation, value) * up, scale, cap) + added;
    }
  }
};

// For a few tokens. It reads floats, and rounds them itself if `int8`.
void stream_linear(const Device& device, Linear linear, bool int8);

// For many. Any norm has been applied. It multiplies `rounded`, or without that the floats.
void tile_linear(const Device& device, Linear linear, const RoundedLines* rounded);

}  // namespace mk::gpu
