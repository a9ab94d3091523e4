// The transfers that the scheduler orders together. Time is in ticks, and a link moves one byte a tick.
// Python reads this header.
#pragma once

#include <vector>

#include "kernels/graph/types.h"

constexpr int MAX_ENDPOINTS = 64;

// A transfer occupies its source's send side and each target's receive side for `bytes` ticks. One without
// targets occupies nothing: it stands for work between two transfers, or with no bytes, joins dependencies.
struct Transfer {
  u64 targets;  // a bit for each endpoint
  i64 bytes;
  i64 address;  // at the source
  i64 source;
};

// `after` starts once `before` has ended. before < after, so there are no cycles.
struct Dependency {
  int before;
  int after;
};

// A transfer's priority is the pressure on its endpoints: the bytes that they have to move. That is the
// phase's total (static) or what is not yet placed (remaining), over both sides (combined) or the one in use
// (directional). WAVES instead takes a bounded amount from each stream in turn, by address.
enum Priority : int {
  STATIC_COMBINED,
  STATIC_DIRECTIONAL,
  REMAINING_COMBINED,
  REMAINING_DIRECTIONAL,
  WAVES,
};

struct Replayed {
  u64 fingerprint;
  i64 schedule_ns;
};

struct Phase {
  std::vector<Transfer> transfers;
  std::vector<Dependency> dependencies;

  void clear() {
    transfers.clear();
    dependencies.clear();
  }

  int add(const Transfer& transfer) {
    transfers.push_back(transfer);
    return int(transfers.size()) - 1;
  }

  int join() { return add({}); }
  void order(int before, int after) { dependencies.push_back({before, after}); }
};

template <class Action>
INLINE void each_endpoint(u64 mask, Action action) {
  for (; mask; mask &= mask - 1) action(__builtin_ctzll(mask));
}
