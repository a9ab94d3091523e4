// Where the n-gram table lies in the model file, and how its rows are addressed.
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"

constexpr int MAX_NGRAM = 3;
constexpr int MAX_NGRAM_HEADS = 32;

struct NgramSource {
  u64 multipliers[MAX_NGRAM];
  u64 head_offsets[MAX_NGRAM_HEADS];
  u64 head_sizes[MAX_NGRAM_HEADS];
  i64 start;  // in the file
  int descriptor;
  int row_bytes;
  int heads;
  int heads_per_order;  // the first so many hash two tokens, the others three
  int boundary;         // the token that ends a text, and stands for all before it
  int type;
  int width;     // of all heads' rows
  int columns;   // of the table that they are gathered into
  bool is_cold;  // the last rows came from the disk
};
