// Python's view of the feedback kernel: checks shapes, picks a tier and releases the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <string>

#include "feedback.h"

namespace py = pybind11;

namespace modelkiln::feedback {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

auto TierNamed(const std::string& tier) {
#ifdef HAS_AVX2_TIER
  if (tier == "avx2" && __builtin_cpu_supports("avx2")) return &avx2::Round;
#endif
  if (tier != "baseline") throw py::value_error("this CPU has no tier " + tier);
  return &baseline::Round;
}

py::tuple RoundBlock(const std::string& tier, const Array<float>& weights,
                     const Array<float>& carried, const Array<float>& feedback,
                     const Array<float>& costs, int bits, bool zero_points,
                     const Array<float>& levels) {
  const auto round = TierNamed(tier);
  if (bits != 4 && bits != 8) throw py::value_error("bits must be 4 or 8");
  if (weights.ndim() != 2 || static_cast<size_t>(weights.shape(0)) > kLargestBlock) {
    throw py::value_error("weights must be [columns, rows], with at most 256 columns");
  }
  const py::ssize_t columns = weights.shape(0), rows = weights.shape(1);
  if (carried.size() != weights.size() || feedback.size() != columns * columns ||
      costs.size() != columns || levels.size() == 0) {
    throw py::value_error("carried, feedback and costs must fit the weights, with some levels");
  }
  Array<uint8_t> codes({columns, rows}), zeros(rows);
  Array<float> errors({columns, rows}), scales(rows), losses(rows);
  const Block block{static_cast<size_t>(columns),
                    static_cast<size_t>(rows),
                    weights.data(),
                    carried.data(),
                    feedback.data(),
                    costs.data()};
  const Search search{bits, zero_points, levels.data(), static_cast<size_t>(levels.size())};
  const Result result{codes.mutable_data(), errors.mutable_data(), scales.mutable_data(),
                      zeros.mutable_data(), losses.mutable_data()};
  {
    py::gil_scoped_release released;
    round(block, search, result);
  }
  return py::make_tuple(codes, errors, scales, zeros, losses);
}

}  // namespace
}  // namespace modelkiln::feedback

PYBIND11_MODULE(_feedback, module) { module.def("round_block", modelkiln::feedback::RoundBlock); }
