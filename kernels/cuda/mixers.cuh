// What the kernels of ops/mixers.h share.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/ops/mixer_math.h"

INLINE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 fused(float4 a, float4 b, float4 c) {
  return {fused(a.x, b.x, c.x), fused(a.y, b.y, c.y), fused(a.z, b.z, c.z), fused(a.w, b.w, c.w)};
}

// One instruction each. CUDA's own functions spend several more on subnormals, which matter to no gate.
INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float fast_exp(float x) {
  x *= 1.44269502f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float activation(float x, bool silu) {
  return (silu ? x : 1.0f) * fast_reciprocal(fast_exp(-x) + 1.0f);
}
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

// Four channels of a convolution's result, from its inputs, the oldest first.
INLINE float4 convolved(const ConvolveArgs& args, int channel, const float4 (&taps)[TAPS],
                        const float4 (&inputs)[TAPS]) {
  float4 sum = {};
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) sum = fused(inputs[tap], taps[tap], sum);
  if (args.silu) sum = activation(sum, true);
  return channel < args.unit_channels ? sum * rsqrtf(head_squares(sum, args.head_dim) + UNIT_EPSILON) : sum;
}
