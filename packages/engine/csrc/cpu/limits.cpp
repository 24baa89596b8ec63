// The two rates that bound an engine on this machine: reading memory, and int8 multiply-adds.
#include <chrono>

#include "cpu/dot.h"
#include "cpu/workspace.h"
#include "plan/checks.h"

namespace mk {
namespace {

constexpr size_t kReadBytes = size_t{960} << 20;  // far more than any cache holds
constexpr int64_t kRounds = 4'000'000;
constexpr int kChains = 12, kRuns = 7;

template <class Body>
double best_seconds(Pool& pool, const Body& body) {
  double best = 1e9;
  for (int run = 0; run < kRuns; run++) {
    const auto start = std::chrono::steady_clock::now();
    pool.run(pool.threads(), body);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  return best;
}

void consume(const void* result) { asm volatile("" : : "r"(result) : "memory"); }

void read_all(const char* data, size_t bytes) {
  Words any = {};
  for (const char* line = data; line < data + bytes; line += kLineBytes) {
    __builtin_prefetch(line + 1024);
    MK_UNROLL for (size_t at = 0; at < kLineBytes; at += sizeof any) any |= load<Words>(line + at);
  }
  const Words result = any;
  consume(&result);
}

// Zen deals instructions to its two schedulers in turn, so a strict alternation of multiply and add
// leaves one multiplier idle. `Spaced` puts a register move between pairs. The better one counts.
template <bool Spaced>
void multiply_add_in_registers(int, int) {
  NibbleDot::Sum sums[kChains] = {};
  DotWords bytes = DotWords{} + 0x03030303u;
  const int8_t block[kBlock] = {1, 2, 3, 4};
  const auto inputs = NibbleDot::inputs(block, 0);
  for (int64_t round = 0; round < kRounds; round++) {
    MK_UNROLL for (auto& sum : sums) {
      DotWords fresh = bytes;
      MK_KEEP(fresh);
      if (!Spaced) bytes = fresh;
      NibbleDot::add(sum, NibbleDot::weights(fresh), inputs);
    }
  }
  DotInts total = {};
  MK_UNROLL for (auto& sum : sums) total += NibbleDot::total(sum);
  consume(&total);
}

}  // namespace

mk_limits measure_limits(int threads) {
  check_threads(threads);
  Pool pool(threads);
  const Pool::Turn turn(pool);
  const Memory memory(kReadBytes);
  const size_t share = kReadBytes / threads / kLineBytes * kLineBytes;
  pool.run(threads, [&](int item, int) { std::memset(memory.as() + item * share, 1, share); });
  const double reading =
      best_seconds(pool, [&](int item, int) { read_all(memory.as() + item * share, share); });
  const double multiplying = std::min(best_seconds(pool, &multiply_add_in_registers<false>),
                                      best_seconds(pool, &multiply_add_in_registers<true>));
  return {double(share) * threads / reading,
          double(kRounds) * kChains * sizeof(DotWords) * threads / multiplying};
}

}  // namespace mk
