// The arguments of attention and of its indexer. kv_layout.py describes the pages.
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"

// One page's partial result is [head_dim] unnormalised values, the largest score, the weights' sum, padding.
constexpr int PARTIAL_TAIL = 4;

// The keys or the values of one head, for some cells: fp16 numbers in the back end's own order, or as many
// int8 codes and then their fp16 scales, [head_dim / 32][Cells].
template <int Cells>
struct HeadCells {
  u8* start;
  int head_dim;

  static INLINE int bytes(int head_dim, bool int8) {
    return int8 ? Cells * (head_dim + head_dim / 16) : 2 * Cells * head_dim;
  }
  INLINE u16* halves() const { return reinterpret_cast<u16*>(start); }
  INLINE signed char* codes() const { return reinterpret_cast<signed char*>(start); }
  INLINE u16* scales(int dimension) const {
    return reinterpret_cast<u16*>(start + Cells * head_dim) + dimension / 32 * Cells;
  }
};

// RoPE on the first `dims` dimensions of a head.
struct Rope {
  const float* table;  // [context][cos, sin][dims / 2]
  int dims;
  int adjacent_pairs;  // rotate (2i, 2i + 1) rather than (i, i + dims / 2)
};

// Sparse attention reads the best `budget` complete blocks in ascending order, and then the unfinished one.
// A list of them is cut into pages like a sequence, so that it equals dense attention while all fit.
// A block's number is place * PAGE_BLOCKS + its index in the page.
INLINE int list_length(int budget) { return (budget / PAGE_BLOCKS + 1) * PAGE_BLOCKS; }

// Where a row's last visible cell stands in its list. A budget of 0 is dense.
INLINE int last_cell(int position, int budget) {
  return budget && position >= budget * BLOCK ? budget * BLOCK + (position + 1) % BLOCK - 1 : position;
}

// With `kv_resident`, the pages lie in RAM and the device has one direct-mapped cache of blocks for all
// layers. It is at least as large as one layer's pages, so the blocks of one op never meet.
struct Resident {
  u8* blocks;  // optional
  int* tags;   // for each place: first_tag + the block's number, or 0
  int places;
  int shift;  // the place of this layer's block 0
  int first_tag;
  int unused;
};

struct AttentionArgs {
  Rope rope;
  Resident resident;
  float* queries;           // [rows][heads][head_dim], normed and rotated in place
  const float* keys;        // [rows][kv_heads][head_dim]
  const float* new_values;  // likewise
  const float* query_gain;  // [head_dim], optional
  const float* key_gain;    // likewise
  const int* page_table;    // [slots][slot_pages]
  const int* chosen;        // [rows][list_length], if there is a budget
  u8* cache;                // this layer's part of page 0
  float* partials;          // [SMALL_BATCH_ROWS][heads][row_pages][head_dim + PARTIAL_TAIL]
  float* values;            // [rows][heads * head_dim]
  ActivationBlock* blocks;  // the same, quantized
  i64 page_stride;          // A page holds every layer, so that it moves in one copy.
  int heads;
  int kv_heads;
  int head_dim;
  int slot_pages;
  int row_pages;  // the most that a row reads
  int budget;
  int int8;
  float epsilon;
  float scale;
};

constexpr int MAX_INDEX_HEADS = 16;
constexpr int INDEX_ROWS = 256;  // are scored at a time

// Chooses each row's blocks by the sum over heads of relu(query . the block's key). Ties go to the earlier.
struct IndexArgs {
  Rope rope;
  float* queries;           // [rows][heads][dim], normed and rotated in place
  const float* pooled;      // [rows][dim]: the mean of the last BLOCK raw keys
  const float* query_gain;  // [dim]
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
  float epsilon;
};
