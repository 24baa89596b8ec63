// Python's view of the kernels: checks shapes, picks a tier and releases the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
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

template <class T>
const T* Checked(const Array<T>& values, size_t size, const std::string& name) {
  if (static_cast<size_t>(values.size()) != size) {
    throw py::value_error(name + " must have " + std::to_string(size) + " values");
  }
  return values.data();
}

Format AsFormat(const Rows& weights, int bits, size_t block, const Array<float>& row_scales,
                const Array<float>& column_scales) {
  if (bits != 4 && bits != 8) throw py::value_error("bits must be 4 or 8");
  if (block < 16 || block > 256 || (block & (block - 1))) {
    throw py::value_error("block must be 16, 32, 64, 128 or 256");
  }
  return {bits, block, Checked(row_scales, weights.rows, "row_scales"),
          Checked(column_scales, weights.columns, "column_scales")};
}

template <bool kZeroPoints>
py::tuple Quantize(const std::string& tier, const Array<uint8_t>& bytes, int onnx_type, int bits,
                   const Array<float>& row_scales, const Array<float>& column_scales,
                   const Array<float>& importance, const Array<float>& levels, size_t block) {
  const Kernels& kernels = TierNamed(tier);
  const Rows weights = AsRows(bytes, onnx_type);
  const Format format = AsFormat(weights, bits, block, row_scales, column_scales);
  const Search search{Checked(importance, weights.columns, "importance"), levels.data(),
                      static_cast<size_t>(levels.size())};
  const size_t blocks = (weights.columns + block - 1) / block;
  Array<uint8_t> codes({weights.rows, blocks, block * bits / 8});
  Array<uint16_t> scales({weights.rows, blocks});
  Array<uint8_t> zero_points({kZeroPoints ? weights.rows : 0, blocks});
  Error error;
  {
    const Output out{codes.mutable_data(), scales.mutable_data(),
                     kZeroPoints ? zero_points.mutable_data() : nullptr};
    py::gil_scoped_release released;
    error = kernels.quantize(weights, format, search, out);
  }
  const py::tuple sums = py::make_tuple(error.squared_error, error.squared_norm);
  if (kZeroPoints) return py::make_tuple(codes, scales, zero_points, sums);
  return py::make_tuple(codes, scales, sums);
}

py::tuple Compare(const std::string& tier, const Array<uint8_t>& bytes, int onnx_type, int bits,
                  size_t block, const Array<float>& row_scales, const Array<float>& column_scales,
                  const Array<uint8_t>& codes, const Array<uint16_t>& scales,
                  const std::optional<Array<uint8_t>>& zero_points) {
  const Kernels& kernels = TierNamed(tier);
  const Rows weights = AsRows(bytes, onnx_type);
  const Format format = AsFormat(weights, bits, block, row_scales, column_scales);
  const size_t blocks = weights.rows * ((weights.columns + block - 1) / block);
  const Input input{Checked(codes, blocks * block * bits / 8, "codes"),
                    Checked(scales, blocks, "scales"),
                    zero_points ? Checked(*zero_points, blocks, "zero_points") : nullptr};
  Error error;
  {
    py::gil_scoped_release released;
    error = kernels.compare(weights, format, input);
  }
  return py::make_tuple(error.squared_error, error.squared_norm);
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
  const auto define = [&](const char* name, auto function) {
    using py::literals::operator""_a;
    module.def(name, function, "tier"_a, "rows"_a, "onnx_type"_a, "bits"_a, "row_scales"_a,
               "column_scales"_a, "importance"_a, "levels"_a, "block"_a = 32);
  };
  define("quantize", modelkiln::Quantize<false>);
  define("quantize_with_zero_points", modelkiln::Quantize<true>);
  module.def("compare", modelkiln::Compare);
  module.def("measure", modelkiln::Measure);
}
