// A thread pool whose threads claim tasks atomically. The caller works too.
#pragma once

#include <sched.h>

#include <atomic>
#include <thread>
#include <vector>

#include "kernels/graph/types.h"
#include "shm/doorbell.h"

INLINE int divide_up(int amount, int size) { return (amount + size - 1) / size; }

class Pool {
 public:
  Pool(int threads, i64 spin_ns) : spin_ns_(spin_ns), shares_(threads) {
    for (int index = 1; index < threads; index++) threads_.emplace_back([this, index] { serve(index); });
  }

  ~Pool() {
    stopping_ = true;
    ring(posted_, peek(posted_) + 1);
    for (std::thread& thread : threads_) thread.join();
  }

  int threads() const { return shares_.size(); }

  // While this word is not 0, idle threads sleep in place of polling. It must outlive the pool.
  void give_way_to(const u32* cores_wanted) { cores_wanted_.store(cores_wanted, std::memory_order_relaxed); }

  // Calls task(index, thread) for each index below count; the caller is thread 0. Each thread starts on its
  // own run of indices, so that it reads memory in one stream and finds what it has cached, and then helps
  // the others. A thread that the system has paused holds nobody up unless it is inside a task.
  template <class Task>
  void run(int count, const Task& task) {
    if (count <= 1 || threads_.empty()) {
      for (int index = 0; index < count; index++) task(index, 0);
      return;
    }
    count_ = count;
    task_ = &task;
    call_ = [](const void* task, int index, int thread) { (*static_cast<const Task*>(task))(index, thread); };
    unfinished_.store(count, std::memory_order_relaxed);
    for (int share = 0; share < threads(); share++) {
      shares_[share].unclaimed.store(share_end(share) - share_end(share - 1), std::memory_order_release);
    }
    ring(posted_, peek(posted_) + 1);
    work(0);
    for (int polls = 0; unfinished_.load(std::memory_order_acquire) != 0; polls++) {
      if (spin_ns_ > 0 && polls < 4096) {
        relax();
      } else {
        sched_yield();
      }
    }
  }

 private:
  struct alignas(128) Share {
    std::atomic<int> unclaimed = 0;
  };

  int share_end(int share) const { return (i64(count_) * (share + 1) + threads() - 1) / threads(); }

  void work(int thread) {
    for (int step = 0; step < threads(); step++) {
      const int share = (thread + step) % threads();
      std::atomic<int>& unclaimed = shares_[share].unclaimed;
      // The job's fields are read only after a claim, which keeps the job alive.
      int finished = 0;
      for (int left; unclaimed.load(std::memory_order_relaxed) > 0 && (left = unclaimed.fetch_sub(1)) > 0;
           finished++) {
        call_(task_, share_end(share) - left, thread);
      }
      if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
    }
  }

  void serve(int thread) {
    constexpr i64 second = 1'000'000'000;
    for (u32 seen = 0; !stopping_;) {
      if (!wait_past(posted_, seen, {spin_ns_, 60 * second, 3600 * second, cores_wanted_})) continue;
      seen = peek(posted_);
      work(thread);
    }
  }

  const i64 spin_ns_;
  std::vector<Share> shares_;
  std::vector<std::thread> threads_;
  std::atomic<bool> stopping_ = false;
  std::atomic<const u32*> cores_wanted_ = nullptr;
  Doorbell posted_ = {};
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) int count_ = 0;
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
};
