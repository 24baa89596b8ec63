// The device as the host sees it: one stream of work, which runs in order, and memory.
#pragma once

#include <memory>
#include <vector>

#include "plan/failure.h"
#include "plan/layout.h"

namespace mk::gpu {

namespace vendor {
struct Stream;
}

// The device that sessions use. Fails with the reason if there is none.
mk_device describe_device();

// Whether the device belongs to a process that this one was forked from.
bool forked();

[[noreturn]] void fail_for_room(const char* what, double bytes);

// Gives the calling thread its own current device back, such as the one that PyTorch had chosen.
class Visit {
 public:
  Visit();
  Visit(const Visit&) = delete;
  ~Visit();

 private:
  int home_;
};

struct Parcel {
  char* to;
  const char* from;
  size_t bytes;
};

class Device {
 public:
  struct Release {
    const Device* device;
    bool pinned;
    void operator()(char* data) const;
  };
  using Memory = std::unique_ptr<char[], Release>;  // must not outlive the Device

  Device();
  Device(const Device&) = delete;
  ~Device();

  int wave() const { return facts_.wave; }
  int units() const { return facts_.units; }  // multiprocessors, or the like
  size_t slab_bytes() const;                  // a large allocation that no driver refuses
  const mk_device& facts() const { return facts_; }
  vendor::Stream& stream() const { return *stream_; }

  // Comes first in each call from outside, which may be on any thread.
  void enter() const;

  // Both are aligned to 256 bytes. `what` is for the message, if there is no room.
  Memory allocate(size_t bytes, const char* what) const;
  Memory allocate_pinned(size_t bytes) const;

  // These only add to the stream: the host's side must stay as it is until wait() returns.
  void zero(void* data, size_t bytes) const;
  void upload(void* to, const void* from, size_t bytes) const;
  void download(void* to, const void* from, size_t bytes) const;
  void wait() const;

  // Waits, and never throws.
  void settle() const;

  // Uploads from memory that is not pinned, such as a mapped file, and waits.
  void send(const std::vector<Parcel>& parcels) const;

 private:
  mk_device facts_;
  vendor::Stream* stream_;
};

// Zeroed memory that lasts as long as a session. One that only counts gives null.
class Arena {
 public:
  Arena(const Device& device, bool counts) : device_(device), counts_(counts) {}

  template <class T>
  T* take(size_t count) {
    return static_cast<T*>(take_bytes(count, sizeof(T)));
  }

  // Pieces of those sizes, aligned to 256 bytes. Neighbours share a slab for as long as they fit,
  // since drivers limit an allocation's size and round it up. A slab ends in 256 spare bytes.
  std::vector<char*> take_each(const std::vector<size_t>& sizes);

  int64_t bytes() const { return bytes_; }

 private:
  void* take_bytes(size_t count, size_t size);

  const Device& device_;
  bool counts_;
  std::vector<Device::Memory> owned_;
  int64_t bytes_ = 0;
};

}  // namespace mk::gpu
