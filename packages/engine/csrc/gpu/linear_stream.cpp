// A linear for a few tokens, which is bound by reading the weights. It is one launch.
//
// A block has one panel and up to four tokens. In a round, each of its 32 teams loads the weights
// of a few inputs into registers, and multiplies them by one token after another. Teams share
// nothing until the end, so the loop has no barrier.
#include "gpu/linear.h"

namespace mk::gpu {
namespace {

constexpr int kStreamThreads = 256, kTeams = kStreamThreads / kTeam;
using StreamTile = Tile<4, 1>;

// A token's sums: one for each row, and the squares of the inputs that each member has counted.
struct alignas(16) StreamSums {
  static constexpr int kCount = kPanel + kTeam;
  float values[kCount];

  MK_DEVICE void clear(int member) {
    store(values + 4 * member, Floats{});
    values[kPanel + member] = 0;
  }

  MK_DEVICE void add(int member, const Floats& products, float squares) {
    Floats sums = load<float>(values + 4 * member);
    MK_UNROLL for (int row = 0; row < 4; row++) sums[row] += products[row];
    store(values + 4 * member, sums);
    values[kPanel + member] += squares;
  }
};

// A team takes 32 inputs. Each member rounds four of them, and gets the others by shuffles.
struct Int8Round {
  static constexpr int kInputs = kBlock;

  template <class Block>
  MK_DEVICE static void run(const Block& block, const Linear& linear, const StreamTile& tile,
                            int piece, StreamSums* sums) {
    const Matrix& matrix = linear.matrix;
    const LinearInputs& inputs = linear.inputs;
    const char* panel = matrix.panel(tile.first_panel);
    const int member = block.lane() % kTeam, leader = block.lane() - member;
    const int own_quad = piece * kQuads + member, first_octet = piece * 4;

    // The one branch comes last, and spares 4-bit lines a second reading.
    OctetCodes codes[4] = {};
    const auto load_lines = [&](int line) {
      MK_UNROLL for (int i = 0; i < 4; i++) {
        codes[i].lines[line] =
            load<uint32_t>(matrix.codes_at(panel, first_octet + i, member, line));
      }
    };
    load_lines(0);
    const GroupHeader headers[2] = {matrix.header(panel, first_octet, member),
                                    matrix.header(panel, first_octet + 2, member)};
    const Floats norm = inputs.fetch_norm(own_quad);
    Floats next = inputs.fetch(tile.first_token, own_quad);
    if (matrix.type == MK_Q8) load_lines(1);

    uint32_t weights[kQuads][4];
    MK_UNROLL for (int quad = 0; quad < kQuads; quad++) {
      MK_UNROLL for (int row = 0; row < 4; row++) {
        weights[quad][row] = matrix.signed_quad(codes[quad / 2], quad % 2, row);
      }
    }

    MK_ROLLED for (int token = 0; token < tile.tokens; token++) {
      const Floats given = inputs.given(next, own_quad);
      next = inputs.fetch(tile.token(token + 1), own_quad);
      const RoundedQuad own = round_to_int8(block, inputs.weighted(given, norm), matrix.narrow);
      Floats products{};
      int dots[4] = {}, sum = 0;
      MK_UNROLL for (int half = 0; half < 2; half++) {
        MK_UNROLL for (int quad = 4 * half; quad < 4 * half + 4; quad++) {
          const uint32_t four = block.from_lane(own.codes, leader + quad);
          sum = sum_of_codes(four, sum);
          MK_UNROLL for (int row = 0; row < 4; row++) {
            dots[row] = dot4(weights[quad][row], four, dots[row]);
          }
        }
        if (half == 0 && !matrix.narrow) continue;
        const float step = block.from_lane(own.step, leader + 4 * half);
        MK_UNROLL for (int row = 0; row < 4; row++) {
          const float exact = float(dots[row] - matrix.zero(headers[half], row) * int16_t(sum));
          products[row] = math::fma(exact * step, matrix.scale(headers[half], row), products[row]);
          dots[row] = 0;
        }
        sum = 0;
      }
      sums[token].add(member, products, dot(given, given));
    }
  }
};

// A team takes two quads of inputs, and a member has both for its four rows. With 16-bit weights a
// load holds eight rows, so a member has one quad, for its own rows and then for its neighbour's.
struct FloatRound {
  static constexpr int kInputs = kOctet;

  template <class Block>
  MK_DEVICE static void run(const Block& block, const Linear& linear, const StreamTile& tile,
                            int octet, StreamSums* sums) {
    const Matrix& matrix = linear.matrix;
    const LinearInputs& inputs = linear.inputs;
    const char* panel = matrix.panel(tile.first_panel);
    const int member = block.lane() % kTeam;
    const bool paired = matrix.type == MK_F16 || matrix.type == MK_BF16, odd = member % 2;
    const int quads[2] = {2 * octet + (paired && odd), 2 * octet + (!paired || odd)};
    Floats norms[2], next[2];
    MK_UNROLL for (int i = 0; i < 2; i++) {
      norms[i] = inputs.fetch_norm(quads[i]);
      next[i] = inputs.fetch(tile.first_token, quads[i]);
    }

    Floats weights[kOctet];
    if (matrix.has_codes()) {
      const OctetCodes codes = matrix.codes(panel, octet, member);
      const GroupHeader header = matrix.header(panel, octet, member);
      MK_UNROLL for (int i = 0; i < kOctet; i++) weights[i] = matrix.weights(codes, header, i);
    } else if (paired) {
      Words rows[4];
      MK_UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = load<uint32_t>(matrix.floats_at(panel, 4 * quads[0] + i, member / 2));
      }
      MK_UNROLL for (int i = 0; i < 4; i++) {
        weights[i] = matrix.widened(rows[i], odd);
        weights[4 + i] = matrix.widened(rows[i], !odd);
      }
    } else {
      MK_UNROLL for (int i = 0; i < kOctet; i++) {
        weights[i] = load<float>(matrix.floats_at(panel, kOctet * octet + i, member));
      }
    }

    MK_ROLLED for (int token = 0; token < tile.tokens; token++) {
      Floats products[2] = {};
      float squares = 0;
      MK_UNROLL for (int i = 0; i < 2; i++) {
        const Floats given = inputs.given(next[i], quads[i]);
        const Floats values = inputs.weighted(given, norms[i]);
        next[i] = inputs.fetch(tile.token(token + 1), quads[i]);
        if (member == i) squares = dot(given, given);
        MK_UNROLL for (int k = 0; k < 4; k++)
            add_scaled(products[i], weights[4 * i + k], values[k]);
      }
      MK_UNROLL for (int row = 0; row < 4; row++) {
        products[0][row] += paired ? block.from_xor(products[1][row], 1) : products[1][row];
      }
      sums[token].add(member, products[0], squares);
    }
  }
};

template <class Round>
struct Streamed {
  static constexpr int kThreads = kStreamThreads;
  // Sums are here, not in registers, so that one kernel has a loop over any number of tokens.
  struct Shared {
    StreamSums teams[kTeams][StreamTile::kTokens];
    alignas(16) float totals[StreamTile::kTokens * StreamSums::kCount];
    int arrived;
  };
  static_assert(StreamTile::kTokens * StreamSums::kCount <= kThreads);

  Linear linear;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared& shared) const {
    constexpr int kCount = StreamSums::kCount, kWaveTeams = Block::kWave / kTeam;
    const StreamTile tile(block.x(), linear.tokens);
    const int thread = block.thread(), share = linear.split.share * kTeams;
    const int start = block.y() * share;
    const int end = least(start + share, ceil_div(linear.matrix.columns, Round::kInputs));

    // Until the barrier, a thread touches only its own sums. Whole waves leave the loop together;
    // a team that stays beyond `end` is beyond the last input too, and adds zeros.
    StreamSums* sums = shared.teams[thread / kTeam];
    MK_ROLLED for (int token = 0; token < tile.tokens; token++) sums[token].clear(thread % kTeam);
    MK_ROLLED for (int first = start + block.wave() * kWaveTeams; first < end; first += kTeams) {
      Round::run(block, linear, tile, first + block.lane() / kTeam, sums);
    }
    block.sync();

    const int count = tile.tokens * kCount;
    if (thread < count) {
      float total = 0;
      MK_UNROLL_4 for (int team = 0; team < least(end - start, kTeams); team++) {
        total += shared.teams[team][thread / kCount].values[thread % kCount];
      }
      shared.totals[thread] = total;
    }
    block.sync();
    if (!linear.split.merge(block, shared.totals, count, shared.arrived)) return;

    linear.finish(block, tile, [&](int token, int row) {
      const float* totals = shared.totals + token * kCount;
      float squares = 0;
      MK_UNROLL for (int member = 0; member < kTeam; member++) squares += totals[kPanel + member];
      return totals[row] * linear.inputs.factor(squares);
    });
  }
};

template <class Round>
void launch_streamed(const Device& device, Linear linear) {
  const int tiles = StreamTile::count(linear.tokens, linear.matrix.panels);
  linear.split = linear.split.over(tiles, ceil_div(linear.matrix.columns, kTeams * Round::kInputs));
  launch(device, {tiles, linear.split.parts}, Streamed<Round>{linear});
}

}  // namespace

void stream_linear(const Device& device, Linear linear, bool int8) {
  if (int8) return launch_streamed<Int8Round>(device, linear);
  launch_streamed<FloatRound>(device, linear);
}

}  // namespace mk::gpu
