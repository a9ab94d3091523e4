// How the expert kernels reach the lists of work.h.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/cuda/work.h"

INLINE i64 clock_ns() {
  i64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

INLINE Work& work_of(const ExpertsArgs& args) { return *reinterpret_cast<Work*>(args.work); }

INLINE Item* items_of(const ExpertsArgs& args) { return reinterpret_cast<Item*>(args.lists); }

// The entries, expert by expert.
INLINE int* order_of(const ExpertsArgs& args) {
  return reinterpret_cast<int*>(items_of(args) + args.max_entries);
}
