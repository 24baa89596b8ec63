// Prints the features of a CPU whose CPUID shows everything: `decode XCR0`.

#include <cstdio>
#include <cstdlib>

#include "cpu_features.h"

int main(int, char** argv) {
  const char* names[64];
  modelkiln::FeatureList features{names, 64};
  modelkiln::DecodeX86({~0u, ~0u, ~0u, ~0u, ~0u, std::strtoull(argv[1], nullptr, 0)}, features);
  for (int i = 0; i < features.count; ++i) std::puts(names[i]);
}
