// Prints "capability 8.6" for each of this machine's CUDA devices, or why there is none.
// It opens the driver itself, so it builds and runs where there is no driver.

#include <dlfcn.h>

#include <cstdio>

template <typename... Arguments>
static bool Call(void* driver, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  const int status = function ? function(arguments...) : -1;
  if (status != 0) std::printf("%s failed with status %d.\n", name, status);
  return status == 0;
}

int main() {
  constexpr int kMajor = 75, kMinor = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) {
    std::puts(dlerror());
    return 1;
  }
  int count = 0;
  if (!Call(driver, "cuInit", 0u) || !Call(driver, "cuDeviceGetCount", &count)) return 1;
  for (int i = 0; i < count; ++i) {
    int device, major, minor;
    if (!Call(driver, "cuDeviceGet", &device, i) ||
        !Call(driver, "cuDeviceGetAttribute", &major, kMajor, device) ||
        !Call(driver, "cuDeviceGetAttribute", &minor, kMinor, device)) {
      return 1;
    }
    std::printf("capability %d.%d\n", major, minor);
  }
}
