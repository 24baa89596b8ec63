// Which positions a row attends to, on every runner.
#pragma once

#include "plan/layout.h"

namespace mk {

// The score of a position that is not seen, and the peak before any is.
constexpr float kUnseen = -3e38f, kNoPeak = -1e38f;

// The positions [begin, end) that a row sees.
struct Span {
  int begin, end;
};

MK_ANYWHERE inline Span span_of(const mk_row& row, int window) {
  const int end = row.context + row.ancestor_count;
  return {window && end > window ? end - window : 0, end};
}

}  // namespace mk
