// Which rows of a step reach which operations, and which of them send something back. It follows
// from the rows alone, so the host works it out beforehand and never has to ask the device.
#pragma once

#include <vector>

#include "gpu/workspace.h"
#include "plan/checks.h"

namespace mk::gpu {

// A list on the host, and where the upload puts it.
template <class T>
struct Listed {
  std::vector<T> host;
  const T* device = nullptr;

  int size() const { return int(host.size()); }
};

// The operations from one MK_SELECT to the next.
struct Leg {
  int wants = 0;          // a row is on this leg if it wants one of these, or a token
  std::vector<int> live;  // the buffers that it reads before it writes them
  Listed<mk_row> rows;
  Listed<int32_t> from;    // each row's line on the leg before
  Listed<int32_t> hidden;  // the lines of the rows that want hidden states
};

struct Itinerary {
  Itinerary(const Workspace& work, const RowLimits& limits);

  // Fills in the lists, and adds them and the step's inputs to the upload.
  void prepare(Workspace& work, const mk_step& step, Upload& upload);

  std::vector<Leg> legs;
  Listed<int32_t> logits;  // lines of the last leg
  Listed<Draw> draws;

 private:
  int embedding_width_, hidden_in_width_;
};

}  // namespace mk::gpu
