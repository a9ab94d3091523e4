// Where the planner leaves work for one helper or peer: the experts to compute now, and those to copy in.
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"
#include "shm/doorbell.h"

constexpr int MAX_HELPERS = 7;  // of one stage

// One expert's entries.
struct Task {
  i64 blob;  // offset in the helper's cache
  int expert;
  int first;  // in the exchange's list of entries
  int count;
};

// A copy from the arena to the helper's cache. The expert counts as held once the helper has reported it.
struct Fill {
  i64 source;
  i64 target;
  i64 bytes;
  i64 due_ns;  // when the schedule lets it start
  u32 step;    // with the layer: when the helper was told to start it
  int layer;
};

struct HelperQueue {
  static constexpr u32 MOST_FILLS = 16;  // under way

  // The helper's own state and totals.
  alignas(64) i64 direct;  // it reads and writes rows in the primary's own memory
  i64 lookups;
  i64 fill_bytes;
  i64 busy_ns;
  i64 cache_bytes;

  Doorbell news;      // the helper sleeps here
  Doorbell assigned;  // planner to helper, with the layer's stamp
  Doorbell computed;  // helper to primary, likewise
  Doorbell ordered;   // planner to helper, with the number of fills so far
  Doorbell filled;    // helper to planner, likewise

  int layer;
  int rows;
  int tasks;
  int entries;
  i64 assigned_ns;              // if the run is recorded
  i64 operand_at, products_at;  // as in the mailbox
  Task task[MAX_EXPERTS];
  Fill fill[MOST_FILLS];  // a ring
};
