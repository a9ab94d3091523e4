// The lists that one layer's expert kernels hand to each other. trace.py sizes their buffer.
#pragma once

#include "kernels/cuda/common.cuh"

enum Branch : int { HITS, FETCHED };

// Some entries of one expert: as many as one block of the matmul kernel takes.
struct alignas(16) Item {
  i64 blob;  // offset in the cache
  int first;  // in order()
  int count;
};

struct alignas(32) Work {
  int items[2];  // per branch
  int misses;
  int cpu_groups;
  int fetches;
  i64 fetch_start_ns;
  int first[MAX_EXPERTS];
  int count[MAX_EXPERTS];
  bool on_host[MAX_EXPERTS];  // the CPU writes this expert's rows
  Fetch fetch[MAX_EXPERTS];
};
static_assert(sizeof(Work) <= 48 * 1024, "trace.py reserves this much");

INLINE Work& work_of(const ExpertsArgs& args) { return *reinterpret_cast<Work*>(args.work); }

INLINE Item* items_of(const ExpertsArgs& args, int branch) {
  return reinterpret_cast<Item*>(args.work + sizeof(Work)) + branch * args.max_entries;
}

// The entries, expert by expert.
INLINE int* order_of(const ExpertsArgs& args) { return reinterpret_cast<int*>(items_of(args, 2)); }
