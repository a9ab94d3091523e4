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
  float* queries;           // [rows][heads][dim], normed and rotated in place
  const float* weights;     // [rows][heads], optional
  const float* pooled;      // [rows][dim]: the pooled keys of the last BLOCK rows
  const float* query_gain;  // [dim], optional
  const float* key_gain;    // likewise
  const int* page_table;
  u8* keys;       // this layer's part of page 0
  float* scores;  // [INDEX_ROWS][slot_pages * PAGE_BLOCKS]
  int* chosen;    // [rows][list_length], padded with the row's own block
  i64 index_stride;
  int heads;
  int dim;
  int slot_pages;
  int budget;
  int is_ratio;  // `pooled` is [rows][numerators, denominators][dim]
  float epsilon;
};

// A block's key may be the mean of its rows' keys, weighted in each channel by a softmax over their gates.
// This op makes each row's terms of the numerator and the denominator. A convolution then adds them up.
constexpr float LARGEST_GATE =
    60;  // so that no exponential overflows or vanishes; trained gates are far smaller
struct PoolTermsArgs {
  const float* keys;   // [rows][dim], which get a layer norm
  const float* gates;  // [rows][dim]
  const float* gain;   // [dim]
  const float* bias;   // [dim]
  float* terms;        // [rows][key * exp(gate), exp(gate)][dim]
  int dim;
  float epsilon;
};

// `normed` is the key without the gain and the bias.
template <class Exponential>
INLINE void write_pool_terms(const PoolTermsArgs& args, i64 row, int i, float normed,
                             Exponential exponential) {
  const float gate = args.gates[row * args.dim + i];
  const float weight = exponential(gate > LARGEST_GATE    ? LARGEST_GATE
                                   : gate < -LARGEST_GATE ? -LARGEST_GATE
                                                          : gate);
  args.terms[2 * row * args.dim + i] = (normed * args.gain[i] + args.bias[i]) * weight;
  args.terms[(2 * row + 1) * args.dim + i] = weight;
}
