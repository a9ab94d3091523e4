// The arithmetic of ActivateArgs, for its own kernel and for a GEMV that begins with it.
#pragma once

#include "kernels/cuda/mixers.cuh"

INLINE float4 gelu_logits(float4 x) {
  return {gelu_logit(x.x), gelu_logit(x.y), gelu_logit(x.z), gelu_logit(x.w)};
}

// sum + f(x) * y
INLINE float4 add_activated(const ActivateArgs& args, float4 x, float4 y, float4 sum) {
  if (args.limit > 0) {
    clamp_gated(args.limit, x.x, y.x);
    clamp_gated(args.limit, x.y, y.y);
    clamp_gated(args.limit, x.z, y.z);
    clamp_gated(args.limit, x.w, y.w);
  }
  float4 activated = {1, 1, 1, 1};
  if (args.x) {
    activated = activation(args.gelu ? gelu_logits(x) : x, false);
    if (args.gelu || args.silu) activated = activated * x;
  }
  return fused(activated, y, sum);
}

// What scales a whole row.
INLINE float row_factor(const ActivateArgs& args, float row_gate) {
  return __fdividef(args.row_gate ? activation(row_gate, false) : 1.0f, args.streams);
}
