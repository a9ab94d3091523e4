// What the planner's loop knows of a stage that it serves.
// Python reads this header.
#pragma once

#include "kernels/offload/exchange.h"

struct PlannedStage {
  Planner* planner;
  const Exchange* exchange;
  int layer;  // the one that it posts next, or -1 between steps
};
