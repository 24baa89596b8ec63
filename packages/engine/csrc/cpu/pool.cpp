#include "cpu/pool.h"

#include <algorithm>
#include <chrono>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace mk {
namespace {

using Clock = std::chrono::steady_clock;

// A waiting thread spins through the gap between two operations, offers its core to others through
// the gap between two steps, and then sleeps.
constexpr auto kSpin = std::chrono::microseconds(10);
constexpr auto kYield = std::chrono::microseconds(1000);
constexpr size_t kFetchBytes = 128 << 10, kFetchBurst = 512;

std::atomic<const Pool*> latest_turn{nullptr};

uint64_t range_of(uint64_t first, uint64_t end) { return first | end << 32; }
uint32_t first_of(uint64_t range) { return uint32_t(range); }
uint32_t end_of(uint64_t range) { return uint32_t(range >> 32); }
bool is_empty(uint64_t range) { return first_of(range) >= end_of(range); }

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#else
  asm volatile("isb");
#endif
}

}  // namespace

#if defined(__x86_64__)
FlushSubnormals::FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(0x9fc0); }
FlushSubnormals::~FlushSubnormals() { _mm_setcsr(saved_); }
#else
FlushSubnormals::FlushSubnormals() = default;
FlushSubnormals::~FlushSubnormals() = default;
#endif

Pool::Pool(int threads) : ranges_(threads) {
  try {
    for (int thread = 1; thread < threads; thread++) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

Pool::Turn::Turn(Pool& pool) : pool_(pool) {
  pool.busy_.store(true, std::memory_order_relaxed);
  latest_turn.store(&pool, std::memory_order_relaxed);
}

bool Pool::superseded() const {
  return !busy_.load(std::memory_order_relaxed) &&
         latest_turn.load(std::memory_order_relaxed) != this;
}

void Pool::stop() {
  stopping_ = true;
  jobs_++;
  wake(job_posted_, sleeping_workers_);
  for (auto& worker : workers_) worker.join();
}

void Pool::share(int items, const void* closure, Call call) {
  closure_ = closure;
  call_ = call;
  upcoming_ = expected_;
  unfinished_.store(items, std::memory_order_relaxed);
  posting_.store(true, std::memory_order_relaxed);
  for (int64_t thread = 0, count = threads(); thread < count; thread++) {
    auto edge = [&](int64_t at) { return (items * at + count - 1) / count; };
    ranges_[thread].items.store(range_of(edge(thread), edge(thread + 1)),
                                std::memory_order_release);
  }
  posting_.store(false, std::memory_order_release);
  jobs_++;
  wake(job_posted_, sleeping_workers_);
  Upcoming upcoming;
  work(0, upcoming);
  wait(0, upcoming, job_finished_, sleeping_caller_, [&] { return unfinished_ == 0; });
}

void Pool::serve(int thread) {
  FlushSubnormals flush;
  Upcoming upcoming;
  for (uint32_t seen = 0;;) {
    wait(thread, upcoming, job_posted_, sleeping_workers_, [&] { return jobs_ != seen; });
    seen = jobs_;
    if (stopping_) return;
    upcoming = {};
    if (work(thread, upcoming)) wake(job_finished_, sleeping_caller_);
  }
}

// Returns whether this thread finished the job.
bool Pool::work(int thread, Upcoming& upcoming) {
  int done = 0;
  for (uint64_t range; take(thread, range) || steal(thread, range);) {
    for (; !is_empty(range); range++, done++) call_(closure_, int(first_of(range)), thread);
  }
  if (done == 0) return false;
  upcoming = upcoming_;
  return unfinished_.fetch_sub(done) == done;
}

bool Pool::take(int thread, uint64_t& taken) {
  auto& items = ranges_[thread].items;
  for (uint64_t range = items; !is_empty(range);) {
    taken = range_of(first_of(range), first_of(range) + 1);
    if (items.compare_exchange_weak(range, range + 1)) return true;
  }
  return false;
}

bool Pool::steal(int thread, uint64_t& taken) {
  for (int step = 1; step < threads(); step++) {
    auto& items = ranges_[(thread + step) % threads()].items;
    for (uint64_t range = items; !is_empty(range);) {
      uint32_t end = end_of(range), middle = (first_of(range) + end) / 2;
      if (!items.compare_exchange_weak(range, range_of(first_of(range), middle))) continue;
      // The rest is offered to others in turn, unless this thread came straight from the last job
      // into one that is filling, or has just filled, its own range.
      bool offer = !posting_ && is_empty(ranges_[thread].items);
      if (offer) ranges_[thread].items = range_of(middle + 1, end);
      taken = range_of(middle, offer ? middle + 1 : end);
      return true;
    }
  }
  return false;
}

template <class Ready>
void Pool::wait(int thread, Upcoming upcoming, std::condition_variable& signal,
                std::atomic<int>& sleepers, Ready ready) {
  size_t share = upcoming.bytes / threads();
  const char* start = upcoming.start + thread * share;
  for (size_t at = 0, end = std::min(share, kFetchBytes); at < end; at += kFetchBurst) {
    if (ready()) return;
    for (size_t line = 0; line < kFetchBurst; line += 64)
      __builtin_prefetch(start + at + line, 0, 2);
  }
  if (ready()) return;
  for (auto began = Clock::now(), now = began; now - began < kYield; now = Clock::now()) {
    for (int i = 0; i < 16; i++) {
      if (ready()) return;
      relax();
    }
    if (now - began <= kSpin) continue;
    if (superseded()) break;
    std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  sleepers++;
  signal.wait(lock, ready);
  sleepers--;
}

void Pool::wake(std::condition_variable& signal, const std::atomic<int>& sleepers) {
  if (sleepers == 0) return;
  std::lock_guard lock(mutex_);
  signal.notify_all();
}

}  // namespace mk
