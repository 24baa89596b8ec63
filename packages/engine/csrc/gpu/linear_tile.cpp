// A linear for many tokens, which is bound by arithmetic.
//
// A block has 64 tokens by 64 rows, and each thread 4 by 4. They go through the inputs in stages of
// 32 words, where a word is one float or four int8 codes. Every format of weights becomes such
// words on its way to shared memory, and the next stage is loaded while this one is multiplied.
#include "gpu/linear.h"

namespace mk::gpu {
namespace {

using SquareTile = Tile<64, 2>;
constexpr int kTileSide = 64, kStageWords = 32, kStageSlices = kStageWords / 4;
static_assert(RoundedLines::kStageInputs == 4 * kStageWords);
static_assert(kTileSide * kTileSide <= Split::kMostTotals);

// A thread reads 16 bytes at a time. Its neighbours read the next weights, or the same inputs.
struct Stage {
  Words weights[kStageWords][kTileSide / 4];
  Words inputs[kTileSide][kStageWords / 4];
  // For int8, by each 16 inputs.
  Floats scales[kStageSlices][kTileSide / 4];
  Pack<int32_t> zeros[kStageSlices][kTileSide / 4];
  alignas(16) InputSlice slices[kTileSide][kStageSlices];
};

// A thread's part of a stage, between its loads and its stores. Half of the block has each panel,
// and there each team has two words of every row.
template <bool Int8>
struct StagePart {
  const Linear& linear;
  const RoundedLines& rounded;
  const SquareTile& tile;
  int thread;
  OctetCodes weights{};
  GroupHeader header{};
  Floats inputs[2] = {};
  Words slices{};

  MK_DEVICE int member() const { return thread % kTeam; }
  MK_DEVICE int team() const { return thread / kTeam % 16; }
  MK_DEVICE int side() const { return thread / 128; }

  MK_DEVICE void fetch(int stage) {
    const Matrix& matrix = linear.matrix;
    const char* panel = matrix.panel(tile.first_panel + side());
    const int word = stage * kStageWords + 2 * team(), octet = Int8 ? word / 2 : word / kOctet;
    const bool wide = matrix.type == MK_F32;  // else a member has one word, for eight rows
    header = matrix.header(panel, octet, member());
    MK_UNROLL for (int i = 0; i < 2; i++) {
      weights.lines[i] =
          load<uint32_t>(Int8 || matrix.has_codes() ? matrix.codes_at(panel, octet, member(), i)
                         : wide ? matrix.floats_at(panel, word + i, member())
                                : matrix.floats_at(panel, word + member() / 4, member() % 4));
      const int token = tile.token(thread / kTeam + 32 * i), piece = stage * kTeam + member();
      inputs[i] =
          Int8 ? load<float>(rounded.codes[token] + 4 * piece) : linear.inputs.fetch(token, piece);
    }
    if constexpr (Int8) {
      const InputSlice* line = rounded.slices_of(tile.token(thread / 4));
      slices = load<uint32_t>(line + stage * kStageSlices + thread % 4 * 2);
    }
  }

  MK_DEVICE void put(int index, Stage& stage) const {
    const Matrix& matrix = linear.matrix;
    const int word = 2 * team(), rows = side() * kTeam + member();
    MK_UNROLL for (int i = 0; i < 2; i++) {
      store(&stage.inputs[thread / kTeam + 32 * i][member()],
            Int8 ? inputs[i] : linear.inputs.given(inputs[i], index * kTeam + member()));
      if constexpr (Int8) {
        Words quads;
        MK_UNROLL for (int row = 0; row < 4; row++) quads[row] =
            matrix.signed_quad(weights, i, row);
        store(&stage.weights[word + i][rows], quads);
      } else if (matrix.has_codes()) {
        store(&stage.weights[word + i][rows], matrix.weights(weights, header, word % kOctet + i));
      } else if (matrix.type == MK_F32) {
        store(&stage.weights[word + i][rows], weights.lines[i]);
      } else {
        store(&stage.weights[word + member() / 4][side() * kTeam + member() % 4 * 2 + i],
              matrix.widened(weights.lines[i], i));
      }
    }
    if constexpr (Int8) {
      store(&stage.slices[thread / 4][thread % 4 * 2], slices);
      if (team() % 2) return;  // two teams have loaded each header
      Floats scales;
      Pack<int32_t> zeros;
      MK_UNROLL for (int row = 0; row < 4; row++) {
        scales[row] = matrix.scale(header, row);
        zeros[row] = matrix.zero(header, row);
      }
      store(&stage.scales[team() / 2][rows], scales);
      store(&stage.zeros[team() / 2][rows], zeros);
    }
  }
};

// Both multiply the stage's first `words`, for the four tokens from `token` on.
MK_DEVICE void multiply_floats(const Stage& stage, int words, int token, int rows,
                               Floats (&totals)[4]) {
  MK_ROLLED for (int quad = 0; 4 * quad < words; quad++) {
    Floats weights[4];
    MK_UNROLL for (int k = 0; k < 4; k++) weights[k] =
        load<float>(&stage.weights[4 * quad + k][rows]);
    MK_UNROLL for (int t = 0; t < 4; t++) {
      const Floats values = load<float>(&stage.inputs[token + t][quad]);
      MK_UNROLL for (int k = 0; k < 4; k++) add_scaled(totals[t], weights[k], values[k]);
    }
  }
}

MK_DEVICE void multiply_int8(const Stage& stage, int words, int token, int rows, bool narrow,
                             Floats (&totals)[4]) {
  const int each = narrow ? 1 : 2;
  MK_ROLLED for (int first = 0; 4 * first < words; first += each) {
    const auto zeros = load<int32_t>(&stage.zeros[first][rows]);
    int dots[4][4];
    float steps[4];
    MK_UNROLL for (int t = 0; t < 4; t++) {
      const InputSlice slice = stage.slices[token + t][first];
      steps[t] = slice.step;
      // Both are small. Saying so gets AMD's 24-bit multiplication, which runs at full speed.
      MK_UNROLL for (int row = 0; row < 4; row++) {
        dots[t][row] = int16_t(zeros[row]) * int16_t(-slice.sum);
      }
    }
    MK_ROLLED for (int slice = first; slice < first + each; slice++) {
      Words weights[4];
      MK_UNROLL for (int k = 0; k < 4; k++) {
        weights[k] = load<uint32_t>(&stage.weights[4 * slice + k][rows]);
      }
      MK_UNROLL for (int t = 0; t < 4; t++) {
        const Words codes = load<uint32_t>(&stage.inputs[token + t][slice]);
        MK_UNROLL for (int i = 0; i < 16; i++) {
          dots[t][i % 4] = dot4(weights[i / 4][i % 4], codes[i / 4], dots[t][i % 4]);
        }
      }
    }
    const Floats scales = load<float>(&stage.scales[first][rows]);
    MK_UNROLL for (int t = 0; t < 4; t++) {
      MK_UNROLL for (int row = 0; row < 4; row++) {
        totals[t][row] = math::fma(float(dots[t][row]) * steps[t], scales[row], totals[t][row]);
      }
    }
  }
}

template <bool Int8>
struct Tiled {
  static constexpr int kThreads = 256, kWordInputs = Int8 ? 4 : 1;
  struct Shared {
    union {
      Stage stage;
      float totals[kTileSide * kTileSide];
    };
    int arrived;
  };

  Linear linear;
  RoundedLines rounded;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared& shared) const {
    const SquareTile tile(block.x(), linear.tokens);
    const int thread = block.thread(), rows = thread % 16, token = thread / 16 * 4;
    const int words = ceil_div(linear.matrix.columns, kWordInputs);
    const int start = block.y() * linear.split.share;
    const int end = least(start + linear.split.share, ceil_div(words, kStageWords));

    // The first turn only loads. The first barrier keeps a stage's stores behind the reads of the
    // last one, and the second keeps its own reads behind them.
    StagePart<Int8> part{linear, rounded, tile, thread};
    Floats totals[4] = {};
    MK_ROLLED for (int stage = start - 1; stage < end; stage++) {
      block.sync();
      if (stage >= start) part.put(stage, shared.stage);
      block.sync();
      if (stage + 1 < end) part.fetch(stage + 1);
      if (stage < start || token >= tile.tokens) continue;
      const int left = least(words - stage * kStageWords, kStageWords);
      if constexpr (Int8) {
        multiply_int8(shared.stage, left, token, rows, linear.matrix.narrow, totals);
      } else {
        multiply_floats(shared.stage, left, token, rows, totals);
      }
    }

    block.sync();  // the totals take the stage's place
    MK_UNROLL for (int t = 0; t < 4; t++) {
      store(shared.totals + (token + t) * kTileSide + 4 * rows, totals[t]);
    }
    block.sync();
    if (!linear.split.merge(block, shared.totals, tile.tokens * kTileSide, shared.arrived)) return;
    linear.finish(block, tile, [&](int t, int row) { return shared.totals[t * kTileSide + row]; });
  }
};

template <bool Int8>
void launch_tiled(const Device& device, Linear linear, const RoundedLines& rounded) {
  // A part stores and loads a tile of totals, so it should have enough to multiply.
  constexpr int kStageInputs = kStageWords * Tiled<Int8>::kWordInputs, kFewestInputs = 256;
  const int tiles = SquareTile::count(linear.tokens, linear.matrix.panels);
  const int stages = ceil_div(linear.matrix.columns, kStageInputs);
  linear.split = linear.split.over(tiles, stages, kFewestInputs / kStageInputs);
  launch(device, {tiles, linear.split.parts}, Tiled<Int8>{linear, rounded});
}

}  // namespace

void tile_linear(const Device& device, Linear linear, const RoundedLines* rounded) {
  if (rounded) return launch_tiled<true>(device, linear, *rounded);
  launch_tiled<false>(device, linear, {});
}

}  // namespace mk::gpu
