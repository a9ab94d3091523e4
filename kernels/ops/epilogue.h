// What follows a matrix product: its scale and bias, and the activation of a gated MLP.
// The CPU and CUDA share these, so an expert has the same bits on both. The back end includes elementary.h
// first. F is a float or a vector of floats.
#pragma once

#include "kernels/graph/types.h"

// GELU's tanh form is x * sigmoid(gelu_logit(x)).
template <class F>
INLINE F gelu_logit(F x) {
  return x * fused(x * x, splat<F>(0.0713548163f), splat<F>(1.59576912f));
}

// The comparisons let NaN through, so that it reaches the logits.
template <class F>
INLINE void clamp_gated(float limit, F& gate, F& up) {
  const F most = splat<F>(limit);
  gate = gate > most ? most : gate;
  up = up > most ? most : up;
  up = up < -most ? -most : up;
}

// An expert's hidden values.
template <class F>
INLINE F activate_gated(const ExpertLayer& layer, F gate, F up) {
  if (layer.limit > 0) clamp_gated(layer.limit, gate, up);
  F logit = gate;
  if (layer.activation == GEGLU) logit = gelu_logit(gate);
  if (layer.activation == SHIFTED_SWIGLU) {
    logit = gate * 1.702f;
    up = up + 1.0f;
  }
  return gate / (exponential(-logit) + 1.0f) * up;
}

// load(pointer) reads an F, and load_one(pointer) a float.
template <class F, class Load, class LoadOne>
INLINE F apply_epilogue(const Epilogue& epilogue, int row, F product, Load load, LoadOne load_one) {
  if (epilogue.scale) product = product * load_one(epilogue.scale);
  if (epilogue.bias) product = product + load(epilogue.bias + row);
  if (epilogue.cap > 0) {  // cap * tanh(product / cap)
    product = (1.0f - 2.0f / (exponential(product * (2.0f / epilogue.cap)) + 1.0f)) * epilogue.cap;
  }
  return product;
}

INLINE Epilogue expert_epilogue(const ExpertLayer& layer, const u8* blob, ExpertMatrix matrix) {
  const auto at = [&](int offset) {
    return offset ? reinterpret_cast<const float*>(blob + offset) : nullptr;
  };
  return {at(layer.scale_offsets[matrix]), at(layer.bias_offsets[matrix]), 0};
}
