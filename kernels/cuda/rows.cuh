// Chooses a row's experts, which more than one kernel does.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/ops/routing.h"

// A warp does a row's routing; see routing.h. EXPERTS is set at compile time.
struct RoutingWarp {
  static constexpr int per_lane = (EXPERTS + 31) / 32;

  // Lanes past the last expert repeat it.
  template <class Action>
  INLINE void each(Action action) const {
#pragma unroll
    for (int slot = 0; slot < per_lane; slot++) action(slot, min(32 * slot + lane_index(), EXPERTS - 1));
  }

  template <class Score>
  INLINE u32 best_groups(int count, int keep, Score score_of) const {
    const float own = score_of(min(lane_index(), count - 1));
    int better = 0;
    for (int other = 0; other < count; other++)
      better += outranks(__shfl_sync(WHOLE_WARP, own, other), other, own, lane_index());
    return __ballot_sync(WHOLE_WARP, lane_index() < count && better < keep);
  }
};

// A lane's few best experts, in order. Of equal ones, the first that was offered comes first.
struct Shortlist {
  static constexpr int length = 3;
  static constexpr u32 USED_UP = ~0u;  // in place of a key, and above all of them
  u32 keys[length] = {};
  int experts[length] = {};

  INLINE void offer(u32 key, int expert) {
#pragma unroll
    for (int i = length - 1; i >= 0; i--) {
      const bool shifts = i > 0 && key > keys[max(i - 1, 0)];
      if (key > keys[i]) {
        keys[i] = shifts ? keys[max(i - 1, 0)] : key;
        experts[i] = shifts ? experts[max(i - 1, 0)] : expert;
      }
    }
  }

  INLINE void drop_first() {
#pragma unroll
    for (int i = 1; i < length; i++) keys[i - 1] = keys[i], experts[i - 1] = experts[i];
    keys[length - 1] = USED_UP;
  }
};

// The whole warp searches, and lane r gets the expert of rank r, for r < ranks. A lane seldom has more of
// them than its shortlist holds, so it seldom looks through its experts twice.
INLINE int best_experts(const RowRouting& routing, int ranks) {
  constexpr int per_lane = RoutingWarp::per_lane;
  float scores[per_lane];
  routing.fill_scores(RoutingWarp{}, scores);
  int chosen = 0, rank = 0;
  u32 taken = 0;  // a bit for each of the lane's experts
  do {
    Shortlist list;
#pragma unroll
    for (int i = 0; i < per_lane; i++) {
      const int expert = 32 * i + lane_index();
      const u32 key = min(ordered_key(scores[i]), Shortlist::USED_UP - 1);
      list.offer(expert < EXPERTS && !(taken >> i & 1) ? key : 0, expert);
    }
#pragma unroll 1
    for (; rank < ranks; rank++) {
      const u32 best = warp_max(list.keys[0]);
      const u32 expert = MAX_EXPERTS - warp_max(list.keys[0] == best ? MAX_EXPERTS - list.experts[0] : 0);
      if (best == Shortlist::USED_UP) break;
      chosen = lane_index() == rank ? expert : chosen;
      if (expert % 32 == lane_index()) {
        taken |= 1u << expert / 32;
        list.drop_first();
      }
    }
  } while (rank < ranks);
  return chosen;
}

// Likewise, or from the router's table. The row may lie past the end of the batch.
INLINE int ranked_experts(const GateArgs& args, const Router& router, const RowRouting& routing,
                          const Batch* batch, int row) {
  if (!router.by_token) return best_experts(routing, args.top_k);
  const int token = batch->row[min(row, batch->rows - 1)].token;
  return router.by_token[token * args.top_k + min(lane_index(), args.top_k - 1)];
}

// One warp chooses a row's experts, and stores them. Lane r returns the one of rank r.
INLINE int choose_experts(const GateArgs& args, const Batch* batch, bool prediction, i64 row) {
  const Router router = prediction ? args.router[1] : args.router[0];
  const RowRouting routing(args, router, prediction, row);
  const int chosen = ranked_experts(args, router, routing, batch, row);
  if (lane_index() < args.top_k) router.ids[row * args.top_k + lane_index()] = chosen;
  return chosen;
}

// The same warp stores their weights. A prediction has none.
INLINE void weigh_experts(const GateArgs& args, i64 row, int chosen) {
  const RowRouting routing(args, args.router[0], false, row);
  const float weight = routing.weight(chosen, __shfl_sync(WHOLE_WARP, chosen, 0));
  const float total = warp_sum(lane_index() < args.top_k ? weight : 0.0f);
  if (lane_index() < args.top_k)
    args.weights[row * args.top_k + lane_index()] = routing.normalized(weight, total);
}
