// The arguments of attention and of its indexer. kv_layout.py describes the pages.
// Python reads this header.
#pragma once

#include "kernels/ops/rope.h"

// One page's partial result is [head_dim] unnormalised values, the scores' peak, the weights' sum, padding.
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

// Sparse attention reads the best `budget` complete blocks in ascending order, and then the unfinished one.
// A list of them is cut into pages like a sequence, so that it equals dense attention while all fit.
// A block's number is its physical page * PAGE_BLOCKS + its index in the page.
INLINE int list_length(int budget) { return (budget / PAGE_BLOCKS + 1) * PAGE_BLOCKS; }

// Where a row's last visible cell stands in its list. A budget of 0 is dense.
INLINE int last_cell(int position, int budget) {
  return budget && position >= budget * BLOCK ? budget * BLOCK + (position + 1) % BLOCK - 1 : position;
}

// With `kv_resident`, the pages lie in RAM and the device has one direct-mapped cache of blocks for all
// layers. It is at least as large as one layer's pages, so the blocks of one op never meet.
// Dense attention would evict every block before it read it again. So some pages have a place besides: lines
// of their own for every layer, which come before the shared ones.
struct Resident {
  u8* blocks;         // optional
  int* tags;          // for each line: first_tag + the number of the block in it, or 0
  const int* places;  // if dense, for each page: 1 + its place, or 0
  int lines;
  int shift;  // the shared line of this layer's block 0
  int first_tag;
  int layer, layers;

  INLINE int shared_line(int number) const {
    return number + shift < lines ? number + shift : number + shift - lines;
  }
  INLINE int line_of(u32 number) const {
    const int place = places ? places[number / PAGE_BLOCKS] : 0;
    return place ? ((place - 1) * layers + layer) * PAGE_BLOCKS + number % PAGE_BLOCKS : shared_line(number);
  }
  INLINE u8* block(int number, int block_bytes) const { return blocks + i64(line_of(number)) * block_bytes; }
};

// These three take the struct of any kind of attention.
template <class Args>
INLINE u8* listed_page(const Args& args, int slot, int page) {
  return args.cache + args.page_table[slot * args.slot_pages + page] * args.page_stride;
}

template <class Args>
INLINE u8* block_in_pages(const Args& args, u32 number, int block_bytes) {
  return args.cache + number / PAGE_BLOCKS * args.page_stride + number % PAGE_BLOCKS * block_bytes;
}

// The number of the block that holds a position of a sequence.
template <class Args>
INLINE int block_of(const Args& args, int slot, int position) {
  return args.page_table[slot * args.slot_pages + position / PAGE] * PAGE_BLOCKS + position % PAGE / BLOCK;
}

// A layer with a sliding window keeps its KV in a ring of pages for each slot, as recurrent state: page n of
// a sequence is page n % ring_pages of the ring. A long chunk would overwrite cells that its own first rows
// still need. So in a batch of more than PAGE rows, a page that starts OVERFLOW_ROWS or more into a chunk
// lies in scratch, and the last of those are copied into the ring when attention is done.
constexpr int OVERFLOW_ROWS = 32;
constexpr int RING_SLACK = OVERFLOW_ROWS + PAGE - 2;  // cells that a ring needs besides the window
static_assert(RING_SLACK >= PAGE + MAX_DRAFTS, "a sequence must be able to go back over its drafts");
struct Window {
  u8* overflow;  // [rows / OVERFLOW_ROWS] pages
  int size;      // a row sees so many positions, its own included; 0 for all
  int ring_pages;
  int page_bytes;
};

// The first cell that a row sees.
INLINE int first_cell(int position, int window) {
  return window && position >= window ? position + 1 - window : 0;
}

struct AttentionArgs {
  Rope rope;
  Window window;
  Resident resident;
  float* queries;           // [rows][heads][head_dim], which may be changed in place
  const float* keys;        // [rows][kv_heads][head_dim]
  const float* new_values;  // likewise
  const float* query_gain;  // [head_dim], optional
  const float* key_gain;    // likewise
  const float* sinks;       // [heads], optional: a logit that joins the softmax, and has no value
  const int* page_table;    // [slots][slot_pages]
  const int* chosen;        // [rows][list_length], if there is a budget
  u8* cache;                // this layer's part of page 0, or with a window its ring in slot 0
  float* partials;          // [row_pages][rows, up to SMALL_BATCH_ROWS][heads][head_dim + PARTIAL_TAIL]
  float* values;            // [rows][heads * head_dim]
  ActivationBlock* blocks;  // the same, quantized
  i64 page_stride;          // from page to page, or with a window from slot to slot; each holds every layer
  int heads;
  int kv_heads;
  int head_dim;
  int slot_pages;
  int row_pages;  // the most that a row reads
  int budget;
  int int8;
  int norm_values;  // RMS-norm each head of the values, without a gain
  float epsilon;
  float scale;
};

INLINE u8* ring_page(const AttentionArgs& args, int slot, int page) {
  return args.cache + slot * args.page_stride + i64(page % args.window.ring_pages) * args.window.page_bytes;
}

// Null unless it lies in scratch. `row` is row `index` of the batch, and `page` is its own or an earlier one.
INLINE u8* overflow_page(const AttentionArgs& args, const Batch& batch, int index, const Row& row, int page) {
  const int earlier = index - (row.position - page * PAGE) - OVERFLOW_ROWS;
  if (!args.window.size || earlier < 0 || batch.rows <= PAGE || batch.row[earlier].slot != row.slot)
    return nullptr;
  return args.window.overflow + i64(earlier / OVERFLOW_ROWS) * args.window.page_bytes;
}

// Where this layer's part of a page of a row's sequence lies.
INLINE u8* find_page(const AttentionArgs& args, const Batch& batch, int index, const Row& row, int page) {
  if (!args.window.size) return listed_page(args, row.slot, page);
  u8* overflow = overflow_page(args, batch, index, row, page);
  return overflow ? overflow : ring_page(args, row.slot, page);
}

// The overflow page that starts at this row of the batch, if no later one takes its place in the ring.
INLINE u8* page_to_save(const AttentionArgs& args, const Batch& batch, int index) {
  const Row row = batch.row[index];
  const int successor = index + args.window.ring_pages * PAGE;
  if (row.position % PAGE || (successor < batch.rows && batch.row[successor].slot == row.slot))
    return nullptr;
  return overflow_page(args, batch, index, row, row.position / PAGE);
}
