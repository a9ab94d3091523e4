// What both kinds of attention share: writing a cell, and merging partial results.
#pragma once

#include <algorithm>

#include "kernels/cpu/matmul.h"
#include "kernels/ops/attention.h"

// Dimension i goes to first + i * stride.
template <int Cells>
void write_cell(HeadCells<Cells> cache, bool int8, int cell, int first, int stride, const float* values) {
  for (int start = 0; start < cache.head_dim; start += 32) {
    if (!int8) {
      for (int i = start; i < start + 32; i++) cache.halves()[first + i * stride] = to_half(values[i]);
      continue;
    }
    ActivationBlock block;
    quantize(values + start, 32, &block);
    for (int i = 0; i < 32; i++) cache.codes()[first + (start + i) * stride] = block.codes[i];
    cache.scales(start)[cell] = to_half(block.scale);
  }
}

// Both are laid out as PARTIAL_TAIL says.
inline void fold_partial(float* total, const float* partial, int dim) {
  const bool rises = partial[dim] > total[dim];
  const float shrink = exponential(rises ? total[dim] - partial[dim] : partial[dim] - total[dim]);
  const float keep = rises ? shrink : 1.0f, add = rises ? 1.0f : shrink;
  for (int i = 0; i < dim; i += LANES) {
    store(total + i, fused(load<Floats>(partial + i), splat<Floats>(add), load<Floats>(total + i) * keep));
  }
  total[dim] = rises ? partial[dim] : total[dim];
  total[dim + 1] = fused(partial[dim + 1], add, total[dim + 1] * keep);
}

// A sink is one more score, whose value is zero.
inline void fold_sink(float* total, float sink, int dim) {
  float partial[MAX_HEAD_DIM + PARTIAL_TAIL];
  std::fill_n(partial, dim, 0.0f);
  partial[dim] = sink;
  partial[dim + 1] = 1;
  fold_partial(total, partial, dim);
}

// Divides by the sum of the weights, and writes the result in both forms.
inline void store_normalized(const float* total, int dim, float* values, ActivationBlock* blocks) {
  for (int i = 0; i < dim; i += LANES) store(values + i, load<Floats>(total + i) / total[dim + 1]);
  quantize(values, dim, blocks);
}
