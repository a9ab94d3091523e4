// What the kernels of ops/mixers.h share.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/ops/mixer_math.h"

INLINE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 fused(float4 a, float4 b, float4 c) {
  return {fused(a.x, b.x, c.x), fused(a.y, b.y, c.y), fused(a.z, b.z, c.z), fused(a.w, b.w, c.w)};
}
INLINE float activation(float x, bool silu) { return __fdividef(silu ? x : 1.0f, __expf(-x) + 1.0f); }
INLINE float4 activation(float4 x, bool silu) {
  return {activation(x.x, silu), activation(x.y, silu), activation(x.z, silu), activation(x.w, silu)};
}

INLINE int rows_of(const Batch* batch, bool outputs_only) {
  return outputs_only ? batch->outputs : batch->rows;
}

// A head's sum of squares, where adjacent lanes hold four of its 32, 64 or 128 numbers each.
INLINE float head_squares(float4 numbers, int head_dim) {
  const int lanes = head_dim / 4;
  const u32 mask = WHOLE_WARP >> (32 - lanes) << (lane_index() & -lanes);
  float sum = add_products(numbers, numbers, 0);
  for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(mask, sum, distance);
  return sum;
}
