// How a block reads a residual of several streams through a low-rank gate.
// Python reads this header.
#pragma once

#include "kernels/ops/dense.h"
#include "kernels/ops/mixers.h"

constexpr int MAX_GATED_STREAMS = 8, MAX_GATE_RANK = 512;
constexpr int NORMED_ROWS = 64;

// The next layer's read differs in its gains and its gates. Its gates would cost as much as this whole op, so
// their recent mean stands in for them.
struct GatedPrediction {
  const float* gain;         // [streams][width], the next layer's
  const float* usual_gates;  // likewise
  float* values;             // [rows][width]; absent without a prediction
};

// With X the normed streams, after their pending write:
//   values = the mean over the streams of sigmoid(up * silu(down * X / streams)) * X
//   inject.out = inject * X, the logits of each stream's share of the next write
// A GPU never stores X, and the CPU stores NORMED_ROWS rows of it at a time.
struct GatedReadArgs {
  StreamsArgs streams;      // with at most one added stream
  float* partials;          // CUDA only: [rows][streams][rank + PARTIAL_EXTRAS]
  float* values;            // [rows][width]
  ActivationBlock* blocks;  // the same, quantized
  float* usual_gates;       // [streams][width], optional: a running mean of the first row's gates, less 0.5
  GatedPrediction prediction;
  Matrix down;                  // [rank][streams * width]
  Matrix inject;                // [streams][streams * width], optional
  Matrix up;                    // [streams * width][rank]
  float* low;                   // [rows][rank], the operand of `up`
  ActivationBlock* low_blocks;  // CPU only: the same, quantized
};

// After a stream's products with `down` come a tile of those with `inject`, and the factor of its norm.
constexpr int PARTIAL_EXTRAS = TILE_ROWS + 4;
