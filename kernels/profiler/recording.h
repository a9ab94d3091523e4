// What a run keeps for `strata inspect timeline` and `exchange`, if it is asked to.
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"

enum Activity : short {
  STEP,
  PLANNING,
  AWAIT_PLAN,
  COMPUTING,
  AWAIT_ROWS,
  COMBINING,
  // Transfers
  FETCHING,  // experts that this layer needs
  FILLING,   // experts for later
  ROWS_IN,
  ROWS_OUT,
  HAND_IN,  // between stages
  HAND_ON,
};

struct Span {
  Activity activity;
  short layer;
  u32 step;
  i64 ready_ns;  // when it could have started, or 0 if that is its start
  i64 start_ns;  // a CUDA primary's kernels use its own clock
  i64 end_ns;
  i64 amount;  // a transfer's bytes, or a step's rows
};

// One writer's first KEPT spans, and its latest KEPT.
struct alignas(64) Lane {
  static constexpr u64 KEPT = 8192;

  INLINE void put(u64 number, const Span& span) {
    spans[number < KEPT ? number : KEPT + number % KEPT] = span;
  }
  INLINE void add(const Span& span) { put(count++, span); }

  Span spans[2 * KEPT];
  u64 count;  // a GPU counts in its own memory instead
};

enum LaneNumber { STEP_LANE, PRIMARY_LANE, PLANNER_LANE, CPU_LANE, HELPER_LANE };  // plus the helper's index

// The first phases that the planner scheduled. Each is a CapturedPhase, its transfers and its dependencies.
struct alignas(64) PhaseLog {
  static constexpr i64 BYTES = 1 << 19;

  u8 bytes[BYTES];
  i64 used;
};

struct CapturedPhase {
  i64 step, layer, rows, transfers, dependencies;
  i64 schedule_ns;
  i64 horizon_ns;  // at the link's measured speed
  u64 fingerprint;
};

struct Recording {
  PhaseLog phases[2];           // of small batches and of large ones, so that neither crowds the other out
  Lane lanes[HELPER_LANE + 1];  // and one for each further helper
};
