// The arguments of the ops that recurrent layers, gates and residual streams need.
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"

// out = sigmoid(row_gate) * the mean over streams of f(x) * y, where f is the sigmoid, SiLU or GELU.
// Whatever is absent counts as 1.
struct ActivateArgs {
  const float* x;           // [rows][streams][width], optional
  const float* y;           // likewise
  const float* row_gate;    // [rows], optional
  float* values;            // [rows][width]
  ActivationBlock* blocks;  // the same, quantized
  int width;
  int streams;
  int silu;
  int gelu;
  int outputs_only;
  float limit;  // if not 0, x is first clamped to at most this, and y to within plus or minus this
};

// Each stream of x gains weight_scale * sigmoid(weight * input_scale) * added, and is then normed by itself.
struct StreamsArgs {
  float* x;                 // [rows][streams][width]
  const float* added;       // [rows][added_streams][width], optional
  const float* weights;     // [rows][streams], optional
  const float* gain;        // [streams][width], optional
  float* values;            // [rows or outputs][streams][width]
  ActivationBlock* blocks;  // the same, quantized
  int width;
  int streams;
  int added_streams;  // 1 or `streams`
  int replaces;       // x starts from zero
  int outputs_only;
  float input_scale;
  float weight_scale;
  float epsilon;
};

// For each stream, the signed square root of dot(a, b) / sqrt(width).
struct AgreementArgs {
  const float* a;  // [rows][streams][width]
  const float* b;  // likewise
  float* out;      // [rows][streams]
  int width;
  int streams;
};

// Row i of the target is that of output i, or without `outputs_only` the one that row i names as its source.
struct GatherArgs {
  const float* source;  // [][width]
  float* target;        // likewise
  int width;
  int outputs_only;
};

constexpr int TAPS = 4;
constexpr int MAX_DILATION = 3;

// A causal convolution of each channel over a sequence's rows.
struct ConvolveArgs {
  const float* x;     // [rows][channels]; absent when drafts are replayed
  const float* taps;  // [TAPS][channels], the oldest row's first
  float* out;         // [rows][channels]
  u8* history;        // of slot 0: [(TAPS - 1) * dilation][channels] floats, the last inputs
  float* journal;     // [MAX_DRAFTS][channels], optional
  i64 state_stride;
  int channels;
  int dilation;
  int silu;
  int unit_channels;  // each head of the first so many is scaled to length 1
  int head_dim;
};

// Some columns of a buffer's rows.
struct Columns {
  const float* rows;
  int first;
  int stride;

  INLINE const float* of(i64 row) const { return rows + row * stride + first; }
};

// The gated delta rule, from its convolutions to its gated norm. Value head j reads key head j % key_heads.
// With t = decay + bias, a token keeps exp(rate * softplus(t)) of a head's state. With a `decay_bound` each
// channel of the key has its own t, and keeps exp(decay_bound * sigmoid(-rate * t)).
// out = the RMS norm of each head's result, times the SiLU or the sigmoid of its gates.
struct DeltaArgs {
  // Their outs hold the queries, keys and values: one has all three, or each has its own.
  ConvolveArgs convolution[3];
  Columns queries;          // [key_heads][dim]
  Columns keys;             // likewise
  Columns values;           // [heads][dim]
  const float* decays;      // [rows][heads], or [rows][heads][dim]; absent when drafts are replayed
  const float* strengths;   // [rows][heads]; likewise absent
  const float* rates;       // [heads], negative
  const float* biases;      // as a row of the decays
  const float* gates;       // [rows][heads][dim]; absent when drafts are replayed, and then there is no norm
  const float* gain;        // [dim]
  float* out;               // [rows][heads][dim]
  ActivationBlock* blocks;  // the same, quantized
  u32* arrivals;            // CUDA only: [FUSED_DELTA_ROWS][key_heads] counters
  u8* matrices;             // of slot 0: [heads][dim * dim] floats, in the back end's own order
  float* decay_journal;     // MAX_DRAFTS rows of the decays
  float* strength_journal;  // likewise
  i64 state_stride;
  int convolutions;
  int key_heads;
  int heads;
  int dim;
  int silu;
  float decay_bound;  // negative, or 0
  float epsilon;
};
