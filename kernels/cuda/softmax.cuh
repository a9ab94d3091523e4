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
    if (!sinks) return __fdividef(1.0f, sum);
    const float score = sinks[head] * LOG2_E, whole = ceilf(score), factor = raise(whole);
    add({whole, weight_of(score, whole)});
    return __fdividef(factor, sum);
  }
};

// Rounds away all below 2^-64, since what underflowed on the way does depend on when the peak was raised.
INLINE float normalized(float total, float factor) { return fused(total, factor, 0x1p-40f) - 0x1p-40f; }

// For a kernel that writes `count` partial results for a query. If those are many, the fold starts only when
// this kernel ends: its blocks would crowd onto the first free processors, and read them all through those.
INLINE void await_inputs(int count) {
  wait_for_previous_kernel();
  if (count <= 40) release_next_kernel();
}

// A kernel that folds is too short to cover the loading of the next one's weights, so it lets that one start
// early. With more rows, in gridDim.y, that one's blocks would crowd onto the few free processors.
INLINE void await_partials() {
  if (gridDim.y <= 2) release_next_kernel();
  await_previous_kernel();
}

// The partial results of one query. Each has `dims` values and then its Softmax.
struct Partials {
  const float* start;
  u32 stride_bytes;
  int count, dims;
};

// Size of those, which a warp loads together, a dimension a lane.
template <int Size>
struct PartialRound {
  float values[Size];
  float2 tail;  // a lane has that of one result

  INLINE PartialRound(const Partials& all, int first, int dimension) {
    const u8* start = reinterpret_cast<const u8*>(all.start) + u64(first) * all.stride_bytes;
    const u32 last = min(all.count - first, Size) - 1;  // stands in for those after it
    const u32 own_tail = min(lane_index(), last) * all.stride_bytes + 4 * all.dims;
    tail = *reinterpret_cast<const float2*>(start + own_tail);
    const u32 end = last * all.stride_bytes + 4 * dimension;
    u32 offset = 4 * dimension;
#pragma unroll
    for (int i = 0; i < Size; i++, offset = min(offset + all.stride_bytes, end))
      values[i] = *reinterpret_cast<const float*>(start + offset);
  }

  // Only the first `count` are added.
  INLINE void add_to(Softmax& softmax, float& total, int count) const {
    const u32 highest = warp_max(ordered_key(tail.x));
    total *= softmax.raise(from_bits(highest >> 31 ? highest ^ 0x80000000u : ~highest));
    const float own_factor = lane_index() < count ? rescaling(tail.x, softmax.peak) : 0.0f;
#pragma unroll
    for (int i = 0; i < Size; i++) {
      const float factor = __shfl_sync(WHOLE_WARP, own_factor, i);
      softmax.sum = fused(__shfl_sync(WHOLE_WARP, tail.y, i), factor, softmax.sum);
      total = fused(values[i], factor, total);
    }
  }
};

// A warp sums them in order. Returns the lane's normalized value.
INLINE float fold_partials(const Partials& all, int dimension, const float* sinks, int head) {
  Softmax softmax;
  float total = 0;
  if (all.count <= 16) {  // then the time is that of the instructions
    PartialRound<16>(all, 0, dimension).add_to(softmax, total, all.count);
  } else {
    PartialRound<32> next(all, 0, dimension);
#pragma unroll 1
    for (int first = 0; first < all.count; first += 32) {
      const PartialRound<32> round = next;
      if (first + 32 < all.count) next = {all, first + 32, dimension};
      round.add_to(softmax, total, all.count - first);
    }
  }
  return normalized(total, softmax.finish(sinks, head));
}

// A warp writes values[first .. first + 31] in both forms, from a value a lane.
INLINE void store_lanes(float value, i64 first, float* values, ActivationBlock* blocks) {
  values[first + lane_index()] = value;
  const auto neighbour = [&](int i) { return __shfl_sync(WHOLE_WARP, value, 4 * (lane_index() % 8) + i); };
  const float quarter[4] = {neighbour(0), neighbour(1), neighbour(2), neighbour(3)};
  quantize_lanes(quarter, blocks + first / 32, WHOLE_WARP, lane_index() < 8);
}

// Some warps, of which this is number `warp`, quantize `count` blocks of values that they have stored.
// Block i has the number block_at(i). Several loads are in flight, since no other warp may hide their wait.
template <class BlockAt>
INLINE void quantize_stored(const float* values, ActivationBlock* blocks, int count, int warp, int warps,
                            BlockAt block_at) {
  constexpr int in_flight = 8;
#pragma unroll 1
  for (int first = 8 * warp; first < count; first += in_flight * 8 * warps) {
    const auto own = [&](int i) { return first + 8 * warps * i + lane_index() / 4; };
    i64 numbers[in_flight];
    float4 low[in_flight], high[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      numbers[i] = block_at(min(own(i), count - 1));
      const float* source = values + 32 * numbers[i] + 8 * (lane_index() % 4);
      low[i] = load4(source), high[i] = load4(source + 4);
    }
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      if (first + 8 * warps * i >= count) break;
      const float eight[8] = {low[i].x,  low[i].y,  low[i].z,  low[i].w,
                              high[i].x, high[i].y, high[i].z, high[i].w};
      quantize_lanes(eight, blocks + numbers[i], WHOLE_WARP, own(i) < count);
    }
  }
}
