#include <hip/hip_runtime_api.h>

#include "devices.h"

int modelkiln_devices(char* text, int size) {
  int count = 0;
  hipError_t status = hipGetDeviceCount(&count);
  std::string lines;
  for (int i = 0; status == hipSuccess && i < count; ++i) {
    hipDeviceProp_t device{};
    status = hipGetDeviceProperties(&device, i);
    lines += std::string(device.gcnArchName) + "\t" + device.name + "\n";
  }
  if (status != hipSuccess) return Report(text, size, 0, hipGetErrorString(status));
  return Report(text, size, count, count ? lines : "HIP lists none");
}
