// A plan with its weights and cache on the device, ready to run steps.
#pragma once

#include <mutex>

#include "gpu/adapters.h"
#include "gpu/holdings.h"
#include "gpu/itinerary.h"

namespace mk::gpu {

// The device memory that a session of this plan takes.
int64_t session_bytes(const mk_plan& plan);

class Session {
 public:
  explicit Session(const mk_plan& plan);

  void step(const mk_step& step);
  void copy_slots(const int32_t* pairs, int64_t count);
  void release_pages(int first_page) const;
  void keep_adapter(const mk_adapter& adapter);
  void forget_adapter(const mk_adapter& adapter);

 private:
  // Where the parts of a step's results start, in words from the first.
  struct Places {
    size_t tokens, hidden, logits;
  };

  template <class Call>
  void in_turn(Call call);
  template <class Fill>
  void send(Fill fill);
  void make_upload_room(size_t bytes);
  void enter(const Leg& leg);
  void run(const mk_step& step, const Places& places);
  void finish(const mk_step& step, const Places& places);

  const RowLimits limits_;
  const Device device_;
  Holdings held_;
  Workspace& work_;
  Itinerary itinerary_;
  KeptAdapters adapters_;
  size_t upload_room_ = 0;
  Device::Memory host_upload_, device_upload_, host_results_;
  std::mutex turn_;
};

}  // namespace mk::gpu
