// What every runner's C interface is made of.
#pragma once

#include <exception>
#include <new>

#include "plan/failure.h"

namespace mk {

template <class Call>
mk_status guarded(mk_error* error, Call call) {
  try {
    call();
    return MK_OK;
  } catch (const Failure& failure) {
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

template <class Session>
struct EntryPoints {
  static mk_status create(const mk_plan* plan, Session** session, mk_error* error) {
    return guarded(error, [&] { *session = new Session(*plan); });
  }

  static mk_status step(Session* session, const mk_step* step, mk_error* error) {
    return guarded(error, [&] { session->step(*step); });
  }

  static mk_status copy_slots(Session* session, const int32_t* pairs, int64_t count,
                              mk_error* error) {
    return guarded(error, [&] { session->copy_slots(pairs, count); });
  }

  static mk_status release_pages(Session* session, int32_t first_page, mk_error* error) {
    return guarded(error, [&] { session->release_pages(first_page); });
  }
};

}  // namespace mk
