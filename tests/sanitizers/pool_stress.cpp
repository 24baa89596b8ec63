// Drives the thread pool through what a model seldom does. With an argument, a job has a race.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "cpu/pool.cpp"

namespace {

// Each job reads, with no lock, what other threads wrote in the one before.
void run_jobs(int threads, unsigned seed) {
  std::minstd_rand random(seed);
  mk::Pool pool(threads);
  std::vector<int> last(64), next(64), by_thread(threads);
  for (int job = 0; job < 150; job++) {
    const mk::Pool::Turn turn(pool);
    const int items = int(random() % 65), slow = job % 25 == 0 ? int(random() % 4) : -1;
    pool.expect({reinterpret_cast<const char*>(last.data()), sizeof(int) * items});
    std::fill(next.begin(), next.end(), job);
    pool.run(items, [&](int item, int thread) {
      // Longer than a waiting thread stays awake.
      if (item == slow) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      next[item] += 1 + last[63 - item] - job;
      by_thread[thread]++;
    });
    if (std::count(next.begin(), next.end(), job + 1) != items) {
      std::fprintf(stderr, "an item of job %d did not run exactly once\n", job);
      std::exit(1);
    }
    std::fill(next.begin() + items, next.end(), job + 1);
    last.swap(next);
  }
}

// The writes take turns, as TSan can miss two at one instant. Relaxed atomics order nothing for it.
void race() {
  mk::Pool pool(2);
  std::atomic<int> turn{0};
  const auto wait_for = [&](int wanted) {
    while (turn.load(std::memory_order_relaxed) < wanted) std::this_thread::yield();
  };
  static int shared;
  pool.run(2, [&](int item, int) {
    turn.fetch_add(1, std::memory_order_relaxed);
    wait_for(2 + item);
    shared += item;
    turn.fetch_add(1, std::memory_order_relaxed);
    wait_for(4);
  });
}

}  // namespace

int main(int count, char**) {
  if (count > 1) {
    race();
    return 0;
  }
  for (int threads : {2, 3, 8}) {
    std::thread draft(run_jobs, 2, 100 + threads);  // two pools take turns from each other
    run_jobs(threads, threads);
    draft.join();
  }
  for (int i = 0; i < 20; i++) mk::Pool stopped_as_it_starts(4);
}
