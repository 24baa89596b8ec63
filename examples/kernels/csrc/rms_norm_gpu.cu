// For CUDA and for ROCm: a block of threads takes one row.

#include <stdexcept>

#include "rms_norm.h"

#ifdef ROCM_KERNEL
#include <hip/hip_runtime.h>
#define RUNTIME(name) hip##name
#else
#define RUNTIME(name) cuda##name
#endif

constexpr int kThreads = 256;

__global__ void RmsNormKernel(RmsNormArguments a) {
  __shared__ float sums[kThreads];
  const int thread = threadIdx.x;
  const float* x = a.x + blockIdx.x * a.columns;
  float* out = a.out + blockIdx.x * a.columns;
  float sum = 0;
  for (int64_t i = thread; i < a.columns; i += kThreads) sum += x[i] * x[i];
  sums[thread] = sum;
  __syncthreads();
  for (int half = kThreads / 2; half > 0; half /= 2) {
    if (thread < half) sums[thread] += sums[thread + half];
    __syncthreads();
  }
  const float scale = rsqrtf(sums[0] / a.columns + a.epsilon);
  for (int64_t i = thread; i < a.columns; i += kThreads) out[i] = x[i] * scale * a.weight[i];
}

void RmsNorm(const RmsNormArguments& a, void* stream) {
  RmsNormKernel<<<a.rows, kThreads, 0, static_cast<RUNTIME(Stream_t)>(stream)>>>(a);
  if (const auto status = RUNTIME(GetLastError)()) {
    throw std::runtime_error(RUNTIME(GetErrorString)(status));
  }
}

const char* Variant() { return MODELKILN_VARIANT; }
