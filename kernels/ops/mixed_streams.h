// A residual of four streams that every block mixes (manifold-constrained hyper-connections, mHC).
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"

constexpr int MIXED_STREAMS = 4;
// A block's coefficients: how much it reads of each stream, how much it writes to each, and a matrix that
// mixes the streams.
constexpr int STREAM_COEFFICIENTS = (2 + MIXED_STREAMS) * MIXED_STREAMS;

// logits = matrix * the RMS norm of all of a row's streams together.
// out = the sum over streams of (sigmoid(scales[0] * logit + bias) + mixing_epsilon) * stream.
struct ReadStreamsArgs {
  const float* x;       // [rows][MIXED_STREAMS][width]
  const float* matrix;  // [logit_count][MIXED_STREAMS * width]
  const float* scales;  // of the logits for reading, for writing and for mixing
  const float* biases;  // [logit_count]
  float* logits;        // [rows][logit_count]
  float* coefficients;  // [rows][STREAM_COEFFICIENTS], for the write that follows; optional
  float* out;           // [rows][width]
  int width;
  int logit_count;  // STREAM_COEFFICIENTS, or MIXED_STREAMS if nothing is written back
  int iterations;   // of Sinkhorn's normalization
  float epsilon;
  float mixing_epsilon;
};

// Stream j becomes write[j] * added + the sum over i of mix[i][j] * stream i.
struct MixStreamsArgs {
  float* x;                   // [rows][MIXED_STREAMS][width]
  const float* added;         // [rows][width]
  const float* coefficients;  // [rows][STREAM_COEFFICIENTS]
  int width;
};
