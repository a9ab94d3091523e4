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

// The whole warp searches, and lane r gets the expert of rank r, for r < ranks.
INLINE int best_experts(const RowRouting& routing, int ranks) {
  constexpr int per_lane = RoutingWarp::per_lane;
  float scores[per_lane];
  routing.fill_scores(RoutingWarp{}, scores);
  u32 keys[per_lane];
#pragma unroll
  for (int i = 0; i < per_lane; i++) keys[i] = 32 * i + lane_index() < EXPERTS ? ordered_key(scores[i]) : 0;
  int chosen = 0;
  for (int rank = 0; rank < ranks; rank++) {
    u32 best = 0;
    int expert = 0;
#pragma unroll
    for (int i = 0; i < per_lane; i++) {
      expert = keys[i] > best ? 32 * i + lane_index() : expert;
      best = max(best, keys[i]);
    }
    const bool is_best = best == warp_max(best);
    expert = MAX_EXPERTS - warp_max(is_best ? MAX_EXPERTS - expert : 0);
#pragma unroll
    for (int i = 0; i < per_lane; i++) keys[i] = 32 * i + lane_index() == expert ? 0 : keys[i];
    chosen = lane_index() == rank ? expert : chosen;
  }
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
