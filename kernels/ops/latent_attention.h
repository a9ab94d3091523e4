// Latent attention (MLA) in its absorbed form. All heads attend to one cached cell for each position: a
// latent of `rank` numbers, which is both key and value, and then a rotated part, which only the key has.
// Python reads this header.
#pragma once

#include "kernels/ops/attention.h"

constexpr int MAX_LATENT_RANK = 512;
constexpr int MAX_LATENT_ROPE_DIMS = 64;

// The softmax runs over a step of cells at a time. Each split gives a partial result, and those are folded
// in ascending order. So a row has the same bits whether one worker takes its splits or many do.
constexpr int LATENT_STEP = 32;
constexpr int LATENT_SPLIT = 4 * PAGE;
constexpr int LATENT_QUERIES = 32;  // that share each cell once it is read

struct LatentAttentionArgs {
  Rope rope;                  // of the whole rotated part, which may be empty
  const float* queries;       // [rows][heads][rank]
  float* rotated_queries;     // [rows][heads][rope.dims], rotated in place
  const float* latents;       // [rows][rank], which this op norms
  const float* latent_gain;   // [rank]
  const float* rotated_keys;  // [rows][rope.dims], which this op rotates
  const int* page_table;      // [slots][slot_pages]
  const int* chosen;          // [rows][list_length], if there is a budget
  u8* cache;                  // this layer's part of page 0: HeadCells<PAGE>, as [cell][rank + rope.dims]
  float* partials;            // [splits][rows, up to SMALL_BATCH_ROWS][heads][rank + PARTIAL_TAIL]
  float* values;              // [rows][heads][rank]
  ActivationBlock* blocks;    // the same, quantized
  i64 page_stride;
  int heads;
  int rank;
  int slot_pages;
  int budget;  // as in AttentionArgs
  int int8;
  float epsilon;
  float scale;
};

struct LatentCell {
  HeadCells<PAGE> page;
  int cell;
};

INLINE LatentCell cell_at(const LatentAttentionArgs& args, int slot, int position) {
  const int page = args.page_table[slot * args.slot_pages + position / PAGE];
  return {{args.cache + page * args.page_stride, args.rank + args.rope.dims}, position % PAGE};
}

// Cell `number` of those that row `index` of the batch attends to.
INLINE LatentCell attended_cell(const LatentAttentionArgs& args, i64 index, int slot, int number) {
  if (!args.budget) return cell_at(args, slot, number);
  const int block = args.chosen[index * list_length(args.budget) + number / BLOCK];
  return {{args.cache + block / PAGE_BLOCKS * args.page_stride, args.rank + args.rope.dims},
          block % PAGE_BLOCKS * BLOCK + number % BLOCK};
}

INLINE int last_split(const LatentAttentionArgs& args, const Row& row) {
  return last_cell(row.position, args.budget) / LATENT_SPLIT;
}
