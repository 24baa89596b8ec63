// Failures travel as exceptions on the calling thread, and become statuses at the C interface.
#pragma once

#include <cstdarg>
#include <cstdio>

#include "runner_abi.h"

namespace mk {

struct Failure {
  mk_status status;
  mk_error error;
};

[[noreturn]] __attribute__((format(printf, 2, 3))) inline void fail(mk_status status,
                                                                    const char* format, ...) {
  Failure failure{status, {}};
  va_list values;
  va_start(values, format);
  std::vsnprintf(failure.error.message, sizeof failure.error.message, format, values);
  va_end(values);
  throw failure;
}

}  // namespace mk
