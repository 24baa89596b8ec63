// What every device probe exports. It is a library apart, so that no kernel is loaded to ask.
#pragma once

#include <cstdio>
#include <string>

// Returns the number of devices, and writes a line "architecture\tname" for each into `text`.
// With none, the text is the reason.
extern "C" __attribute__((visibility("default"))) int modelkiln_devices(char* text, int size);

inline int Report(char* text, int size, int count, const std::string& report) {
  std::snprintf(text, size, "%s", report.c_str());
  return count;
}
