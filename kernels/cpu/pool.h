// A thread pool whose threads claim tasks atomically. The caller works too, and so may guests: threads of
// other processes.
#pragma once

#include <sched.h>

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "kernels/offload/task_shares.h"

INLINE int divide_up(int amount, int size) { return (amount + size - 1) / size; }

inline int share_end(const TaskShares& tasks, int share) {
  const int threads = tasks.threads + tasks.guests;
  return (i64(tasks.count) * (share + 1) + threads - 1) / threads;
}

// Calls task(index) for what is left of this thread's share, and then of the others'. The task may read
// whatever describes the round, since a claim keeps the round from ending.
template <class Task>
void claim_tasks(TaskShares& tasks, int thread, const Task& task) {
  const int threads = tasks.threads + tasks.guests;
  for (int step = 0; step < threads; step++) {
    const int share = (thread + step) % threads;
    const std::atomic_ref unclaimed(tasks.share[share].unclaimed);
    int finished = 0;
    for (int left; unclaimed.load(std::memory_order_relaxed) > 0 && (left = unclaimed.fetch_sub(1)) > 0;
         finished++) {
      task(share_end(tasks, share) - left);
    }
    if (finished) std::atomic_ref(tasks.unfinished).fetch_sub(finished, std::memory_order_release);
  }
}

class Pool {
 public:
  // With guests, the tasks lie in `shared` memory, which must outlive the pool.
  Pool(int threads, i64 spin_ns, int guests = 0, TaskShares* shared = nullptr)
      : spin_ns_(spin_ns),
        own_tasks_(guests ? nullptr : new TaskShares{}),
        tasks_(guests ? *shared : *own_tasks_) {
    tasks_.threads = threads;
    tasks_.guests = guests;
    for (int index = 1; index < threads; index++) threads_.emplace_back([this, index] { serve(index); });
  }

  ~Pool() {
    stopping_ = true;
    ring(tasks_.posted, peek(tasks_.posted) + 1);
    for (std::thread& thread : threads_) thread.join();
  }

  int threads() const { return tasks_.threads + tasks_.guests; }

  // While this word is not 0, idle threads sleep in place of polling. It must outlive the pool.
  void give_way_to(const u32* cores_wanted) { cores_wanted_.store(cores_wanted, std::memory_order_relaxed); }

  // Calls task(index, thread) for each index below count; the caller is thread 0. Each thread starts on its
  // own run of indices, so that it reads memory in one stream and finds what it has cached, and then helps
  // the others. A thread that the system has paused holds nobody up unless it is inside a task.
  // Guests cannot call `task`, and do the same work by the label.
  template <class Task>
  void run(int count, const Task& task, int label = 0) {
    if (count <= 1 || threads() == 1) {
      for (int index = 0; index < count; index++) task(index, 0);
      return;
    }
    tasks_.count = count;
    tasks_.label = label;
    task_ = &task;
    call_ = [](const void* task, int index, int thread) { (*static_cast<const Task*>(task))(index, thread); };
    const std::atomic_ref unfinished(tasks_.unfinished);
    unfinished.store(count, std::memory_order_relaxed);
    for (int share = 0; share < threads(); share++) {
      std::atomic_ref(tasks_.share[share].unclaimed)
          .store(share_end(tasks_, share) - share_end(tasks_, share - 1), std::memory_order_release);
    }
    ring(tasks_.posted, peek(tasks_.posted) + 1);
    work(0);
    for (int polls = 0; unfinished.load(std::memory_order_acquire) != 0; polls++) {
      if (spin_ns_ > 0 && polls < 4096) {
        relax();
      } else {
        sched_yield();
      }
    }
  }

 private:
  void work(int thread) {
    claim_tasks(tasks_, thread, [&](int index) { call_(task_, index, thread); });
  }

  void serve(int thread) {
    constexpr i64 second = 1'000'000'000;
    for (u32 seen = 0; !stopping_;) {
      if (!wait_past(tasks_.posted, seen, {spin_ns_, 60 * second, 3600 * second, cores_wanted_})) continue;
      seen = peek(tasks_.posted);
      work(thread);
    }
  }

  const i64 spin_ns_;
  const std::unique_ptr<TaskShares> own_tasks_;
  TaskShares& tasks_;
  std::vector<std::thread> threads_;
  std::atomic<bool> stopping_ = false;
  std::atomic<const u32*> cores_wanted_ = nullptr;
  alignas(64) const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
};
