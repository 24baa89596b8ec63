// Reports the CPU's features. Compiled for the baseline tier, so it is safe to load anywhere.

#include "cpu_features.h"

#if defined(__x86_64__)
#include <cpuid.h>

static void Detect(modelkiln::FeatureList& features) {
  modelkiln::X86Registers r{};
  uint32_t unused, last_subleaf;
  __get_cpuid(1, &unused, &unused, &r.leaf1_ecx, &r.leaf1_edx);
  if (__get_cpuid_count(7, 0, &last_subleaf, &r.leaf7_ebx, &r.leaf7_ecx, &unused) &&
      last_subleaf >= 1) {
    __get_cpuid_count(7, 1, &r.leaf7_1_eax, &unused, &unused, &unused);
  }
  if (modelkiln::Bit(r.leaf1_ecx, modelkiln::kOsxsaveBit)) {  // otherwise XGETBV is illegal
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    r.xcr0 = uint64_t{high} << 32 | low;
  }
  modelkiln::DecodeX86(r, features);
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static void Detect(modelkiln::FeatureList& features) {
  modelkiln::DecodeArm(getauxval(AT_HWCAP), getauxval(AT_HWCAP2), features);
}

#else
#error "CPU features can be read only on x86-64, and on aarch64 under Linux."
#endif

// Stores up to `capacity` names, which are never freed, and returns how many.
extern "C" __attribute__((visibility("default"))) int modelkiln_cpu_features(const char** names,
                                                                             int capacity) {
  modelkiln::FeatureList features{names, capacity};
  Detect(features);
  return features.count;
}
