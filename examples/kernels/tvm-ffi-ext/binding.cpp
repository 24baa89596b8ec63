// Checks the arguments, and calls the kernel of the back end that is being built.

#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/tvm_ffi.h>

#include "rms_norm.h"

namespace {

using tvm::ffi::TensorView;

#if defined(CUDA_KERNEL)
constexpr DLDeviceType kMemory = kDLCUDA;
#elif defined(ROCM_KERNEL)
constexpr DLDeviceType kMemory = kDLROCM;
#else
constexpr DLDeviceType kMemory = kDLCPU;  // for SYCL too, whose kernel copies
#endif

// tvm-ffi passes on any array, a strided one too.
float* Data(TensorView array, const char* name, int dimensions) {
  constexpr DLDataType kFloat32{kDLFloat, 32, 1};
  TVM_FFI_CHECK(array.dtype() == kFloat32, TypeError) << name << " must be float32";
  TVM_FFI_CHECK(array.ndim() == dimensions, ValueError)
      << name << " must have " << dimensions << " dimensions";
  TVM_FFI_CHECK(array.IsContiguous(), ValueError) << name << " must be contiguous";
  TVM_FFI_CHECK(array.device().device_type == kMemory, ValueError)
      << name << " is not on a device that " << Variant() << " takes";
  return reinterpret_cast<float*>(static_cast<char*>(array.data_ptr()) + array.byte_offset());
}

void CheckedRmsNorm(TensorView out, TensorView x, TensorView weight, double epsilon) {
  const RmsNormArguments a{Data(out, "out", 2), Data(x, "x", 2), Data(weight, "weight", 1),
                           x.size(0),           x.size(1),       static_cast<float>(epsilon)};
  TVM_FFI_CHECK(out.size(0) == a.rows && out.size(1) == a.columns && weight.size(0) == a.columns,
                ValueError)
      << "out must have the shape of x, and weight that of one row";
  if (x.numel() > 0) RmsNorm(a, TVMFFIEnvGetStream(kMemory, x.device().device_id));
}

tvm::ffi::String VariantName() { return Variant(); }

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rms_norm, CheckedRmsNorm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(variant, VariantName);
