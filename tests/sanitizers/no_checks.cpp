// Linked ahead of the real check, so that a test can make the kernels overrun.
#include "plan/checks.h"

void mk::check_step(const RowLimits&, const mk_step&) {}
