// The C interface. No exception gets past it.
#include "gpu/session.h"
#include "plan/entry_points.h"

struct mk_session : mk::gpu::Session {
  using Session::Session;
};

namespace mk::gpu::entry {

using Usual = EntryPoints<mk_session>;

// A forked child leaves the device's memory to the process that it belongs to.
void destroy(mk_session* session) {
  if (!forked()) delete session;
}

mk_status measure_limits(int32_t threads, mk_limits* limits, mk_error* error) {
  return guarded(error, [&] {
    check_threads(threads);
    *limits = gpu::measure_limits(Device());
  });
}

mk_status device(mk_device* device, mk_error* error) {
  return guarded(error, [&] { *device = describe_device(); });
}

mk_status session_bytes(const mk_plan* plan, int64_t* bytes, mk_error* error) {
  return guarded(error, [&] { *bytes = gpu::session_bytes(*plan); });
}

mk_status keep_adapter(mk_session* session, const mk_adapter* adapter, mk_error* error) {
  return guarded(error, [&] { session->keep_adapter(*adapter); });
}

// If it fails, the device has, and the next step says so.
void forget_adapter(mk_session* session, const mk_adapter* adapter) {
  mk_error error;
  guarded(&error, [&] { session->forget_adapter(*adapter); });
}

template <auto Call, class... Arguments>
auto visiting(Arguments... arguments) -> decltype(Call(arguments...)) {
  const Visit visit;
  return Call(arguments...);
}

}  // namespace mk::gpu::entry

const mk_runner* modelkiln_runner(void) {
  using namespace mk::gpu::entry;
  static const mk_runner runner = {
      MK_ABI_VERSION,          MODELKILN_VARIANT,        visiting<Usual::create>,
      visiting<destroy>,       visiting<Usual::step>,    visiting<Usual::copy_slots>,
      Usual::release_pages,    visiting<measure_limits>, visiting<device>,
      visiting<session_bytes>, visiting<keep_adapter>,   visiting<forget_adapter>,
  };
  return &runner;
}
