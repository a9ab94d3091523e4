// What attention and its indexer do to a query or a key.
#pragma once

#include "kernels/ops/attention.h"
#include "kernels/cpu/machine.h"

// The two may be the same.
INLINE void normalize_without_gain(const float* x, int dim, float epsilon, float* out) {
  const float factor = 1.0f / __builtin_sqrtf(dot_product(x, x, dim) / float(dim) + epsilon);
  for (int i = 0; i < dim; i += LANES) store(out + i, load<Floats>(x + i) * factor);
}

INLINE void norm_and_rotate(const Rope& rope, float* head, int dim, const float* gain, float epsilon,
                            i64 row) {
  if (gain) rms_normalize(head, gain, dim, epsilon, head);
  head += rope.first;
  const int pairs = rope.dims / 2;
  const float* cosines = rope.angles + row * rope.dims;
  const float* sines = cosines + pairs;
  const auto rotate = [&](int pair, float& first, float& second) {
    const float x = first, y = second;
    first = x * cosines[pair] - y * sines[pair];
    second = y * cosines[pair] + x * sines[pair];
  };
  if (rope.adjacent_pairs) {
    for (int pair = 0; pair < pairs; pair++) rotate(pair, head[2 * pair], head[2 * pair + 1]);
  } else {
    for (int pair = 0; pair < pairs; pair++) rotate(pair, head[pair], head[pair + pairs]);
  }
}
