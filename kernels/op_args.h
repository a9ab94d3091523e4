// The arguments of each op, for the CPU and CUDA alike. abi.py mirrors them field by field.
// Row counts are read from the window when the op runs. An optional pointer may be null.
#pragma once

#include "kernels/exchange.h"

struct EmbedArgs {
  const u8* table;  // tiles of [vocabulary][width]
  float* out;       // [rows][width]
  int type;
  int width;
  float scale;
};

struct NormArgs {
  const float* x;           // [rows][width]
  const float* gain;        // [width]
  float* values;            // [rows or outputs][width]
  ActivationBlock* blocks;  // the same, quantized
  int width;
  int outputs_only;
  float epsilon;
};

struct Matrix {
  const u8* tiles;    // [rows][columns]
  const u8* operand;  // [input rows], in the form that `type` takes
  float* out;         // [input rows][rows]
  int type;
  int rows;
};

// Up to three matrices with one input. out = scale * product, plus the old out if `accumulate`.
struct MatmulArgs {
  Matrix matrix[3];
  int matrices;
  int columns;
  int outputs_only;
  int accumulate;
  float scale;
};

// One page's partial result is [head_dim] unnormalised values, the largest score, the weights' sum, padding.
constexpr int PARTIAL_TAIL = 4;

struct AttentionArgs {
  float* queries;           // [rows][heads][head_dim], normed and rotated in place
  const float* keys;        // [rows][kv_heads][head_dim]
  const float* new_values;  // likewise
  const float* query_gain;  // [head_dim], optional
  const float* key_gain;    // likewise
  const float* rotations;   // [context][cos, sin][head_dim / 2]
  const int* page_table;    // [slots][slot_pages]
  u16* cache;               // this layer's part of page 0: [kv_heads][K, V][PAGE * head_dim], fp16
  float* partials;          // [NARROW_ROWS][heads][slot_pages][head_dim + PARTIAL_TAIL]
  float* values;            // [rows][heads * head_dim]
  ActivationBlock* blocks;  // the same, quantized
  i64 page_stride;          // in halves. A page holds every layer, so that it moves in one copy.
  int heads;
  int kv_heads;
  int head_dim;
  int slot_pages;
  int adjacent_pairs;  // rotate (2i, 2i + 1) rather than (i, i + head_dim / 2)
  float epsilon;
  float scale;
};

// The top k logits, ties to the lower id, and the softmax over them.
struct GateArgs {
  const float* x;       // [rows][width]
  const float* matrix;  // [experts][width]
  float* logits;        // [rows][experts]
  short* ids;           // [rows][top_k]
  float* weights;       // [rows][top_k]
  int width;
  int experts;
  int top_k;
};

// x += scale * sum over ranks of weight * expert(operand).
struct ExpertsArgs {
  Exchange exchange;
  ExpertLayer shape;
  const u8* arena;  // every expert, in host memory
  u8* cache;        // the primary's experts
  i64* offsets;     // [layers * experts] in the cache, or -1
  const u8* operand;
  const short* ids;
  const float* weights;
  u8* work;         // CUDA only: the lists of cuda/work.cuh
  float* gate_up;   // CUDA only: [entries][2 * width]
  u8* activated;    // [entries][operand bytes of down]
  float* products;  // [entries][hidden]
  float* x;         // [rows][hidden]
  int max_entries;
  int layer;
  int alone;  // no planner: the cache is the arena
  float scale;
};

struct PickArgs {
  const float* logits;  // [outputs][vocabulary]
  const float* bias;    // likewise, in host memory
  const u8* seen;       // likewise: whether the repetition penalty applies
  u64* candidates;      // likewise, scratch
  Pick* picks;          // [outputs]
  int vocabulary;
};
