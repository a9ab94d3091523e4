// How a row's logits become the coefficients of mixed_streams.h, for the CPU and CUDA alike.
// The back end includes elementary.h first.
#pragma once

#include "kernels/ops/mixed_streams.h"
#include "kernels/ops/mixer_math.h"

constexpr int FIRST_WRITE = MIXED_STREAMS, FIRST_MIX = 2 * MIXED_STREAMS;  // among the coefficients

INLINE float read_coefficient(const ReadStreamsArgs& args, const float* logits, int stream) {
  return sigmoid(fused(logits[stream], args.scales[0], args.biases[stream])) + args.mixing_epsilon;
}

// Divides each row of the matrix by its sum, or with `Columns` each column.
template <bool Columns>
INLINE void normalize_lines(float (&mix)[MIXED_STREAMS][MIXED_STREAMS], float epsilon) {
  for (int line = 0; line < MIXED_STREAMS; line++) {
    const auto at = [&](int i) -> float& { return Columns ? mix[i][line] : mix[line][i]; };
    const float factor = 1.0f / ((at(0) + at(1)) + (at(2) + at(3)) + epsilon);
    for (int i = 0; i < MIXED_STREAMS; i++) at(i) *= factor;
  }
}

// Sinkhorn's iterations bring the sum of every row and column of the mixing matrix close to 1.
INLINE void store_write_coefficients(const ReadStreamsArgs& args, const float* logits, float* coefficients) {
  float mix[MIXED_STREAMS][MIXED_STREAMS];
  for (int i = 0; i < MIXED_STREAMS; i++) {
    const int write = FIRST_WRITE + i, first = FIRST_MIX + i * MIXED_STREAMS;
    coefficients[write] = 2.0f * sigmoid(fused(logits[write], args.scales[1], args.biases[write]));
    float largest = -3e38f;
    for (int j = 0; j < MIXED_STREAMS; j++) {
      mix[i][j] = fused(logits[first + j], args.scales[2], args.biases[first + j]);
      largest = mix[i][j] > largest ? mix[i][j] : largest;
    }
    for (int j = 0; j < MIXED_STREAMS; j++) mix[i][j] = exponential(mix[i][j] - largest);
  }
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
