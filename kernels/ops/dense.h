// The arguments of each op, for the CPU and CUDA alike.
// Row counts are read from the batch when the op runs. An optional pointer may be null.
// Python reads this header.
#pragma once

#include "kernels/offload/exchange.h"

struct EmbedArgs {
  const u8* table;  // tiles of [vocabulary * width / columns][columns]
  float* out;       // [rows][width]
  int type;
  int width;
  int columns;  // divides the width; see Format.table_columns
  int by_row;   // the table has an embedding for each row of the batch, not for each token
  float scale;
};

// values = the RMS norm of x. With `accumulate`, values = (values + that norm) * scale, and there are no
// blocks.
struct NormArgs {
  const float* x;           // [rows][width]
  const float* gain;        // [width]
  float* values;            // [rows or outputs][width]
  ActivationBlock* blocks;  // the same, quantized
  const float* scale;       // one number, optional
  int width;
  int outputs_only;
  int accumulate;
  float epsilon;
};

struct Matrix {
  const u8* tiles;    // [rows][columns]
  const u8* operand;  // [input rows], in the form that `type` takes
  float* out;         // [input rows][rows]
  int type;
  int rows;
  Epilogue epilogue;
};

// Up to six matrices with one input. out = scale * product, plus the old out if `accumulate`.
constexpr int MAX_MATRICES = 6;
struct MatmulArgs {
  Matrix matrix[MAX_MATRICES];
  int matrices;
  int columns;
  int streams;    // input rows for each row of the batch
  int head_rows;  // if not 0, an input row has `columns` for each head, and each head has so many weight rows
  int outputs_only;
  int accumulate;
  float scale;
};

struct Router {
  const float* x;               // [rows][width]
  const float* gain;            // [width], optional: x is then RMS-normed first
  const float* matrix;          // [experts][width]; absent if a matmul has made the logits
  const float* bias;            // [experts], optional; only with a matrix
  const float* selection_bias;  // [experts], optional: added to the scores, for the choice alone
  const short* by_token;        // [vocabulary][top_k], optional: these are chosen, and scores only weigh them
  float* logits;                // [rows][experts]
  short* ids;                   // [rows][top_k]
};

enum Scoring {
  SOFTMAX_SCORING,        // the top k logits, weighted by the softmax over those
  SIGMOID_SCORING,        // the top k of sigmoid(logit) + selection bias, weighted by that sigmoid
  ROOT_SOFTPLUS_SCORING,  // likewise, with sqrt(softplus(logit))
};

// Chooses each row's experts and their weights; see routing.h. Ties go to the lower id.
// A second router is the next layer's, on this layer's residual: a prediction that steers only copies.
struct GateArgs {
  Router router[2];
  float* weights;      // [rows][top_k]
  const i64* offsets;  // of ExpertsArgs
  int routers;
  int layer;
  int width;
  int experts;
  int top_k;
  int scoring;
  int normalizes;  // a row's weights add up to 1
  int groups;  // with sigmoid scores: the experts form so many groups, and only the best `kept_groups` count
  int kept_groups;
  float route_prior;  // added to the logits of cached experts, for the choice alone
  float epsilon;
};

// x += scale * sum over ranks of weight * expert(operand).
struct ExpertsArgs {
  Exchange exchange;
  ExpertLayer shape;
  u8* arena;     // the experts in RAM
  u8* cache;     // the primary's experts
  i64* offsets;  // [layers * experts] in the cache, or -1
  const u8* operand;
  const short* ids;
  const float* weights;
  const short* predictions;  // like ids, optional
  u8* work;                  // CUDA only: see cuda/work.cuh
  u8* lists;                 // likewise
  float* gate_up;            // CUDA only: [2][max_entries][width], if those matrices differ in type
  u8* activated;             // [entries][operand bytes of down]
  float* products;           // [entries][hidden]
  float* x;                  // [rows][hidden]
  int max_entries;
  int layer;
  int replaces;  // x starts from zero
  float scale;
};

// What the stages of sampling.h hand on, for one row.
constexpr int SAMPLE_PARTS = 128;
struct SampleState {
  u64 best[SAMPLE_PARTS];           // by the model's own logits
  u64 best_adjusted[SAMPLE_PARTS];  // after the token sets
  u64 powers[SAMPLE_PARTS];
  int candidates;
};
constexpr int SAMPLE_STATE_BYTES = sizeof(SampleState);

struct SampleArgs {
  const float* logits;    // [outputs][vocabulary]
  const float* bias;      // likewise, in host memory; only those of BIASED_TOKENS are valid
  u64* candidates;        // likewise, scratch
  const u32* token_sets;  // [outputs][TOKEN_SETS][a bit for each token], in host memory
  u32* near_sets;         // scratch for a copy of those
  SampleState* states;    // [outputs], scratch
  SampledToken* samples;  // [outputs]
  int vocabulary;
};
