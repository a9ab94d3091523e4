// What attention and its indexer do to a query or a key.
#pragma once

#include "kernels/ops/attention.h"
#include "kernels/cpu/machine.h"

INLINE void norm_and_rotate(const Rope& rope, float* head, int dim, const float* gain, float epsilon,
                            i64 row) {
  if (gain) rms_normalize(head, gain, dim, epsilon, head);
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
