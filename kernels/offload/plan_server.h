// What the planner's loop knows of a stage that it serves.
// Python reads this header.
#pragma once

#include "kernels/offload/exchange.h"

class Guest;

struct PlannedStage {
  Planner* planner;
  const Exchange* exchange;
  int layer;  // the one that it posts next, or -1 between steps
  // If set, the planner calls it between two looks at the mailbox; see cpu/miss_server.cpp.
  bool (*work_as_guest)(Guest* guest);
  Guest* guest;
};
