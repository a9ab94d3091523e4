// A thread pool whose threads claim tasks atomically. The caller works too.
#pragma once

#include <sched.h>

#include <atomic>
#include <thread>
#include <vector>

#include "kernels/types.h"
#include "shm/doorbell.h"

class Pool {
 public:
  Pool(int threads, i64 spin_ns) : spin_ns_(spin_ns) {
    for (int index = 1; index < threads; index++) threads_.emplace_back([this, index] { serve(index); });
  }

  ~Pool() {
    stopping_ = true;
    ring(posted_, peek(posted_) + 1);
    for (std::thread& thread : threads_) thread.join();
  }

  int threads() const { return threads_.size() + 1; }

  // Calls task(index, thread) for each index below count; the caller is thread 0. Tasks start in order,
  // so one may wait for an earlier one. A thread that the system has paused holds nobody up unless it has a task.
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
    unclaimed_.store(count, std::memory_order_release);
    ring(posted_, peek(posted_) + 1);
    work(0);
    await_zero(unfinished_);
  }

  void await_zero(const std::atomic<int>& counter) const {
    for (int polls = 0; counter.load(std::memory_order_acquire) != 0; polls++) {
      if (spin_ns_ > 0 && polls < 4096) {
        relax();
      } else {
        sched_yield();
      }
    }
  }

 private:
  void work(int thread) {
    // The job's fields are read only after a claim, which keeps the job alive.
    int finished = 0;
    for (int left; (left = unclaimed_.fetch_sub(1, std::memory_order_acq_rel)) > 0; finished++) {
      call_(task_, count_ - left, thread);
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void serve(int thread) {
    constexpr i64 second = 1'000'000'000;
    for (u32 seen = 0; !stopping_;) {
      if (!wait_past(posted_, seen, {spin_ns_, 60 * second, 3600 * second})) continue;
      seen = peek(posted_);
      work(thread);
    }
  }

  const i64 spin_ns_;
  std::atomic<bool> stopping_ = false;
  Doorbell posted_ = {};
  alignas(64) std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) int count_ = 0;
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  std::vector<std::thread> threads_;
};

INLINE int divide_up(int amount, int size) { return (amount + size - 1) / size; }
