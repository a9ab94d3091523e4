// The CPU back end's state: a thread pool, and the list of ops that a step replays.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "kernels/cpu/expert_jobs.h"
#include "kernels/offload/grouping.h"

struct Machine {
  Machine(int threads, i64 spin_ns, const Batch* batch, int guests = 0, TaskShares* shared = nullptr)
      : pool(threads, spin_ns, guests, shared), batch(batch) {}

  template <class Args>
  void record(void (*op)(Machine&, const Args&), const Args& args) {
    ops->push_back([this, op, args] { op(*this, args); });
  }

  // Calls action(row) for each row, several to a task.
  template <class Action>
  void each_row(int rows, const Action& action) {
    constexpr int task_rows = 4;
    pool.run(divide_up(rows, task_rows), [&](int task, int) {
      for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); row++) action(row);
    });
  }

  Pool pool;
  const Batch* batch;
  using Ops = std::vector<std::function<void()>>;
  std::map<int, Ops> passes;  // by a key that the back end chooses
  Ops* ops = nullptr;
  Grouper grouper;
  std::vector<int> entries;
  ExpertJobs jobs;
  i64 experts_ns = 0, layer_end_ns = 0;  // of the last layer, for the planner
};

INLINE float rms_factor(const float* x, int width, float epsilon) {
  return 1.0f / __builtin_sqrtf(dot_product(x, x, width) / float(width) + epsilon);
}

// out = x / rms(x) * gain. The two may be the same.
INLINE void rms_normalize(const float* x, const float* gain, int width, float epsilon, float* out) {
  const float factor = rms_factor(x, width, epsilon);
  for (int i = 0; i < width; i += LANES)
    store(out + i, load<Floats>(x + i) * factor * load<Floats>(gain + i));
}
