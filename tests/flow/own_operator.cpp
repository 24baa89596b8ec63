// A user's own operator: the node my.ops::Leaky. docs/operators.md shows this file.
#include <tvm/ffi/tvm_ffi.h>

#include <cstdlib>

using namespace tvm::ffi;
using Named = Map<String, Any>;

struct Heap {
  void AllocData(DLTensor* t) { t->data = std::malloc(GetDataSize(*t)); }
  void FreeData(DLTensor* t) { std::free(t->data); }
};

Array<Tensor> Leaky(Array<Tensor> inputs, Named attributes) {
  const Tensor x = inputs[0];
  TVM_FFI_CHECK(x.dtype() == (DLDataType{kDLFloat, 32, 1}), TypeError) << "x must be float32";
  const float slope = attributes["slope"].cast<double>();
  const Tensor y = Tensor::FromNDAlloc(Heap{}, x.shape(), x.dtype(), x.device());
  const auto* in = static_cast<const float*>(x.data_ptr());
  auto* out = static_cast<float*>(y.data_ptr());
  for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = in[i] < 0 ? slope * in[i] : in[i];
  return {y};
}

String LeakyDeclines(Array<Named> inputs, Named attributes) {
  return inputs.size() == 1 && attributes.count("slope") ? "" : "it needs one input and a slope";
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(my_ops_Leaky, Leaky);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(my_ops_Leaky_declines, LeakyDeclines);
