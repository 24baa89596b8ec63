// The C interface. No exception gets past it.
#include "cpu/session.h"
#include "plan/entry_points.h"

struct mk_session : mk::Session {
  using Session::Session;
};

namespace {

using Usual = mk::EntryPoints<mk_session>;

void destroy(mk_session* session) { delete session; }

mk_status measure_limits(int32_t threads, mk_limits* limits, mk_error* error) {
  return mk::guarded(error, [&] { *limits = mk::measure_limits(threads); });
}

}  // namespace

const mk_runner* modelkiln_runner(void) {
  static const mk_runner runner = {
      MK_ABI_VERSION,
      MODELKILN_VARIANT,
      Usual::create,
      destroy,
      Usual::step,
      Usual::copy_slots,
      Usual::release_pages,
      measure_limits,
      nullptr,
      nullptr,
      nullptr,
      nullptr,
  };
  return &runner;
}
