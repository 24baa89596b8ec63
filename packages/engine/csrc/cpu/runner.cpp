// The C interface. No exception gets past it.
#include <exception>
#include <new>

#include "cpu/session.h"

struct mk_session : mk::Session {
  using Session::Session;
};

namespace {

template <class Call>
mk_status guarded(mk_error* error, Call call) {
  try {
    call();
    return MK_OK;
  } catch (const mk::Failure& failure) {
    *error = failure.error;
    return failure.status;
  } catch (const std::bad_alloc&) {
    *error = {"out of memory"};
    return MK_NO_MEMORY;
  } catch (const std::exception& exception) {
    std::snprintf(error->message, sizeof error->message, "%s", exception.what());
    return MK_FAILED;
  }
}

mk_status create(const mk_plan* plan, mk_session** session, mk_error* error) {
  return guarded(error, [&] { *session = new mk_session(*plan); });
}

void destroy(mk_session* session) { delete session; }

mk_status step(mk_session* session, const mk_step* step, mk_error* error) {
  return guarded(error, [&] { session->step(*step); });
}

mk_status copy_slots(mk_session* session, const int32_t* pairs, int64_t count, mk_error* error) {
  return guarded(error, [&] { session->copy_slots(pairs, count); });
}

mk_status release_pages(mk_session* session, int32_t first_page, mk_error* error) {
  return guarded(error, [&] { session->release_pages(first_page); });
}

mk_status measure_limits(int32_t threads, mk_limits* limits, mk_error* error) {
  return guarded(error, [&] { *limits = mk::measure_limits(threads); });
}

}  // namespace

const mk_runner* modelkiln_runner(void) {
  static const mk_runner runner = {
      MK_ABI_VERSION, MODELKILN_VARIANT, create,        destroy,
      step,           copy_slots,        release_pages, measure_limits,
  };
  return &runner;
}
