// Calls a built library, where Python would be slow to emulate: `call features|dot LIBRARY`.

#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstring>

int main(int, char** argv) {
  void* library = dlopen(argv[2], RTLD_NOW);
  if (!library) return std::puts(dlerror()), 1;
  if (!std::strcmp(argv[1], "features")) {
    const char* names[64];
    auto probe = (int (*)(const char**, int))dlsym(library, "modelkiln_cpu_features");
    for (int i = 0, count = probe(names, 64); i < count; ++i) std::puts(names[i]);
  } else {
    int8_t values[256];
    for (int i = 0; i < 256; ++i) values[i] = i - 128;
    auto dot = (int32_t (*)(const int8_t*, const int8_t*, int))dlsym(library, "dot");
    std::printf("%d\n", dot(values, values, 256));
  }
}
