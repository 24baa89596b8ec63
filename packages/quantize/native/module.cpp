// Python's view of the kernels: checks shapes, picks a tier and releases the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

namespace py = pybind11;

namespace modelkiln {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// The tiers that this CPU and its operating system can run, fastest first.
std::vector<std::pair<std::string, const Kernels*>> Tiers() {
  std::vector<std::pair<std::string, const Kernels*>> tiers;
#ifdef HAS_AVX2_TIER
  if (__builtin_cpu_supports("avx2")) tiers.emplace_back("avx2", &avx2::kKernels);
#endif
  tiers.emplace_back("baseline", &baseline::kKernels);
  return tiers;
}

const Kernels& TierNamed(const std::string& wanted) {
  for (const auto& [name, kernels] : Tiers()) {
    if (name == wanted) return *kernels;
  }
  throw py::value_error("this CPU has no tier " + wanted);
}

Rows AsRows(const Array<uint8_t>& bytes, int onnx_type) {
  const Type type = static_cast<Type>(onnx_type);
  if (type != Type::kFloat32 && type != Type::kFloat16 && type != Type::kBFloat16) {
    throw py::value_error("weights must be float32, float16 or bfloat16");
  }
  const py::ssize_t width = type == Type::kFloat32 ? 4 : 2;
  if (bytes.ndim() != 2 || bytes.shape(1) % width) {
    throw py::value_error("weights must be rows of whole values");
  }
  return {bytes.data(), type, static_cast<size_t>(bytes.shape(0)),
          static_cast<size_t>(bytes.shape(1) / width)};
}

const float* Checked(const Array<float>& values, size_t size, const std::string& name) {
  if (static_cast<size_t>(values.size()) != size) {
    throw py::value_error(name + " must have " + std::to_string(size) + " values");
  }
  return values.data();
}

py::tuple Quantize(const std::string& tier, const Array<uint8_t>& bytes, int onnx_type, int bits,
                   const Array<float>& row_scales, const Array<float>& column_scales,
                   const Array<float>& importance, const Array<float>& levels) {
  if (bits != 4 && bits != 8) throw py::value_error("bits must be 4 or 8");
  const Kernels& kernels = TierNamed(tier);
  const Rows weights = AsRows(bytes, onnx_type);
  const Search search{bits,
                      Checked(row_scales, weights.rows, "row_scales"),
                      Checked(column_scales, weights.columns, "column_scales"),
                      Checked(importance, weights.columns, "importance"),
                      levels.data(),
                      static_cast<size_t>(levels.size())};
  const size_t blocks = (weights.columns + kBlock - 1) / kBlock;
  Array<uint8_t> codes({weights.rows, blocks, kBlock * bits / 8});
  Array<uint16_t> scales({weights.rows, blocks});
  {
    uint8_t* codes_out = codes.mutable_data();
    uint16_t* scales_out = scales.mutable_data();
    py::gil_scoped_release released;
    kernels.quantize(weights, search, codes_out, scales_out);
  }
  return py::make_tuple(codes, scales);
}

py::tuple Measure(const std::string& tier, const Array<uint8_t>& bytes, int onnx_type,
                  const Array<float>& importance) {
  const Kernels& kernels = TierNamed(tier);
  const Rows weights = AsRows(bytes, onnx_type);
  const float* weighting = Checked(importance, weights.columns, "importance");
  Array<float> by_column(weights.columns), by_row(weights.rows);
  {
    float *columns_out = by_column.mutable_data(), *rows_out = by_row.mutable_data();
    py::gil_scoped_release released;
    kernels.measure(weights, weighting, columns_out, rows_out);
  }
  return py::make_tuple(by_column, by_row);
}

}  // namespace
}  // namespace modelkiln

PYBIND11_MODULE(_kernels, module) {
  module.def("tiers", [] {
    std::vector<std::string> names;
    for (const auto& tier : modelkiln::Tiers()) names.push_back(tier.first);
    return names;
  });
  module.def("quantize", modelkiln::Quantize);
  module.def("measure", modelkiln::Measure);
}
