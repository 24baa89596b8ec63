// All that differs between CUDA, HIP and SYCL. Only this and the two port_*.h name a vendor.
//
// `vendor` has the host's calls, which only gpu/device.cpp and gpu/kernel.h make. The rest is for
// kernels, which include gpu/kernel.h.
#pragma once

#include <cmath>
#include <cstring>
#include <string>

#include "plan/failure.h"
#include "plan/layout.h"

#define MK_UNROLL _Pragma("unroll")
#define MK_ROLLED _Pragma("unroll 1")

#if defined(SYCL_LANGUAGE_VERSION)
#include "gpu/port_sycl.h"
#else
#include "gpu/port_cuda_hip.h"
#endif
