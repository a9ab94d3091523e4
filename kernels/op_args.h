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

// One head's keys or values in a page: [PAGE * head_dim] fp16 numbers, in the back end's own order, or as
// many int8 codes and then their fp16 scales, [head_dim / 32][PAGE].
struct HeadCache {
  u8* start;
  int head_dim;

  static INLINE int bytes(int head_dim, bool int8) {
    return int8 ? PAGE * (head_dim + head_dim / 16) : 2 * PAGE * head_dim;
  }
  INLINE u16* halves() const { return reinterpret_cast<u16*>(start); }
  INLINE signed char* codes() const { return reinterpret_cast<signed char*>(start); }
  INLINE u16* scales(int dimension) const {
    return reinterpret_cast<u16*>(start + PAGE * head_dim) + dimension / 32 * PAGE;
  }
};

struct PageCache {
  HeadCache keys, values;
};

struct AttentionArgs {
  float* queries;           // [rows][heads][head_dim], normed and rotated in place
  const float* keys;        // [rows][kv_heads][head_dim]
  const float* new_values;  // likewise
  const float* query_gain;  // [head_dim], optional
  const float* key_gain;    // likewise
  const float* rotations;   // [context][cos, sin][head_dim / 2]
  const int* page_table;    // [slots][slot_pages]
  u8* cache;                // this layer's part of page 0: [kv_heads][K, V], each a HeadCache
  float* partials;          // [NARROW_ROWS][heads][slot_pages][head_dim + PARTIAL_TAIL]
  float* values;            // [rows][heads * head_dim]
  ActivationBlock* blocks;  // the same, quantized
  i64 page_stride;          // A page holds every layer, so that it moves in one copy.
  int heads;
  int kv_heads;
  int head_dim;
  int slot_pages;
  int int8;
  int adjacent_pairs;  // rotate (2i, 2i + 1) rather than (i, i + head_dim / 2)
  float epsilon;
  float scale;
};

struct Router {
  const float* x;       // [rows][width]
  const float* gain;    // [width], optional
  const float* matrix;  // [experts][width]
  float* logits;        // [rows][experts]
  short* ids;           // [rows][top_k]
};

// The top k logits, ties to the lower id, and the softmax over them.
// A second router is the next layer's, on this layer's residual: a guess that steers only copies.
struct GateArgs {
  Router router[2];
  float* weights;      // [rows][top_k]
  const i64* offsets;  // of ExpertsArgs
  int routers;
  int layer;
  int width;
  int experts;
  int top_k;
  float route_prior;  // added to the logits of cached experts, for the choice alone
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
  const short* guesses;  // like ids, optional
  u8* work;              // CUDA only: see cuda/work.cuh
  u8* lists;             // likewise
  float* gate_up;        // CUDA only: [entries][2 * width]
  u8* activated;         // [entries][operand bytes of down]
  float* products;       // [entries][hidden]
  float* x;              // [rows][hidden]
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
