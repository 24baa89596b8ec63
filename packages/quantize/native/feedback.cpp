// The scale search of GPTQ, compiled once for each tier.
//
// Feedback moves each value before it is rounded, so a scale can only be judged by rounding the
// whole block with it. Each vector lane holds a different row. Nothing here instantiates a library
// template: the linker could hand the AVX2 copy to baseline code.
#include "feedback.h"

namespace modelkiln::feedback::TIER {
namespace {

#ifdef __AVX2__
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;
#endif
constexpr size_t kWays = 4;  // scales tried at once, as each is one long chain of dependent steps

using Floats = float __attribute__((vector_size(4 * kLanes)));

Floats Min(Floats a, Floats b) { return a < b ? a : b; }
Floats Max(Floats a, Floats b) { return a > b ? a : b; }

Floats Nearest(Floats value, Floats lowest, Floats highest) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves no bits for a fraction
  return (Min(Max(value, lowest), highest) + kRounder) - kRounder;
}

Floats Inverse(Floats value) { return Max(value, -value) > 0x1p-100f ? 1.0f / value : Floats{}; }

Floats Load(const float* from, size_t lanes) {
  Floats value{};
  for (size_t lane = 0; lane < lanes; ++lane) value[lane] = from[lane];
  return value;
}

struct Grid {
  Floats scale, zero_point;
};

// `least` and `most` are the block's extremes, and lie on either side of zero.
Grid Candidate(const Search& search, float level, Floats least, Floats most) {
  const float top = static_cast<float>((1 << search.bits) - 1);
  if (!search.zero_points)
    return {(most > -least ? most : least) / level, Floats{} + (top + 1) / 2};
  // A negative level takes the second nearest zero point, which shifts the clipping to one side.
  const Floats scale = (most - least) / (level < 0 ? -level : level);
  const Floats centred = top / 2 - (most + least) / 2 * Inverse(scale);
  const Floats nearest = Nearest(centred, Floats{}, Floats{} + top);
  const Floats second = centred > nearest ? nearest + 1 : nearest - 1;
  return {scale, level < 0 ? Nearest(second, Floats{}, Floats{} + top) : nearest};
}

// Rounds `targets` on each grid. Leaves the signed steps of the first in `steps`.
template <size_t kCount>
void Try(const Block& block, int bits, const Floats* targets, const Grid* grids, Floats* losses,
         Floats* steps) {
  Floats errors[kLargestBlock][kCount], inverses[kCount];
  const float top = static_cast<float>((1 << bits) - 1);
  for (size_t way = 0; way < kCount; ++way) {
    inverses[way] = Inverse(grids[way].scale);
    losses[way] = Floats{};
  }
  for (size_t j = 0; j < block.columns; ++j) {
    const float* feedback = block.feedback + j * block.columns;
    Floats values[kCount];
    for (Floats& value : values) value = targets[j];
    for (size_t i = 0; i < j; ++i) {
      for (size_t way = 0; way < kCount; ++way) values[way] += feedback[i] * errors[i][way];
    }
    for (size_t way = 0; way < kCount; ++way) {
      const Grid& grid = grids[way];
      const Floats step =
          Nearest(values[way] * inverses[way], -grid.zero_point, top - grid.zero_point);
      const Floats rounded = step * grid.scale, miss = values[way] - rounded;
      errors[j][way] = targets[j] - rounded;
      losses[way] += block.costs[j] * miss * miss;
      if (way == 0) steps[j] = step;
    }
  }
}

}  // namespace

void Round(const Block& block, const Search& search, const Result& result) {
  for (size_t top = 0; top < block.rows; top += kLanes) {
    const size_t lanes = block.rows - top < kLanes ? block.rows - top : kLanes;
    // The targets are the values that would cost nothing, given the earlier blocks' errors.
    Floats weights[kLargestBlock], targets[kLargestBlock], steps[kLargestBlock], least{}, most{};
    for (size_t j = 0; j < block.columns; ++j) {
      weights[j] = Load(block.weights + j * block.rows + top, lanes);
      Floats target = weights[j] + Load(block.carried + j * block.rows + top, lanes);
      for (size_t i = 0; i < j; ++i) {
        target += block.feedback[j * block.columns + i] * (weights[i] - targets[i]);
      }
      targets[j] = target;
      least = Min(least, target);
      most = Max(most, target);
    }

    Grid best = Candidate(search, search.levels[0], least, most);
    Floats best_loss = Floats{} + __builtin_inff();
    for (size_t first = 0; first < search.level_count; first += kWays) {
      Grid grids[kWays];
      for (size_t way = 0; way < kWays; ++way) {
        const float level = search.levels[(first + way) % search.level_count];
        grids[way] = Candidate(search, level, least, most);
      }
      Floats losses[kWays];
      Try<kWays>(block, search.bits, targets, grids, losses, steps);
      for (size_t way = 0; way < kWays; ++way) {
        const auto better = losses[way] < best_loss;
        best.scale = better ? grids[way].scale : best.scale;
        best.zero_point = better ? grids[way].zero_point : best.zero_point;
        best_loss = better ? losses[way] : best_loss;
      }
    }

    Try<1>(block, search.bits, targets, &best, &best_loss, steps);
    for (size_t j = 0; j < block.columns; ++j) {
      const Floats codes = steps[j] + best.zero_point, errors = weights[j] - steps[j] * best.scale;
      for (size_t lane = 0; lane < lanes; ++lane) {
        result.codes[j * block.rows + top + lane] = static_cast<uint8_t>(codes[lane]);
        result.errors[j * block.rows + top + lane] = errors[lane];
      }
    }
    for (size_t lane = 0; lane < lanes; ++lane) {
      result.scales[top + lane] = best.scale[lane];
      result.zero_points[top + lane] = static_cast<uint8_t>(best.zero_point[lane]);
      result.losses[top + lane] = best_loss[lane];
    }
  }
}

}  // namespace modelkiln::feedback::TIER
