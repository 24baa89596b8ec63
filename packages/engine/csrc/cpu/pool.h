// Threads that share out the items of one job at a time.
//
// Each thread starts on a contiguous range, so that it streams through memory, and one that runs
// out takes half of what another has left. A job ends when its items are done, not when every
// thread has turned up: a slow core does less, and a thread that is not scheduled holds up nobody.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace mk {

// Memory that a coming job will divide among the threads, in order.
struct Upcoming {
  const char* start = nullptr;
  size_t bytes = 0;
};

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(ranges_.size()); }

  // Calls body(item, thread) once for each item. The caller is thread 0. `body` must not throw.
  template <class Body>
  void run(int items, const Body& body) {
    if (items <= 1 || threads() == 1) {
      for (int item = 0; item < items; item++) body(item, 0);
      return;
    }
    share(items, &body, [](const void* closure, int item, int thread) {
      (*static_cast<const Body*>(closure))(item, thread);
    });
  }

  // After each later job, idle threads fetch the start of their share of this.
  void expect(Upcoming upcoming) { expected_ = upcoming; }

  // One lives through each step. Between steps, a pool's threads stop spinning as soon as another
  // pool has a turn: a model and its draft take turns on the same cores.
  class Turn {
   public:
    explicit Turn(Pool& pool);
    ~Turn() { pool_.busy_.store(false, std::memory_order_relaxed); }

   private:
    Pool& pool_;
  };

 private:
  using Call = void (*)(const void* closure, int item, int thread);

  struct alignas(128) Range {
    std::atomic<uint64_t> items{0};  // the first in the low half, the end in the high half
  };

  void share(int items, const void* closure, Call call);
  void serve(int thread);
  bool work(int thread, Upcoming& upcoming);
  bool take(int thread, uint64_t& taken);
  bool steal(int thread, uint64_t& taken);
  template <class Ready>
  void wait(int thread, Upcoming upcoming, std::condition_variable& signal,
            std::atomic<int>& sleepers, Ready ready);
  void wake(std::condition_variable& signal, const std::atomic<int>& sleepers);
  bool superseded() const;
  void stop();

  std::vector<Range> ranges_;
  std::vector<std::thread> workers_;
  Upcoming expected_;

  // The job. A thread may read it only while it holds an item, which keeps the job from ending.
  alignas(128) const void* closure_ = nullptr;
  Call call_ = nullptr;
  Upcoming upcoming_;
  std::atomic<uint32_t> jobs_{0};
  std::atomic<bool> posting_{false}, stopping_{false}, busy_{false};

  alignas(128) std::atomic<int> unfinished_{0};

  alignas(128) std::atomic<int> sleeping_workers_{0}, sleeping_caller_{0};
  std::mutex mutex_;
  std::condition_variable job_posted_, job_finished_;
};

// While one lives, this thread treats subnormal floats as zero; x86 is very slow on them.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();

 private:
  unsigned saved_ = 0;
};

}  // namespace mk
