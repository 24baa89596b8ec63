// A node's arguments, as modelkiln passes them. Nothing here is about quantization, so a library
// of other operators can start from this file.
#pragma once

#include <tvm/ffi/tvm_ffi.h>

#include <cstdint>
#include <initializer_list>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace graph {

namespace ffi = tvm::ffi;

using Sizes = std::vector<int64_t>;
using Attributes = ffi::Map<ffi::String, ffi::Any>;
using Outputs = ffi::Array<ffi::Tensor>;

// Thrown by a check. Before a run it declines the node, and in a run it is a ValueError.
struct Refusal {
  std::string reason;
};

inline void Require(bool holds, std::string_view subject, std::string_view rule) {
  if (!holds) throw Refusal{std::string(subject) + " " + std::string(rule)};
}

// A tensor, or before a run what the graph says of it. What is not known yet passes each check,
// and is checked when the tensor comes.
class Input {
 public:
  Input(const ffi::Array<ffi::Any>& inputs, size_t index, const char* name) : name_(name) {
    if (index >= inputs.size() || inputs[index] == nullptr) return;
    given_ = true;
    if (const auto tensor = inputs[index].try_cast<ffi::Tensor>()) {
      Require(tensor->device().device_type == kDLCPU, name, "must be in the CPU's memory");
      Require(tensor->numel() == 0 || tensor->IsContiguous(), name, "must be contiguous");
      dtype_ = ffi::DLDataTypeToString(tensor->dtype());
      shape_ = Sizes(tensor->shape().begin(), tensor->shape().end());
      data_ = static_cast<char*>(tensor->data_ptr()) + tensor->byte_offset();
      is_tensor_ = true;
    } else if (const auto facts = inputs[index].try_cast<Attributes>()) {
      if (const auto dtype = facts->at("dtype").try_cast<ffi::String>()) dtype_ = *dtype;
      if (const auto shape = facts->at("shape").try_cast<ffi::Array<int64_t>>()) {
        shape_ = Sizes(shape->begin(), shape->end());
      }
    } else {
      Require(false, name, "must be a tensor");
    }
  }

  explicit operator bool() const { return given_; }
  const char* name() const { return name_; }
  const std::string& dtype() const { return dtype_; }  // empty if it is not known
  const Sizes& shape() const { return *shape_; }
  int64_t rank() const { return shape_ ? static_cast<int64_t>(shape_->size()) : -1; }

  // -1 if it is not known. A negative axis counts from the end.
  int64_t size(int64_t axis) const {
    if (!shape_) return -1;
    Require(-rank() <= axis && axis < rank(), name_, "has no axis " + std::to_string(axis));
    return (*shape_)[axis < 0 ? axis + rank() : axis];
  }

  int64_t count() const {
    if (!shape_) return -1;
    int64_t product = 1;
    for (int64_t size : *shape_) {
      if (size < 0) return -1;
      product *= size;
    }
    return product;
  }

  template <typename T = void>
  T* data() const {
    Require(is_tensor_ || !given_, name_, "must be a tensor");
    return static_cast<T*>(data_);
  }

  const Input& Needed() const {
    Require(given_, name_, "is missing");
    return *this;
  }

  const Input& Is(std::initializer_list<std::string_view> dtypes) const {
    std::string list;
    for (std::string_view dtype : dtypes) {
      if (dtype_.empty() || dtype_ == dtype) return *this;
      list += (list.empty() ? "" : " or ") + std::string(dtype);
    }
    throw Refusal{name_ + (" must be " + list + ", not " + dtype_)};
  }

  const Input& Ranks(int64_t least, int64_t most) const {
    Require(!shape_ || (least <= rank() && rank() <= most), name_,
            "cannot have " + std::to_string(rank()) + " dimensions");
    return *this;
  }

  const Input& Holds(int64_t wanted) const {
    Require(wanted < 0 || count() < 0 || count() == wanted, name_,
            "must hold " + std::to_string(wanted) + " values, not " + std::to_string(count()));
    return *this;
  }

  const Input& EndsIn(int64_t wanted) const {
    Require(wanted < 0 || size(-1) < 0 || size(-1) == wanted, name_,
            "must have " + std::to_string(wanted) + " columns, not " + std::to_string(size(-1)));
    return *this;
  }

 private:
  const char* name_;
  bool given_ = false, is_tensor_ = false;
  std::string dtype_;
  std::optional<Sizes> shape_;
  void* data_ = nullptr;
};

inline int64_t Integer(const Attributes& attributes, const char* name, int64_t otherwise) {
  const auto found = attributes.Get(name);
  return found ? found->cast<int64_t>() : otherwise;
}

inline ffi::Tensor Empty(const Sizes& shape, const std::string& dtype) {
  struct Memory {
    const std::align_val_t alignment{64};
    void AllocData(DLTensor* t) { t->data = operator new(ffi::GetDataSize(*t), alignment); }
    void FreeData(DLTensor* t) { operator delete(t->data, alignment); }
  };
  return ffi::Tensor::FromNDAlloc(Memory{}, ffi::ShapeView(shape.data(), shape.size()),
                                  ffi::StringToDLDataType(dtype), DLDevice{kDLCPU, 0});
}

// An operator is a class whose constructor checks the arguments, and whose Run computes.
template <typename Operator>
Outputs Run(ffi::Array<ffi::Any> inputs, Attributes attributes) {
  try {
    return Operator(inputs, attributes).Run();
  } catch (const Refusal& refusal) {
    throw ffi::Error("ValueError", refusal.reason, "");
  }
}

template <typename Operator>
ffi::String Declines(ffi::Array<ffi::Any> inputs, Attributes attributes) {
  try {
    Operator checked(inputs, attributes);
    return "";
  } catch (const Refusal& refusal) {
    return refusal.reason;
  }
}

}  // namespace graph

#define EXPORT_OPERATOR(name, Operator)                      \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, graph::Run<Operator>); \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(name##_declines, graph::Declines<Operator>)
