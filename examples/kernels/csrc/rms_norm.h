// Each back end defines these functions, and each variant links one back end.
#pragma once

#include <cstdint>

// out[r][c] = x[r][c] * weight[c] / sqrt(mean of x[r]'s squares + epsilon)
struct RmsNormArguments {
  float* out;           // [rows, columns]
  const float* x;       // [rows, columns]
  const float* weight;  // [columns]
  int64_t rows, columns;
  float epsilon;
};

// `stream` is the caller's, or null. A failure is thrown.
void RmsNorm(const RmsNormArguments& arguments, void* stream);

// Such as "cpu_avx2".
const char* Variant();
