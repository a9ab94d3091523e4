// How a router's logits become the scores that choose experts, and their weights. The CPU and CUDA share
// this; each back end adds its own search for the top k. It includes elementary.h first.
//
// A Team is the threads that work on one row:
//   each(action)       calls action(slot, expert) for this thread's experts; `slot` indexes its own arrays
//   best_groups(count, keep, score_of)  is a bit for each of the `keep` groups with the highest scores
#pragma once

#include "kernels/ops/dense.h"

class RowRouting {
 public:
  INLINE RowRouting(const GateArgs& args, const Router& router, bool prediction, i64 row)
      : args_(args),
        router_(router),
        logits_(router.logits + row * args.experts),
        cached_(args.route_prior != 0 && !prediction ? args.offsets + args.layer * args.experts : nullptr) {}

  // The experts with the highest scores are chosen. The logits and the biases are read in loops of their
  // own, so that a GPU has those loads in flight together.
  template <class Team>
  INLINE void fill_scores(const Team& team, float* scores) const {
    team.each([&](int slot, int expert) { scores[slot] = logits_[expert] + prior(expert); });
    if (args_.scoring == SOFTMAX_SCORING) return;
    team.each([&](int slot, int) { scores[slot] = affinity(scores[slot]); });
    team.each([&](int slot, int expert) { scores[slot] += selection_bias(expert); });
    if (args_.groups <= 1) return;
    const int size = args_.experts / args_.groups;
    const u32 kept = team.best_groups(args_.groups, args_.kept_groups,
                                      [&](int group) { return group_score(group * size, size); });
    team.each([&](int slot, int expert) {
      if (!(kept >> expert / size & 1)) scores[slot] = from_bits(0xFF800000u);  // minus infinity
    });
  }

  // Of a chosen expert, before `normalized`. `best` is the first choice.
  INLINE float weight(int expert, int best) const {
    if (args_.scoring == SOFTMAX_SCORING) return exponential(logits_[expert] - logits_[best]);
    return affinity(logits_[expert]);
  }

  // `total` is the sum of the chosen experts' weights.
  INLINE float normalized(float weight, float total) const {
    return args_.normalizes ? weight / (total + 1e-20f) : weight;
  }

 private:
  INLINE float prior(int expert) const { return cached_ && cached_[expert] >= 0 ? args_.route_prior : 0; }
  INLINE float selection_bias(int expert) const {
    return router_.selection_bias ? router_.selection_bias[expert] : 0.0f;
  }
  INLINE float affinity(float logit) const {
    if (args_.scoring == SIGMOID_SCORING) return 1.0f / (exponential(-logit) + 1.0f);
    // For a small power, adding 1 would round most of it away, so the logarithm's series takes over.
    const float power = exponential(logit), series = power * (1.0f - power * (0.5f - power / 3.0f));
    return sqrtf(logit > 20.0f ? logit : power >= 0.02f ? logarithm(1.0f + power) : series);
  }

  // The sum of a group's two highest scores. It is never NaN, so groups always have an order.
  INLINE float group_score(int first, int size) const {
    float best = -1e30f, second = -1e30f;
    for (int expert = first; expert < first + size; expert++) {
      const float score = affinity(logits_[expert] + prior(expert)) + selection_bias(expert);
      second = score > best ? best : score > second ? score : second;
      best = score > best ? score : best;
    }
    return best + second;
  }

  const GateArgs& args_;
  const Router& router_;
  const float* logits_;
  const i64* cached_;  // the cache offsets of this layer's experts, if a route prior favours them
};

// Ties go to the lower group.
INLINE bool outranks(float score, int group, float other_score, int other_group) {
  return score > other_score || (score == other_score && group < other_group);
}
