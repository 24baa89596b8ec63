// What the rows' adapters add to one linear: up * (down * input), before the linear's bias.
//
// One launch multiplies by `down`, whatever the mix of adapters. The linear's own kernel multiplies
// by `up` as it finishes.
#pragma once

#include "gpu/linear_inputs.h"

namespace mk::gpu {

struct LowRank {
  const char* const* adapters = nullptr;  // null if no row's adapter changes this linear
  const mk_row* rows = nullptr;
  Lines ranks{};
  int index = 0;  // of the operation

  // A row's adapter, or null if it has none for this linear.
  MK_DEVICE const char* adapter_of(int row) const {
    if (!adapters || rows[row].adapter == MK_NONE) return nullptr;
    const char* data = adapters[rows[row].adapter];
    return lora_in(data).rank ? data : nullptr;
  }

  MK_DEVICE const mk_lora& lora_in(const char* data) const {
    return reinterpret_cast<const mk_lora*>(data)[index];
  }

  // `output` counts the rows of the panels. Neighbouring threads read neighbouring values of `up`.
  MK_DEVICE float adapt(float total, int row, int output) const {
    const char* data = adapter_of(row);
    if (!data) return total;
    const mk_lora& lora = lora_in(data);
    const int strip = output / MK_LORA_STRIP;
    const int start = reinterpret_cast<const int32_t*>(data + lora.starts)[strip];
    if (start != MK_NONE) {
      const size_t first = size_t(strip) * lora.depth * MK_LORA_STRIP + output % MK_LORA_STRIP;
      const auto sum_over = [&](const auto* up) {
        const float* reduced = ranks[row] + start;
        float sum = 0;  // so that a small update is not rounded to the total's precision
        MK_UNROLL_4 for (int k = 0; k < lora.depth; k++) {
          sum = math::fma(widen(up[first + size_t(k) * MK_LORA_STRIP]), reduced[k], sum);
        }
        return sum;
      };
      total += lora.type == MK_F16 ? sum_over(reinterpret_cast<const Half*>(data + lora.up))
                                   : sum_over(reinterpret_cast<const float*>(data + lora.up));
    }
    if (lora.gains == MK_NONE) return total;
    return total * reinterpret_cast<const float*>(data + lora.gains)[output];
  }
};

// The largest rank that a row's adapter has for operation `index`. With 0, there is nothing to do.
int widest_rank(const Workspace& work, size_t index);

LowRank project_down(const Workspace& work, size_t index, int rank, const LinearInputs& inputs);

}  // namespace mk::gpu
