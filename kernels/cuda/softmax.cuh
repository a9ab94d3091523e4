// The running softmax of all kinds of attention. Scores are in units of log 2.
//
// A run of cells gives a partial result, whose weights are 2^(score - peak). Peaks are whole numbers, so
// moving a sum to another peak is exact. A sum of partial results then depends only on their order, and not
// on when its peak was raised. That is how prompts and decode get the same bits.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/ops/attention.h"

constexpr float LOG2_E = 1.44269504f;
constexpr float NO_PEAK = -0x1p100f;  // of no cells; it is finite, so that a hidden cell's weight is 0
constexpr float PEAK_SLACK = 8;       // a sum may lag so far behind the true peak, which saves rescaling it

INLINE float weight_of(float score, float peak) {
  float weight;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(score - peak));
  return weight;
}

// 2^(from - to) for two peaks: exact, or 0 below the range of floats.
INLINE float rescaling(float from, float to) {
  return from_bits(bits_of(fmaxf(from - to, -127.0f) + (ROUNDER + 127)) << 23);
}

// One query's peak, and the sum of its weights. The caller keeps the weighted values.
struct Softmax {
  float peak = NO_PEAK, sum = 0;

  INLINE void store(float* tail) const { *reinterpret_cast<float2*>(tail) = {peak, sum}; }
  INLINE bool lags(float other_peak) const { return other_peak > peak + PEAK_SLACK; }

  // Returns the factor on the values so far.
  INLINE float raise(float other_peak) {
    const float higher = fmaxf(peak, other_peak), factor = rescaling(peak, higher);
    peak = higher;
    sum *= factor;
    return factor;
  }

  // Returns the factor on the part's values. This sum must not lag behind the part.
  INLINE float add(Softmax part) {
    const float factor = rescaling(part.peak, peak);
    sum = fused(part.sum, factor, sum);
    return factor;
  }

  // The factor that normalizes the values. A sink is one more score, which has no value.
  INLINE float finish(const float* sinks, int head) {
    if (!sinks) return 1.0f / sum;
    const float score = sinks[head] * LOG2_E, whole = ceilf(score), factor = raise(whole);
    add({whole, weight_of(score, whole)});
    return factor / sum;
  }
};

// Rounds away all below 2^-64, since what underflowed on the way does depend on when the peak was raised.
INLINE float normalized(float total, float factor) { return fused(total, factor, 0x1p-40f) - 0x1p-40f; }

// A warp sums `count` partial results, a dimension a lane. Result i has its values at part(i), and its
// Softmax behind the `dims` of them. Returns the lane's normalized value.
template <class Part>
INLINE float fold_partials(Part part, int count, int dims, int dimension, const float* sinks, int head) {
  struct Round {
    float values[32];
    float2 tail;  // a lane has that of one result
  };
  const auto load = [&](int first) {
    Round round = {{}, {NO_PEAK, 0}};
    if (first + lane_index() < count)
      round.tail = *reinterpret_cast<const float2*>(part(first + lane_index()) + dims);
#pragma unroll
    for (int group = 0; group < 32; group += 8) {
      if (first + group >= count) break;
#pragma unroll
      for (int i = group; i < group + 8; i++)
        round.values[i] = first + i < count ? part(first + i)[dimension] : 0.0f;
    }
    return round;
  };
  Softmax softmax;
  float total = 0;
  Round next = load(0);
#pragma unroll 1
  for (int first = 0; first < count; first += 32) {
    const Round round = next;
    if (first + 32 < count) next = load(first + 32);
    float peak = round.tail.x;
    for (int distance = 16; distance > 0; distance /= 2)
      peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, distance));
    total *= softmax.raise(peak);
    const float own_factor = rescaling(round.tail.x, softmax.peak);
#pragma unroll
    for (int group = 0; group < 32; group += 8) {
      if (first + group >= count) break;
#pragma unroll
      for (int i = group; i < group + 8; i++) {
        const float factor = __shfl_sync(WHOLE_WARP, own_factor, i);
        softmax.sum = fused(__shfl_sync(WHOLE_WARP, round.tail.y, i), factor, softmax.sum);
        total = fused(round.values[i], factor, total);
      }
    }
  }
  return normalized(total, softmax.finish(sinks, head));
}

// A warp writes values[first .. first + 31] in both forms, from a value a lane.
INLINE void store_lanes(float value, i64 first, float* values, ActivationBlock* blocks) {
  const auto neighbour = [&](int i) { return __shfl_sync(WHOLE_WARP, value, 4 * (lane_index() % 8) + i); };
  const float4 quarter = {neighbour(0), neighbour(1), neighbour(2), neighbour(3)};
  if (lane_index() < 8) store_both(quarter, first + 4 * lane_index(), values, blocks);
}

// Some threads, a multiple of eight, quantize `count` blocks of values that they have stored.
// Block i has the number block_at(i). Several loads are in flight, since no other warp may hide their wait.
template <class BlockAt>
INLINE void quantize_stored(const float* values, ActivationBlock* blocks, int count, int thread, int threads,
                            BlockAt block_at) {
  constexpr int in_flight = 8;
#pragma unroll 1
  for (int first = thread / 8; first < count; first += in_flight * threads / 8) {
    i64 numbers[in_flight];
    float4 quarters[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      numbers[i] = block_at(min(first + i * threads / 8, count - 1));
      quarters[i] = load4(values + 32 * numbers[i] + 4 * (thread % 8));
    }
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      if (first + i * threads / 8 < count) quantize_quarters(quarters[i], blocks + numbers[i]);
    }
  }
}
