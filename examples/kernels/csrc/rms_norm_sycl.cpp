// A work group takes one row. The arrays are the host's: buffers copy them to the device and back.

#include <sycl/sycl.hpp>

#include "rms_norm.h"

constexpr size_t kItems = 64;

void RmsNorm(const RmsNormArguments& a, void*) {
  static auto* queue = new sycl::queue;  // never destroyed, as the run time may have ended by then
  const size_t rows = a.rows, columns = a.columns;
  const float epsilon = a.epsilon;
  sycl::buffer<float> xs(a.x, rows * columns), weights(a.weight, columns);
  sycl::buffer<float> outs(a.out, rows * columns);
  queue->submit([&](sycl::handler& handler) {
    sycl::accessor x(xs, handler, sycl::read_only), weight(weights, handler, sycl::read_only);
    sycl::accessor out(outs, handler, sycl::write_only);
    handler.parallel_for(sycl::nd_range<1>(rows * kItems, kItems), [=](sycl::nd_item<1> item) {
      const size_t start = item.get_group(0) * columns, first = item.get_local_id(0);
      float sum = 0;
      for (size_t i = first; i < columns; i += kItems) sum += x[start + i] * x[start + i];
      sum = sycl::reduce_over_group(item.get_group(), sum, sycl::plus<float>());
      const float scale = sycl::rsqrt(sum / columns + epsilon);
      for (size_t i = first; i < columns; i += kItems) {
        out[start + i] = x[start + i] * scale * weight[i];
      }
    });
  });
  queue->wait_and_throw();
}

const char* Variant() { return MODELKILN_VARIANT; }
