// Latent attention (MLA) in its absorbed form. All heads attend to one cached cell for each position: a
// latent of `rank` numbers, which is both key and value, and then a rotated part, which only the key has.
// Python reads this header.
#pragma once

#include "kernels/ops/attention.h"
#include "kernels/ops/recent.h"

constexpr int MAX_LATENT_RANK = 512;
constexpr int MAX_LATENT_ROPE_DIMS = 64;

// The softmax runs over a step of cells at a time. Each split gives a partial result, and those are folded
// in ascending order. So a row has the same bits whether one worker takes its splits or many do.
constexpr int LATENT_STEP = 32;
constexpr int LATENT_SPLIT = 4 * PAGE;
constexpr int LATENT_QUERIES = 32;  // that share each cell once it is read

// With a `window`, a row attends to that many recent cells and then to compressed rows, one for each complete
// group of `ratio` positions; with a budget too, to those that are chosen. Another op has then written them
// all, and `latents` is absent. A cell's own last dimensions are rotated then. So this op norms the queries,
// without a gain, and rotates them likewise; and it turns each result back by its row's position.
struct LatentAttentionArgs {
  Resident resident;          // only a GPU uses it
  RecentRows recent;          // the window's cells; each of them, and each compressed row, is a HeadCells<1>
  Rope rope;                  // of the whole rotated part, which may be empty
  Rope cell_rope;             // with a window; both ropes turn adjacent pairs
  float* queries;             // [rows][heads][rank], which may be changed in place
  float* rotated_queries;     // [rows][heads][rope.dims], likewise
  const float* latents;       // [rows][rank], which this op norms
  const float* latent_gain;   // [rank]
  const float* rotated_keys;  // [rows][rope.dims], which this op rotates
  const float* sinks;         // [heads], optional
  const int* page_table;      // [slots][slot_pages]
  const int* chosen;          // [rows][list_length], if there is a budget
  u8* cache;        // this layer's part of page 0: blocks of HeadCells<BLOCK>, as [cell][rank + rope.dims]
  float* partials;  // [splits][rows, up to SMALL_BATCH_ROWS][heads][rank + PARTIAL_TAIL]
  float* values;    // [rows][heads][rank]
  ActivationBlock* blocks;  // the same, quantized
  i64 page_stride;
  int heads;
  int rank;
  int slot_pages;
  int budget;  // as in AttentionArgs
  int window;
  int ratio;
  int splits;       // the most that a row has
  int block_bytes;  // with a window: of a compressed row
  int int8;
  float epsilon;
  float scale;
};

struct LatentCell {
  HeadCells<BLOCK> block;
  int cell;
};

// Where a position's cell is written.
INLINE LatentCell cell_at(const LatentAttentionArgs& args, const Row& row) {
  u8* block = block_in_pages(args, block_of(args, row.slot, row.position), args.block_bytes);
  return {{block, args.rank + args.rope.dims}, row.position % BLOCK};
}

// Where a block is read.
INLINE u8* block_to_read(const LatentAttentionArgs& args, int number) {
#ifdef __CUDACC__
  if (args.resident.blocks) return args.resident.block(number, args.block_bytes);
#endif
  return block_in_pages(args, number, args.block_bytes);
}

INLINE int chosen_block(const LatentAttentionArgs& args, i64 index, int entry) {
  return args.chosen[index * list_length(args.budget) + entry];
}

// Where in its page the compressed row of a group lies. `position` is the group's last.
INLINE int compressed_row(int position, int ratio) { return position % PAGE / ratio; }

// Cell `number` of those that row `index` of the batch attends to, without a window.
INLINE LatentCell paged_cell(const LatentAttentionArgs& args, i64 index, int slot, int number) {
  const int block = args.budget ? chosen_block(args, index, number / BLOCK) : block_of(args, slot, number);
  return {{block_to_read(args, block), args.rank + args.rope.dims}, number % BLOCK};
}

// Likewise, with a window.
INLINE HeadCells<1> windowed_cell(const LatentAttentionArgs& args, const Batch& batch, int index,
                                  int number) {
  const Row& row = batch.row[index];
  const int position = first_cell(row.position, args.window) + number, group = position - row.position - 1;
  if (group < 0) return {const_cast<u8*>(args.recent.at(batch, index, position)), args.rank};
  if (args.budget) return {block_to_read(args, chosen_block(args, index, group)), args.rank};
  const int last = (group + 1) * args.ratio - 1;
  return {listed_page(args, row.slot, last / PAGE) + compressed_row(last, args.ratio) * args.block_bytes,
          args.rank};
}

// The number of the last cell that a row attends to.
INLINE int last_number(const LatentAttentionArgs& args, const Row& row) {
  if (!args.window) return last_cell(row.position, args.budget);
  const int groups = args.ratio ? (row.position + 1) / args.ratio : 0;
  return row.position - first_cell(row.position, args.window) +
         (args.budget && groups > args.budget ? args.budget : groups);
}
