#include "gpu/device.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>

#include "gpu/port.h"

namespace mk::gpu {
namespace {

std::atomic<pid_t> first_process{0};

// No vendor's run time survives a fork: in the child, its calls fail or hang.
void refuse_forked_child() {
  pid_t none = 0;
  first_process.compare_exchange_strong(none, getpid());
  if (!forked()) return;
  fail(MK_FAILED,
       "this process was forked from one that had used the device, so it cannot use it. Start it "
       "with 'spawn', or fork before loading an engine");
}

// 0 for the device's own.
int wave_asked_for() {
  const char* setting = std::getenv("MODELKILN_SUB_GROUP_SIZE");
  const std::string_view text = setting ? setting : "";
  if (text.empty()) return 0;
  if (text == "32" || text == "64") return std::atoi(setting);
  fail(MK_INVALID, "MODELKILN_SUB_GROUP_SIZE must be 32 or 64, not '%s'", setting);
}

}  // namespace

bool forked() { return first_process && first_process != getpid(); }

mk_device describe_device() {
  const int wave = wave_asked_for();
  refuse_forked_child();
  const mk_device found = vendor::describe(wave);
  if (found.wave == 32 || found.wave == 64) return found;
  fail(MK_FAILED, "%s has no sub-groups of %d lanes%s", found.name, wave ? wave : 32,
       wave ? ", which MODELKILN_SUB_GROUP_SIZE asks for" : "");
}

void fail_for_room(const char* what, double bytes) {
  const mk_device now = describe_device();
  fail(MK_NO_MEMORY,
       "out of device memory: %.0f MiB are needed for %s, and %s has %.0f of %.0f free",
       std::ceil(bytes / 0x1p20), what, now.name, std::floor(double(now.free_bytes) / 0x1p20),
       std::floor(double(now.total_bytes) / 0x1p20));
}

Visit::Visit() : home_(forked() ? 0 : vendor::current()) {}

Visit::~Visit() {
  if (home_) vendor::go_back(home_);
}

Device::Device() : facts_(describe_device()), stream_(vendor::open()) {}

Device::~Device() {
  settle();
  vendor::close(stream_);
}

size_t Device::slab_bytes() const {
  return std::min<size_t>(1 << 30, vendor::largest_allocation());
}

void Device::enter() const {
  refuse_forked_child();
  vendor::enter();
}

void Device::Release::operator()(char* data) const {
  device->settle();
  vendor::release(device->stream(), data, pinned);
}

Device::Memory Device::allocate(size_t bytes, const char* what) const {
  if (const size_t largest = vendor::largest_allocation(); bytes > largest) {
    fail(MK_NO_MEMORY, "%s needs %zu MiB in one piece, and %s gives at most %zu", what,
         ceil_div<size_t>(bytes, 1 << 20), facts_.name, largest >> 20);
  }
  void* data = vendor::allocate(*stream_, std::max<size_t>(bytes, 1), false);
  if (!data) fail_for_room(what, double(bytes));
  return {static_cast<char*>(data), {this, false}};
}

Device::Memory Device::allocate_pinned(size_t bytes) const {
  void* data = vendor::allocate(*stream_, std::max<size_t>(bytes, 1), true);
  if (!data) fail(MK_NO_MEMORY, "cannot pin %zu MiB of the host's memory", bytes >> 20);
  return {static_cast<char*>(data), {this, true}};
}

void Device::zero(void* data, size_t bytes) const {
  if (bytes) vendor::zero(*stream_, data, bytes);
}

void Device::upload(void* to, const void* from, size_t bytes) const {
  if (bytes) vendor::copy(*stream_, to, from, bytes, true);
}

void Device::download(void* to, const void* from, size_t bytes) const {
  if (bytes) vendor::copy(*stream_, to, from, bytes, false);
}

void Device::wait() const { vendor::wait(*stream_); }

void Device::settle() const {
  try {
    wait();
  } catch (...) {  // a device that has failed fails the next call too
  }
}

// One half is filled while the other is on its way. The wait before each upload is for the one
// before it, whose half is filled next.
void Device::send(const std::vector<Parcel>& parcels) const {
  size_t half = 0;
  for (const Parcel& parcel : parcels) half = std::max(half, parcel.bytes);
  half = std::min<size_t>(half, 16 << 20);
  const Memory pinned = allocate_pinned(2 * half);
  size_t turn = 0;
  for (const Parcel& parcel : parcels) {
    for (size_t at = 0; at < parcel.bytes; at += half) {
      const size_t bytes = std::min(half, parcel.bytes - at);
      char* staged = pinned.get() + turn++ % 2 * half;
      std::memcpy(staged, parcel.from + at, bytes);
      wait();
      upload(parcel.to + at, staged, bytes);
    }
  }
  wait();
}

void* Arena::take_bytes(size_t count, size_t size) {
  constexpr double kBeyondAnyDevice = 0x1p60;
  const double total = double(bytes_) + double(count) * double(size);
  if (total > kBeyondAnyDevice) fail_for_room("the engine", total);
  const size_t bytes = round_up<size_t>(count * size, 256);
  bytes_ += int64_t(bytes);
  if (counts_) return nullptr;
  char* data = owned_.emplace_back(device_.allocate(bytes, "a part of the engine")).get();
  device_.zero(data, bytes);
  return data;
}

std::vector<char*> Arena::take_each(const std::vector<size_t>& sizes) {
  constexpr size_t kSpare = 256;
  const size_t room = device_.slab_bytes() - kSpare;
  const auto padded = [&](size_t i) { return round_up<size_t>(sizes[i], 256); };
  std::vector<char*> pieces(sizes.size());
  for (size_t first = 0, end = 0; first < sizes.size(); first = end) {
    size_t used = padded(end++);
    while (end < sizes.size() && used + padded(end) <= room) used += padded(end++);
    char* next = take<char>(used + kSpare);
    for (size_t i = first; next && i < end; next += padded(i++)) pieces[i] = next;
  }
  return pieces;
}

}  // namespace mk::gpu
