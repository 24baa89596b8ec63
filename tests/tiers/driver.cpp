// Calls a runner for a test in another process, so that an emulator need not run Python.
//
//   driver LIBRARY    serves requests until its input ends; tier_driver.py makes them
//   driver -p PROBE   prints the CPU's features
//
// Requests and replies are made of arrays: a size in bytes, then the bytes. Under AddressSanitizer
// each array lies between guard pages of its own.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "cpu/memory.h"
#include "runner_abi.h"

namespace {

enum Request { kCreate, kStep, kCopySlots, kReleasePages, kDestroy };

constexpr unsigned kPatienceSeconds = 300;  // a runner that hangs must not hang the tests

[[noreturn]] void die(const char* problem) {
  std::fprintf(stderr, "driver: %s\n", problem);
  std::exit(2);
}

void send(const void* data, int64_t bytes) {
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes) std::fwrite(data, bytes, 1, stdout);
}

// Constructing one reads it. An empty one is a null pointer.
template <class T>
class Array {
 public:
  Array() {
    if (std::fread(&bytes_, sizeof bytes_, 1, stdin) != 1) die("a request is cut short");
    if (bytes_ == 0) return;
    if constexpr (mk::kGuarded) {
      guarded_ = mk::Memory(bytes_);
    } else {
      data_.reset(std::aligned_alloc(mk::kLineBytes, mk::round_up<size_t>(bytes_, mk::kLineBytes)));
      if (!data_) die("out of memory");
    }
    if (std::fread(data(), bytes_, 1, stdin) != 1) die("an array is cut short");
  }

  T* data() const { return guarded_.size() ? guarded_.as<T>() : static_cast<T*>(data_.get()); }
  int64_t size() const { return bytes_ / sizeof(T); }
  T operator[](int index) const { return data()[index]; }
  void send_back() const { send(data(), bytes_); }

 private:
  std::unique_ptr<void, void (*)(void*)> data_{nullptr, std::free};
  mk::Memory guarded_;
  int64_t bytes_ = 0;
};

class Server {
 public:
  explicit Server(const mk_runner& runner) : runner_(runner) {}

  void serve() {
    for (int32_t header[2]; std::fread(header, sizeof header, 1, stdin) == 1;) {
      alarm(kPatienceSeconds);
      mk_error error{};
      const int32_t status = answer(Request(header[0]), header[1], error);
      send(&status, sizeof status);
      send(error.message, std::strlen(error.message));
      std::fflush(stdout);
      alarm(0);
    }
  }

 private:
  struct Open {
    mk_session* session;
    Array<char> weights;
  };

  mk_status answer(Request request, int id, mk_error& error) {
    if (request == kCreate) return create(id, error);
    mk_session* session = open_.at(id).session;
    if (request == kStep) return step(session, error);
    if (request == kCopySlots) {
      const Array<int32_t> slots;
      return runner_.copy_slots(session, slots.data(), slots.size() / 2, &error);
    }
    if (request == kReleasePages)
      return runner_.release_pages(session, Array<int32_t>()[0], &error);
    runner_.destroy(session);
    open_.erase(id);
    return MK_OK;
  }

  mk_status create(int id, mk_error& error) {
    const Array<mk_op> ops;
    const Array<int32_t> widths, settings;
    Open open{};
    mk_plan plan{};
    plan.ops = ops.data();
    plan.op_count = int32_t(ops.size());
    plan.buffer_widths = widths.data();
    plan.buffer_count = int32_t(widths.size());
    plan.weights = open.weights.data();
    plan.weight_bytes = open.weights.size();
    plan.logits = {settings[0], settings[1], settings[2]};
    plan.max_rows = settings[3];
    plan.page_count = settings[4];
    plan.cache_type = settings[5];
    plan.threads = settings[6];
    const mk_status status = runner_.create(&plan, &open.session, &error);
    if (status == MK_OK) open_.emplace(id, std::move(open));
    return status;
  }

  mk_status step(mk_session* session, mk_error& error) {
    const std::vector<Array<char>> held(Array<int32_t>{}[0]);
    std::vector<mk_adapter> adapters;
    for (const auto& one : held) adapters.push_back({one.data(), one.size()});
    const Array<mk_row> rows;
    const Array<int32_t> indices;
    const Array<mk_sampler> samplers;
    const Array<float> embeddings, hidden_in, logits, hidden_out;
    const Array<int32_t> tokens;
    const Array<double> seconds;
    const mk_step step{
        rows.data(),
        indices.data(),
        samplers.data(),
        embeddings.data(),
        hidden_in.data(),
        logits.data(),
        hidden_out.data(),
        tokens.data(),
        seconds.data(),
        rows.size(),
        indices.size(),
        samplers.size(),
        embeddings.size(),
        hidden_in.size(),
        logits.size(),
        hidden_out.size(),
        tokens.size(),
        adapters.data(),
        int64_t(adapters.size()),
    };
    const mk_status status = runner_.step(session, &step, &error);
    logits.send_back();
    hidden_out.send_back();
    tokens.send_back();
    seconds.send_back();
    return status;
  }

  const mk_runner& runner_;
  std::map<int, Open> open_;
};

template <class Function>
Function* find(const char* path, const char* name) {
  void* library = dlopen(path, RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) die(dlerror());
  return reinterpret_cast<Function*>(symbol);
}

}  // namespace

int main(int count, char** arguments) {
  if (count == 3 && std::strcmp(arguments[1], "-p") == 0) {
    const char* names[256];
    const auto probe = find<int(const char**, int)>(arguments[2], "modelkiln_cpu_features");
    for (int i = 0, found = probe(names, 256); i < found; i++) std::puts(names[i]);
    return 0;
  }
  if (count != 2) die("usage: driver LIBRARY | driver -p PROBE");
  const mk_runner* runner = find<decltype(modelkiln_runner)>(arguments[1], "modelkiln_runner")();
  if (runner->abi_version != MK_ABI_VERSION) die("the runner has another interface version");
  Server(*runner).serve();
}
