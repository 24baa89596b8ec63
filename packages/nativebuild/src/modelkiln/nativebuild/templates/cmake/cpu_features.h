// From register values to feature names. Nothing here touches the CPU, so any values can be tested.
#pragma once

#include <cstdint>

namespace modelkiln {

struct FeatureList {
  const char** names;
  int capacity;
  int count = 0;

  void Add(const char* name, bool present) {
    if (present && count < capacity) names[count++] = name;
  }
};

// CPUID's leaves 1, 7.0 and 7.1, and XCR0. What the CPU cannot report is zero.
struct X86Registers {
  uint32_t leaf1_ecx, leaf1_edx, leaf7_ebx, leaf7_ecx, leaf7_1_eax;
  uint64_t xcr0;
};

constexpr bool Bit(uint64_t word, int index) { return (word >> index) & 1; }

constexpr int kOsxsaveBit = 27;  // in leaf1_ecx: the system has turned XGETBV on

inline void DecodeX86(const X86Registers& r, FeatureList& features) {
  // CPUID tells what the chip has, and XCR0 which registers the system saves on a task switch.
  constexpr uint64_t kYmmState = 0x06;  // XMM and the upper halves of YMM
  constexpr uint64_t kZmmState = 0xe0;  // mask registers, upper halves of ZMM, ZMM16 to 31
  const uint64_t saved = Bit(r.leaf1_ecx, kOsxsaveBit) ? r.xcr0 : 0;
  const bool avx = Bit(r.leaf1_ecx, 28) && (saved & kYmmState) == kYmmState;
  const bool avx512 = avx && Bit(r.leaf7_ebx, 16) && (saved & kZmmState) == kZmmState;

  features.Add("sse2", Bit(r.leaf1_edx, 26));
  features.Add("sse3", Bit(r.leaf1_ecx, 0));
  features.Add("ssse3", Bit(r.leaf1_ecx, 9));
  features.Add("sse4.1", Bit(r.leaf1_ecx, 19));
  features.Add("sse4.2", Bit(r.leaf1_ecx, 20));
  features.Add("popcnt", Bit(r.leaf1_ecx, 23));
  features.Add("avx", avx);
  features.Add("fma", avx && Bit(r.leaf1_ecx, 12));
  features.Add("f16c", avx && Bit(r.leaf1_ecx, 29));
  features.Add("avx2", avx && Bit(r.leaf7_ebx, 5));
  features.Add("avxvnni", avx && Bit(r.leaf7_1_eax, 4));
  features.Add("avx512f", avx512);
  features.Add("avx512dq", avx512 && Bit(r.leaf7_ebx, 17));
  features.Add("avx512bw", avx512 && Bit(r.leaf7_ebx, 30));
  features.Add("avx512vl", avx512 && Bit(r.leaf7_ebx, 31));
  features.Add("avx512vnni", avx512 && Bit(r.leaf7_ecx, 11));
}

// Linux's AT_HWCAP and AT_HWCAP2. The bits are spelled out because older C libraries lack them.
inline void DecodeArm(uint64_t hwcap, uint64_t hwcap2, FeatureList& features) {
  features.Add("neon", Bit(hwcap, 1));
  features.Add("dotprod", Bit(hwcap, 20));
  features.Add("i8mm", Bit(hwcap2, 13));
}

}  // namespace modelkiln
