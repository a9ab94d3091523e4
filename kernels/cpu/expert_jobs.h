// Runs groups of entries through their experts on the pool.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/cpu/matmul.h"
#include "kernels/cpu/pool.h"
#include "kernels/offload/exchange.h"

struct ExpertJob {
  int expert;
  const u8* blob;
  const int* entries;
  int count;
  int warm_bytes = 0;  // see CpuTask
};

struct ExpertBuffers {
  const u8* operands;  // [rows][operand bytes of gate and up]
  u8* activated;       // [entries][operand bytes of down]
  float* products;     // [entries][hidden]
  int top_k;
};

// The labels of the pool's rounds. Warming pulls a blob into the processor's caches, ahead of its use.
enum ExpertPhase : int { WARMING, GATE_AND_UP, DOWN };

class ExpertJobs {
 public:
  ExpertJobs() { jobs_.reserve(MAX_EXPERTS); }
  void add(const ExpertJob& job) { jobs_.push_back(job); }
  void clear() { jobs_.clear(); }

  // Runs the jobs that were added, and forgets them. `counters` may be null.
  void run(Pool& pool, const ExpertLayer& layer, const ExpertBuffers& buffers, Counters* counters);

  // For a guest of a pool with so many threads: one task of what `run` does there.
  void run_task(int threads, const ExpertLayer& layer, const ExpertBuffers& buffers, ExpertPhase phase,
                int index) const;

 private:
  std::vector<ExpertJob> jobs_;
};

// Warms what one of so many threads would read of these blobs, one after the other. It keeps calling
// `goes_on` with the bytes that are warm if all threads are as far, and stops when that returns false.
void warm_experts(int thread, int threads, const ExpertLayer& layer, std::span<const ExpertJob> jobs,
                  const std::function<bool(i64)>& goes_on);
