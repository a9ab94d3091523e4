// The indexer, which chooses the blocks that sparse attention reads.
// Python reads this header.
#pragma once

#include "kernels/ops/attention.h"

constexpr int MAX_INDEX_HEADS = 64;
constexpr int INDEX_ROWS = 256;  // are scored at a time

// Chooses each row's blocks by the sum over heads of weight * relu(query . the block's key).
// Ties go to the earlier block.
struct IndexArgs {
  Rope rope;
  Rope key_rope;            // at the position of the block's first row
  float* queries;           // [rows][heads][dim], which may be changed in place
  const float* weights;     // [rows][heads], optional
  const float* pooled;      // [rows][dim]: the pooled keys of the last BLOCK rows
  const float* query_gain;  // [dim], optional
  const float* key_gain;    // likewise
  const int* page_table;
  u8* keys;       // this layer's part of page 0
  float* scores;  // [INDEX_ROWS][slot_pages * PAGE_BLOCKS]
  int* chosen;    // [rows][list_length], padded with the row's own block
  u32* arrivals;  // [SMALL_BATCH_ROWS], for a GPU: counters that are 0 between ops
  i64 index_stride;
  int heads;
  int dim;
  int slot_pages;
  int budget;
  float epsilon;
};

// The RMS norm of x less its mean, plus a bias.
struct LayerNormArgs {
  const float* x;     // [rows][dim]
  const float* gain;  // [dim]
  const float* bias;  // [dim]
  float* out;         // [rows][dim]
  int dim;
  float epsilon;
};
