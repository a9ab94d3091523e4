// A residual of four streams that every block mixes (manifold-constrained hyper-connections, mHC).
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"

constexpr int MIXED_STREAMS = 4;
// A block's coefficients: how much it reads of each stream, how much it writes to each, and a matrix that
// mixes the streams.
constexpr int STREAM_COEFFICIENTS = (2 + MIXED_STREAMS) * MIXED_STREAMS;

// A GPU sums the logits in slices of so many columns of every stream. Each slice has a line of partial sums:
// the logits', and then the sum of squares.
constexpr int STREAM_SLICE = 128, SLICE_SUMS = 32;

// The next layer's experts read the streams with other shares, after two more mixes. Those coefficients would
// cost twice as much as this whole op, so the recent mean of what they came to stands in for them.
struct MixedPrediction {
  const float* usual_shares;  // the next layer's
  float* values;              // [rows][width], like `out`; absent without a prediction
};

// For the layer before, which predicts this read.
struct UsualShares {
  const float* first_mix;   // the coefficients of that layer's read
  const float* second_mix;  // and of the read between the two
  float* shares;            // [MIXED_STREAMS], optional: a running mean of the first row's shares, less 0.5
};

// logits = matrix * the RMS norm of all of a row's streams together.
// out = the sum over streams of (sigmoid(scales[0] * logit + bias) + mixing_epsilon) * stream.
struct ReadStreamsArgs {
  const float* x;       // [rows][MIXED_STREAMS][width]
  const float* matrix;  // [logit_count][MIXED_STREAMS * width]
  const float* scales;  // of the logits for reading, for writing and for mixing
  const float* biases;  // [logit_count]
  float* logits;        // [rows][logit_count]; on a GPU [rows][slices][SLICE_SUMS]
  float* coefficients;  // [rows][STREAM_COEFFICIENTS], for the write that follows; optional
  float* out;           // [rows][width]
  MixedPrediction prediction;
  UsualShares usual;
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
