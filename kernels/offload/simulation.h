// Runs the planner with no device behind it: for hit rates at other cache sizes, benchmarks and tests.
// Python reads this header.
#pragma once

#include "kernels/offload/exchange.h"

struct Replay {
  i64 lookups[TIERS];
  i64 fetches;
  i64 plan_ns;  // includes one reading of the clock per batch
  i64 settle_ns;
};
