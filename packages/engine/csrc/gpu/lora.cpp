#include "gpu/lora.h"

namespace mk::gpu {
namespace {

// A block has one row and four ranks. A thread takes eight inputs at a time.
struct ProjectDown {
  static constexpr int kThreads = 128, kRanks = MK_LORA_RANKS, kStrip = MK_LORA_STRIP;
  struct Shared {
    float sums[kThreads / 32][kRanks + 1];  // of each wave; the last is of the inputs' squares
  };

  LowRank low_rank;
  LinearInputs inputs;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared& shared) const {
    const int row = block.y(), first_rank = block.x() * kRanks;
    const char* data = low_rank.adapter_of(row);
    if (!data || first_rank >= low_rank.lora_in(data).rank) return;  // the whole block does
    const mk_lora& lora = low_rank.lora_in(data);
    const bool halves = lora.type == MK_F16;
    const size_t first = size_t(first_rank) * round_up(4 * inputs.quads, kStrip);

    float sums[kRanks + 1] = {};
    for (int octet = block.thread(); 2 * octet < inputs.quads; octet += kThreads) {
      Floats values[2];
      MK_UNROLL for (int i = 0; i < 2; i++) {
        const Floats given = inputs.given(inputs.fetch(row, 2 * octet + i), 2 * octet + i);
        sums[kRanks] = dot(given, given, sums[kRanks]);
        values[i] = inputs.weighted(given, inputs.fetch_norm(2 * octet + i));
      }
      const size_t at = first + octet / 2 * kRanks * kStrip + octet % 2 * kOctet;
      Floats down[kRanks][2];
      if (halves) {
        MK_UNROLL for (int rank = 0; rank < kRanks; rank++) {
          const Words pairs = load<uint32_t>(data + lora.down + 2 * (at + rank * kStrip));
          MK_UNROLL for (int i = 0; i < kOctet; i++) {
            down[rank][i / 4][i % 4] = widen(Half{uint16_t(pairs[i / 2] >> i % 2 * 16)});
          }
        }
      } else {
        MK_UNROLL for (int i = 0; i < 2 * kRanks; i++) {
          down[i / 2][i % 2] =
              load<float>(data + lora.down + 4 * (at + i / 2 * kStrip + i % 2 * 4));
        }
      }
      MK_UNROLL for (int rank = 0; rank < kRanks; rank++) {
        sums[rank] = dot(down[rank][1], values[1], dot(down[rank][0], values[0], sums[rank]));
      }
    }

    MK_UNROLL for (int i = 0; i <= kRanks; i++) {
      const float sum = block.wave_sum(sums[i]);
      if (block.lane() == 0) shared.sums[block.wave()][i] = sum;
    }
    block.sync();
    if (block.thread() >= kRanks) return;
    float sum = 0, squares = 0;
    MK_UNROLL for (int wave = 0; wave < Block::kWaves; wave++) {
      sum += shared.sums[wave][block.thread()];
      squares += shared.sums[wave][kRanks];
    }
    low_rank.ranks[row][first_rank + block.thread()] = sum * inputs.factor(squares) * lora.scale;
  }
};

}  // namespace

int widest_rank(const Workspace& work, size_t index) {
  int widest = 0;
  for (int row = 0; work.adapters && row < work.row_count; row++) {
    const int number = work.host_rows[row].adapter;
    if (number == MK_NONE) continue;
    const auto* loras = static_cast<const mk_lora*>(work.step->adapters[number].data);
    widest = most(widest, loras[index].rank);
  }
  return widest;
}

LowRank project_down(const Workspace& work, size_t index, int rank, const LinearInputs& inputs) {
  const LowRank low_rank{work.adapters, work.rows, work.ranks, int(index)};
  launch(work.device, {rank / MK_LORA_RANKS, work.row_count}, ProjectDown{low_rank, inputs});
  return low_rank;
}

}  // namespace mk::gpu
