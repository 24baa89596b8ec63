#include <sycl/device.hpp>

#include "devices.h"

int modelkiln_devices(char* text, int size) try {
  int count = 0;
  std::string lines;
  for (const sycl::device& device : sycl::device::get_devices()) {
    lines += device.is_gpu() ? "gpu\t" : device.is_cpu() ? "cpu\t" : "other\t";
    lines += device.get_info<sycl::info::device::name>() + "\n";
    ++count;
  }
  return Report(text, size, count, count ? lines : "SYCL lists none");
} catch (const std::exception& error) {
  return Report(text, size, 0, error.what());
}
