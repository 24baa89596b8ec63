#include <cuda_runtime_api.h>

#include "devices.h"

int modelkiln_devices(char* text, int size) {
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  std::string lines;
  for (int i = 0; status == cudaSuccess && i < count; ++i) {
    cudaDeviceProp device{};
    status = cudaGetDeviceProperties(&device, i);
    lines += std::to_string(device.major) + "." + std::to_string(device.minor);
    lines += std::string("\t") + device.name + "\n";
  }
  if (status != cudaSuccess) return Report(text, size, 0, cudaGetErrorString(status));
  return Report(text, size, count, count ? lines : "CUDA lists none");
}
