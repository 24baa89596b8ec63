// The two rates that bound an engine on this device: reading memory, and int8 multiply-adds.
#include <chrono>

#include "gpu/kernel.h"
#include "gpu/workspace.h"

namespace mk::gpu {
namespace {

// Each probe stores its result only if that has a value which the compiler cannot rule out.
struct ReadProbe {
  static constexpr int kThreads = 256, kLoads = 4, kBlockBytes = kThreads * kLoads * 16;
  struct Shared {};

  char* data;  // zeros

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    char* own = data + size_t(block.x()) * kBlockBytes + 16 * block.thread();
    uint32_t any = 0;
    MK_UNROLL for (int i = 0; i < kLoads; i++) {
      const auto words = load<uint32_t>(own + i * kThreads * 16);
      any |= words[0] | words[1] | words[2] | words[3];
    }
    if (any) *own = 0;
  }
};

struct DotProbe {
  static constexpr int kThreads = 256, kChains = 16, kRounds = 1024;
  static constexpr double kBlockProducts = 4. * kThreads * kChains * kRounds;
  struct Shared {};

  char* data;
  uint32_t codes;
  int never;

  template <class Block>
  MK_DEVICE void operator()(const Block& block, Shared&) const {
    int sums[kChains], all = 0;
    MK_UNROLL for (int i = 0; i < kChains; i++) sums[i] = block.thread() + i;
    for (int round = 0; round < kRounds; round++) {
      MK_UNROLL for (int& sum : sums) sum = dot4(sum, codes, sum);
    }
    MK_UNROLL for (int sum : sums) all ^= sum;
    if (all == never) *data = 0;
  }
};

// Launches a second, at best. A run is long enough to hide the wait for the device.
template <class Probe>
double best_rate(const Device& device, int blocks, const Probe& probe) {
  constexpr double kShortest = 0.02;
  constexpr int kRuns = 5;
  const auto seconds_of = [&](int launches) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < launches; i++) launch(device, {blocks}, probe);
    device.wait();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  seconds_of(1);  // which may compile the kernel
  int launches = 1;
  while (seconds_of(launches) < kShortest) launches *= 2;
  double best = 0;
  for (int run = 0; run < kRuns; run++) best = most(best, launches / seconds_of(launches));
  return best;
}

}  // namespace

mk_limits measure_limits(const Device& device) {
  // Several times the largest cache, if an engine has left that much.
  const int64_t bytes = least(int64_t(device.slab_bytes()), device.facts().free_bytes / 2);
  const int reads = most(int(bytes / ReadProbe::kBlockBytes), 1), dots = 32 * device.units();
  const size_t size = size_t(reads) * ReadProbe::kBlockBytes;
  const Device::Memory memory = device.allocate(size, "measuring the device");
  device.zero(memory.get(), size);
  const double reading = best_rate(device, reads, ReadProbe{memory.get()});
  const double multiplying = best_rate(device, dots, DotProbe{memory.get(), 0x01fd0502u, 1 << 30});
  return {reading * double(size), multiplying * dots * DotProbe::kBlockProducts};
}

}  // namespace mk::gpu
