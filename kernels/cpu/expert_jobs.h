// Runs groups of entries through their experts on the pool.
#pragma once

#include <atomic>
#include <vector>

#include "kernels/cpu/matmul.h"
#include "kernels/cpu/pool.h"
#include "kernels/exchange.h"

struct ExpertJob {
  const u8* blob;
  const int* entries;
  int count;
};

struct ExpertBuffers {
  const u8* operands;  // [rows][operand bytes of gate and up]
  u8* activated;       // [entries][operand bytes of down]
  float* products;     // [entries][hidden]
  int top_k;
};

class ExpertJobs {
 public:
  ExpertJobs() { jobs_.reserve(MAX_EXPERTS); }
  void add(const u8* blob, const int* entries, int count) { jobs_.push_back({blob, entries, count}); }

  // Runs the jobs that were added, and forgets them. `counters` may be null.
  void run(Pool& pool, const ExpertLayer& layer, const ExpertBuffers& buffers, Counters* counters);

 private:
  struct alignas(64) Pending {
    std::atomic<int> tasks;
  };

  std::vector<ExpertJob> jobs_;
  Pending pending_[MAX_EXPERTS];  // gate-and-up tasks that each job's down tasks wait for
};
