// Work on single rows that more than one kernel does.
#pragma once

#include "kernels/cuda/norm.cuh"

// One warp chooses a row's experts. EXPERTS is set at compile time.
INLINE void choose_experts(const GateArgs& args, bool prediction, i64 row) {
  const Router router = prediction ? args.router[1] : args.router[0];
  constexpr int per_lane = (EXPERTS + 31) / 32;
  const float* logits = router.logits + row * EXPERTS;
  u32 keys[per_lane];
#pragma unroll
  for (int i = 0; i < per_lane; i++) {
    const int expert = min(32 * i + lane_index(), EXPERTS - 1);
    const bool favoured =
        args.route_prior != 0 && !prediction && args.offsets[args.layer * EXPERTS + expert] >= 0;
    keys[i] =
        32 * i + lane_index() < EXPERTS ? ordered_key(logits[expert] + (favoured ? args.route_prior : 0)) : 0;
  }
  int chosen = 0;  // lane r keeps rank r
  for (int rank = 0; rank < args.top_k; rank++) {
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
  const float logit = logits[chosen];
  const float relative = exponential(logit - __shfl_sync(WHOLE_WARP, logit, 0));
  const float total = warp_sum(lane_index() < args.top_k ? relative : 0.0f);
  if (lane_index() < args.top_k) {
    router.ids[row * args.top_k + lane_index()] = chosen;
    if (!prediction) args.weights[row * args.top_k + lane_index()] = relative / total;
  }
}
