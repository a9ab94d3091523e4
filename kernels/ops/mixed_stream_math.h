// How a row's logits become the coefficients of mixed_streams.h, for the CPU and CUDA alike.
// The back end includes elementary.h first, and CUDA mixers.cuh.
#pragma once

#include "kernels/ops/mixed_streams.h"
#include "kernels/ops/mixer_math.h"

constexpr int FIRST_WRITE = MIXED_STREAMS, FIRST_MIX = 2 * MIXED_STREAMS;  // among the coefficients

// Notes how much a read takes of each stream as it was two mixes earlier.
INLINE void note_shares(const UsualShares& usual, float (&shares)[MIXED_STREAMS]) {
  const auto undo = [&](const float* coefficients) {
    float earlier[MIXED_STREAMS] = {};
    for (int i = 0; i < MIXED_STREAMS * MIXED_STREAMS; i++)
      earlier[i / MIXED_STREAMS] += coefficients[FIRST_MIX + i] * shares[i % MIXED_STREAMS];
    for (int stream = 0; stream < MIXED_STREAMS; stream++) shares[stream] = earlier[stream];
  };
  undo(usual.second_mix);
  undo(usual.first_mix);
  for (int stream = 0; stream < MIXED_STREAMS; stream++)
    usual.shares[stream] = running_mean(usual.shares[stream], shares[stream] - 0.5f);
}

// A GPU's exact division is a long routine, and Sinkhorn's iterations make a chain of them.
INLINE float reciprocal(float x) {
#ifdef __CUDACC__
  return fast_reciprocal(x);
#else
  return 1.0f / x;
#endif
}

// Divides each row of the matrix by its sum, or with `Columns` each column.
template <bool Columns>
INLINE void normalize_lines(float (&mix)[MIXED_STREAMS][MIXED_STREAMS], float epsilon) {
  for (int line = 0; line < MIXED_STREAMS; line++) {
    const auto at = [&](int i) -> float& { return Columns ? mix[i][line] : mix[line][i]; };
    const float factor = reciprocal((at(0) + at(1)) + (at(2) + at(3)) + epsilon);
    for (int i = 0; i < MIXED_STREAMS; i++) at(i) *= factor;
  }
}

// Sinkhorn's iterations bring the sum of every row and column of the mixing matrix close to 1.
// The matrix comes as the exponentials of its logits.
INLINE void store_balanced(const ReadStreamsArgs& args, float (&mix)[MIXED_STREAMS][MIXED_STREAMS],
                           float* coefficients) {
  normalize_lines<false>(mix, 0.0f);
  for (int i = 0; i < MIXED_STREAMS * MIXED_STREAMS; i++)
    mix[i / MIXED_STREAMS][i % MIXED_STREAMS] += args.mixing_epsilon;
  normalize_lines<true>(mix, args.mixing_epsilon);
  for (int iteration = 1; iteration < args.iterations; iteration++) {
    normalize_lines<false>(mix, args.mixing_epsilon);
    normalize_lines<true>(mix, args.mixing_epsilon);
  }
  for (int i = 0; i < MIXED_STREAMS * MIXED_STREAMS; i++)
    coefficients[FIRST_MIX + i] = mix[i / MIXED_STREAMS][i % MIXED_STREAMS];
}
