// The likeliest few of a row's logits, with their probabilities.
#include <limits>

#include "cpu/workspace.h"

namespace mk {

void top_k(const Workspace& work, const mk_op& op) {
  constexpr float kLeast = -std::numeric_limits<float>::infinity();
  const int k = op.out.width / 2, count = op.a.width;
  work.each_row(count, [&](int row) {
    const float* in = work.lines(op.a)[row];
    float *best = work.lines(op.out)[row], *columns = best + k;
    auto vector_at = [&](int i) { return first_lanes(load(in + i), count - i, kLeast); };
    int kept = 0;
    for (int first = 0; first < count; first += kPanel) {
      Floats peak = vector_at(first);
      MK_UNROLL for (int i = kLanes; i < kPanel; i += kLanes) peak =
          max(vector_at(first + i), peak);
      if (kept == k && max_of(peak) <= best[k - 1]) continue;
      for (int i = first; i < std::min(count, first + kPanel); i++) {
        if (kept == k && !(in[i] > best[k - 1])) continue;
        int place = kept < k ? kept++ : k - 1;
        for (; place > 0 && in[i] > best[place - 1]; place--) {
          best[place] = best[place - 1];
          columns[place] = columns[place - 1];
        }
        best[place] = in[i];
        columns[place] = float(i);
      }
    }
    auto weigh = [largest = best[0]](Floats x) { return exp2((x - largest) * kLog2E); };
    Floats sums = {};
    for (int i = 0; i < count; i += kLanes) sums += weigh(vector_at(i));
    const float total = sum_of(sums);
    for (int i = 0; i < k; i++) best[i] = weigh(splat(best[i]))[0] / total;
  });
}

}  // namespace mk
