// Loads a runner library for Python. Compiled for the baseline ISA, so it is safe on any CPU.
#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runner_abi.h"

namespace py = pybind11;

namespace {

// Version 3 only adds to this one: kinds of operation, a tensor's `blocks`, and the end of mk_step.
// Version 4 adds the end of mk_runner.
constexpr int kOldestAbi = 2, kAbiWithDevices = 4;

// A contiguous Python buffer, or None, as an array of T. Holding it keeps its memory in place.
template <class T>
class Array {
 public:
  explicit Array(const py::object& source) {
    if (source.is_none()) return;
    const int flags = std::is_const_v<T> ? PyBUF_SIMPLE : PyBUF_WRITABLE;
    if (PyObject_GetBuffer(source.ptr(), &view_, flags) != 0) throw py::error_already_set();
    if (view_.len % sizeof(T) ||
        (view_.len && reinterpret_cast<uintptr_t>(view_.buf) % alignof(T))) {
      PyBuffer_Release(&view_);
      throw py::value_error("A buffer is misaligned, or does not hold a whole number of records.");
    }
  }
  Array(const Array&) = delete;
  ~Array() { PyBuffer_Release(&view_); }

  T* data() const { return static_cast<T*>(view_.buf); }
  int64_t size() const { return view_.len / sizeof(T); }

 private:
  Py_buffer view_{};
};

// What a system or a driver says need not be UTF-8.
std::string text(const char* bytes) {
  return py::str(py::bytes(bytes).attr("decode")("utf-8", "replace"));
}

[[noreturn]] void raise(mk_status status, const std::string& message) {
  py::object type = py::module_::import("modelkiln.engine._native").attr("Failure");
  PyErr_SetObject(type.ptr(), py::make_tuple(int(status), message).ptr());
  throw py::error_already_set();
}

template <class Call>
void call_without_gil(Call call) {
  mk_error error;
  mk_status status;
  {
    py::gil_scoped_release release;
    status = call(&error);
  }
  if (status != MK_OK) raise(status, text(error.message));
}

// All but the weights' address and the threads. It refers to `ops` and `buffer_widths`.
mk_plan make_plan(const Array<const mk_op>& ops, const std::vector<int32_t>& buffer_widths,
                  int64_t weight_bytes, std::array<int32_t, 3> logits, int max_rows, int page_count,
                  int cache_type) {
  mk_plan plan{};
  plan.ops = ops.data();
  plan.op_count = int32_t(std::min<int64_t>(ops.size(), INT32_MAX));
  plan.buffer_widths = buffer_widths.data();
  plan.buffer_count = int32_t(buffer_widths.size());
  plan.weight_bytes = weight_bytes;
  plan.logits = {logits[0], logits[1], logits[2]};
  plan.max_rows = max_rows;
  plan.page_count = page_count;
  plan.cache_type = cache_type;
  plan.threads = 1;
  return plan;
}

// The library is never unloaded: its sessions may outlive this object.
struct Runner {
  explicit Runner(const std::string& path) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = library ? dlsym(library, "modelkiln_runner") : nullptr;
    if (!entry) raise(MK_FAILED, text(dlerror()));
    api = reinterpret_cast<decltype(&modelkiln_runner)>(entry)();
    if (api->abi_version < kOldestAbi || api->abi_version > MK_ABI_VERSION) {
      raise(MK_FAILED, "it has interface version " + std::to_string(api->abi_version) +
                           ", and this modelkiln needs " + std::to_string(MK_ABI_VERSION));
    }
  }

  std::pair<double, double> measure_limits(int threads) const {
    mk_limits limits;
    call_without_gil([&](mk_error* error) { return api->measure_limits(threads, &limits, error); });
    return {limits.read_bytes_per_s, limits.int8_macs_per_s};
  }

  bool has_device() const { return api->abi_version >= kAbiWithDevices && api->device; }

  std::optional<mk_device> device() const {
    if (!has_device()) return std::nullopt;
    mk_device found;
    call_without_gil([&](mk_error* error) { return api->device(&found, error); });
    return found;
  }

  int64_t session_bytes(const py::object& ops, const std::vector<int32_t>& buffer_widths,
                        int64_t weight_bytes, std::array<int32_t, 3> logits, int max_rows,
                        int page_count, int cache_type) const {
    if (!has_device()) return 0;
    const Array<const mk_op> op_array(ops);
    const mk_plan plan =
        make_plan(op_array, buffer_widths, weight_bytes, logits, max_rows, page_count, cache_type);
    int64_t bytes;
    call_without_gil([&](mk_error* error) { return api->session_bytes(&plan, &bytes, error); });
    return bytes;
  }

  const mk_runner* api;
};

// An adapter's data, held in place. A runner with a device has its copy for as long.
class Adapter {
 public:
  // With no `keeper`, the session reads the data where it is.
  Adapter(const py::object& data, const mk_runner* keeper, mk_session* session)
      : data_(data), keeper_(keeper), session_(session) {
    if (!keeper_) return;
    const mk_adapter adapter = record();
    call_without_gil(
        [&](mk_error* error) { return keeper_->keep_adapter(session_, &adapter, error); });
  }

  // The GIL is kept, as this may run in a finalizer. A step that it waits for does not need it.
  ~Adapter() {
    const mk_adapter adapter = record();
    if (keeper_) keeper_->forget_adapter(session_, &adapter);
  }

  mk_adapter record() const { return {data_.data(), data_.size()}; }

 private:
  const Array<const char> data_;
  const mk_runner* keeper_;
  mk_session* session_;
};

class Session {
 public:
  Session(const Runner& runner, const py::object& ops, const std::vector<int32_t>& buffer_widths,
          const py::object& weights, std::array<int32_t, 3> logits, int max_rows, int page_count,
          int cache_type, int threads)
      : api_(runner.api), on_device_(runner.has_device()), weights_(std::in_place, weights) {
    const Array<const mk_op> op_array(ops);
    op_count_ = op_array.size();
    // An older runner refuses every other addition itself, but would take these for plain blocks.
    if (api_->abi_version == kOldestAbi &&
        std::any_of(op_array.data(), op_array.data() + op_count_,
                    [](const mk_op& op) { return op.weight.blocks != 0; })) {
      raise(MK_INVALID, "a matrix's blocks are unknown to this runner");
    }
    mk_plan plan = make_plan(op_array, buffer_widths, weights_->size(), logits, max_rows,
                             page_count, cache_type);
    plan.weights = weights_->data();
    plan.threads = threads;
    call_without_gil([&](mk_error* error) { return api_->create(&plan, &session_, error); });
    if (on_device_) weights_.reset();
  }
  Session(const Session&) = delete;
  ~Session() {
    adapters_.clear();
    api_->destroy(session_);
  }

  std::vector<int32_t> step(const py::object& rows, const py::object& indices,
                            const py::object& samplers, const py::object& logits,
                            const py::object& seconds, const py::object& embeddings,
                            const py::object& hidden_in, const py::object& hidden_out) {
    const Array<const mk_row> row_array(rows);
    const Array<const int32_t> index_array(indices);
    const Array<const mk_sampler> sampler_array(samplers);
    const Array<const float> embedding_array(embeddings), hidden_in_array(hidden_in);
    const Array<float> logit_array(logits), hidden_out_array(hidden_out);
    const Array<double> second_array(seconds);
    if (!seconds.is_none() && second_array.size() != op_count_ + 1) {
      throw py::value_error("seconds needs a total for each operation, and one for sampling.");
    }
    size_t sampled = 0;
    for (int64_t i = 0; i < row_array.size(); i++)
      sampled += row_array.data()[i].sampler != MK_NONE;
    std::vector<int32_t> tokens(sampled);
    const auto held = adapters_;  // another thread may drop one during the step
    std::vector<mk_adapter> adapters;
    for (const auto& one : held) {
      adapters.push_back(one ? one->record() : mk_adapter{});
    }
    const mk_step step{
        row_array.data(),         index_array.data(),     sampler_array.data(),
        embedding_array.data(),   hidden_in_array.data(), logit_array.data(),
        hidden_out_array.data(),  tokens.data(),          second_array.data(),
        row_array.size(),         index_array.size(),     sampler_array.size(),
        embedding_array.size(),   hidden_in_array.size(), logit_array.size(),
        hidden_out_array.size(),  int64_t(sampled),       adapters.data(),
        int64_t(adapters.size()),
    };
    const Turn turn(busy_);
    call_without_gil([&](mk_error* error) { return api_->step(session_, &step, error); });
    return tokens;
  }

  // Both may be called during a step. The GIL guards the list.
  size_t add_adapter(const py::object& data) {
    auto adapter = std::make_shared<const Adapter>(data, on_device_ ? api_ : nullptr, session_);
    const size_t number =
        std::find(adapters_.begin(), adapters_.end(), nullptr) - adapters_.begin();
    adapters_.resize(std::max(adapters_.size(), number + 1));
    adapters_[number] = std::move(adapter);
    return number;
  }

  // Freeing a buffer may run Python, so the list is changed first.
  void drop_adapter(size_t number) { const auto dropped = std::move(adapters_.at(number)); }

  void copy_slots(const py::object& pairs) {
    const Array<const std::array<int32_t, 2>> array(pairs);
    const auto* slots = reinterpret_cast<const int32_t*>(array.data());
    const Turn turn(busy_);
    call_without_gil(
        [&](mk_error* error) { return api_->copy_slots(session_, slots, array.size(), error); });
  }

  void release_pages(int first_page) {
    const Turn turn(busy_);
    call_without_gil(
        [&](mk_error* error) { return api_->release_pages(session_, first_page, error); });
  }

 private:
  // Refuses a second call while one runs. The GIL guards the flag.
  struct Turn {
    explicit Turn(bool& flag) : busy(flag) {
      if (busy) raise(MK_FAILED, "the session is in the middle of another call");
      busy = true;
    }
    ~Turn() { busy = false; }
    bool& busy;
  };

  const mk_runner* api_;
  const bool on_device_;
  std::optional<Array<const char>> weights_;  // until a device has its own copy
  std::vector<std::shared_ptr<const Adapter>> adapters_;
  int64_t op_count_;
  mk_session* session_ = nullptr;
  bool busy_ = false;
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  using namespace py::literals;
  module.attr("Failure") = py::reinterpret_steal<py::object>(
      PyErr_NewException("modelkiln.engine._native.Failure", nullptr, nullptr));
  module.attr("RECORD_SIZES") = py::make_tuple(sizeof(mk_op), sizeof(mk_row), sizeof(mk_sampler));

  py::class_<mk_device>(module, "Device")
      .def_property_readonly("name", [](const mk_device& device) { return text(device.name); })
      .def_property_readonly("driver", [](const mk_device& device) { return text(device.driver); })
      .def_property_readonly("is_gpu", [](const mk_device& device) { return bool(device.is_gpu); })
      .def_readonly("free_bytes", &mk_device::free_bytes)
      .def_readonly("total_bytes", &mk_device::total_bytes)
      .def_readonly("wave", &mk_device::wave)
      .def_readonly("units", &mk_device::units);

  py::class_<Runner>(module, "Runner")
      .def(py::init<const std::string&>(), "path"_a)
      .def_property_readonly("name", [](const Runner& runner) { return runner.api->name; })
      .def_property_readonly("version",
                             [](const Runner& runner) { return runner.api->abi_version; })
      .def_property_readonly("has_device", &Runner::has_device)
      .def("device", &Runner::device)
      .def("session_bytes", &Runner::session_bytes, "ops"_a, "buffer_widths"_a, "weight_bytes"_a,
           "logits"_a, "max_rows"_a, "page_count"_a, "cache_type"_a)
      .def("measure_limits", &Runner::measure_limits, "threads"_a);

  py::class_<Session>(module, "Session")
      .def(py::init<const Runner&, const py::object&, const std::vector<int32_t>&,
                    const py::object&, std::array<int32_t, 3>, int, int, int, int>(),
           "runner"_a, "ops"_a, "buffer_widths"_a, "weights"_a, "logits"_a, "max_rows"_a,
           "page_count"_a, "cache_type"_a, "threads"_a)
      .def("step", &Session::step, "rows"_a, "indices"_a, "samplers"_a = py::none(),
           "logits"_a = py::none(), "seconds"_a = py::none(), "embeddings"_a = py::none(),
           "hidden_in"_a = py::none(), "hidden_out"_a = py::none())
      .def("add_adapter", &Session::add_adapter, "data"_a)
      .def("drop_adapter", &Session::drop_adapter, "number"_a)
      .def("copy_slots", &Session::copy_slots, "pairs"_a)
      .def("release_pages", &Session::release_pages, "first_page"_a);
}
