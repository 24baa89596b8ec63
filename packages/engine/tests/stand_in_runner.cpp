// A runner with a "device" that is the CPU runner at STAND_IN_RUNNER, and its own device probe.
// Variables that are read at each call give it a driver, an amount of memory and a fault.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "runner_abi.h"

struct mk_session {
  mk_session* inner;
  void* weights;
  int64_t bytes;
};

namespace {

int64_t taken = 0;

const char* setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

bool has_fault(const char* name) { return !std::strcmp(setting("STAND_IN_FAULT", ""), name); }

int64_t total_bytes() { return std::atoll(setting("STAND_IN_BYTES", "8000000000")); }

const mk_runner& cpu() {
  static void* entry = dlsym(dlopen(std::getenv("STAND_IN_RUNNER"), RTLD_NOW), "modelkiln_runner");
  return *reinterpret_cast<decltype(&modelkiln_runner)>(entry)();
}

mk_status device(mk_device* found, mk_error*) {
  *found = {"Stand-in", "", total_bytes() - taken, total_bytes(), !has_fault("no GPU"), 32, 1, 0};
  std::snprintf(found->driver, sizeof found->driver, "%s", setting("STAND_IN_DRIVER", "1.0"));
  return MK_OK;
}

// The weights, and 100 kB for each slot of each attention.
mk_status session_bytes(const mk_plan* plan, int64_t* bytes, mk_error*) {
  *bytes = plan->weight_bytes;
  for (int i = 0; i < plan->op_count; i++) {
    if (plan->ops[i].kind == MK_ATTENTION) *bytes += 100000LL * MK_PAGE_SLOTS * plan->page_count;
  }
  return MK_OK;
}

mk_status create(const mk_plan* plan, mk_session** session, mk_error* error) {
  mk_session made{};
  session_bytes(plan, &made.bytes, error);
  if (made.bytes > total_bytes() - taken || has_fault("memory taken meanwhile")) {
    *error = {"the stand-in has too little left"};
    return MK_NO_MEMORY;
  }
  mk_plan copy = *plan;
  copy.weights = made.weights = std::aligned_alloc(64, plan->weight_bytes / 64 * 64 + 64);
  std::memcpy(made.weights, plan->weights, plan->weight_bytes);
  if (const mk_status status = cpu().create(&copy, &made.inner, error)) {
    std::free(made.weights);
    return status;
  }
  taken += made.bytes;
  *session = new mk_session(made);
  return MK_OK;
}

void destroy(mk_session* session) {
  cpu().destroy(session->inner);
  std::free(session->weights);
  taken -= session->bytes;
  delete session;
}

mk_status step(mk_session* session, const mk_step* step, mk_error* error) {
  if (has_fault("launch")) {
    *error = {"no kernel image is available"};
    return MK_FAILED;
  }
  const mk_status status = cpu().step(session->inner, step, error);
  if (step->row_count == 1 && step->hidden_out_size) {
    float& last = step->hidden_out[step->hidden_out_size - 1];
    if (has_fault("one value")) last += 5;
    if (has_fault("NaN")) last = __builtin_nanf("");
  }
  if (has_fault("token") && step->tokens_size) step->tokens[0] ^= 1;
  return status;
}

mk_status copy_slots(mk_session* session, const int32_t* pairs, int64_t count, mk_error* error) {
  return cpu().copy_slots(session->inner, pairs, count, error);
}

mk_status release_pages(mk_session*, int32_t, mk_error*) { return MK_OK; }

mk_status measure_limits(int32_t, mk_limits* limits, mk_error*) {
  *limits = {3e12, 1e15};
  return MK_OK;
}

mk_status keep_adapter(mk_session*, const mk_adapter*, mk_error*) { return MK_OK; }

void forget_adapter(mk_session*, const mk_adapter*) {}

}  // namespace

const mk_runner* modelkiln_runner(void) {
  static const mk_runner runner = {
      MK_ABI_VERSION, "oneapi",       create, destroy,       step,         copy_slots,
      release_pages,  measure_limits, device, session_bytes, keep_adapter, forget_adapter,
  };
  return &runner;
}

extern "C" int modelkiln_devices(char* text, int size) {
  std::snprintf(text, size, "%s\tStand-in\n", has_fault("only a CPU") ? "cpu" : "gpu");
  return 1;
}
