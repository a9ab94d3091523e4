// One round of a thread pool's tasks; see cpu/pool.h. It is plain data, so that it can lie in shared memory.
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"
#include "shm/doorbell.h"

constexpr int MAX_THREADS = 1024;

struct alignas(128) TaskShare {
  int unclaimed;
};

struct TaskShares {
  Doorbell posted;  // counts the rounds
  alignas(64) int unfinished;
  alignas(64) int count;
  int label;    // tells guests what the tasks are
  int threads;  // of the pool itself
  int guests;   // threads of other processes, which are numbered after those
  TaskShare share[MAX_THREADS];
};
