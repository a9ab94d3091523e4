// Runs groups of entries through their experts on the pool.
#pragma once

#include <functional>
#include <vector>

#include "kernels/cpu/matmul.h"
#include "kernels/cpu/pool.h"
#include "kernels/offload/exchange.h"

struct ExpertJob {
  int expert;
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
  void add(const ExpertJob& job) { jobs_.push_back(job); }

  // Runs the jobs that were added, and forgets them. `counters` may be null.
  void run(Pool& pool, const ExpertLayer& layer, const ExpertBuffers& buffers, Counters* counters);

 private:
  std::vector<ExpertJob> jobs_;
};

// Has each thread pull into its caches what it would read of these blobs, until `interrupted` says to stop.
void warm_experts(Pool& pool, const ExpertLayer& layer, const std::vector<ExpertJob>& jobs,
                  const std::function<bool()>& interrupted);
