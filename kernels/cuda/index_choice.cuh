// A block of CHOOSE_THREADS turns one row's scores into its list of blocks.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/ops/indexer.h"

INLINE int complete_blocks(const Row& row) { return (row.position + 1) / BLOCK; }

INLINE int physical_page(const IndexArgs& args, const Row& row, int page) {
  return args.page_table[row.slot * args.slot_pages + page];
}

// As ordered_key makes them.
INLINE u32* scores_of(const IndexArgs& args, int row) {
  return reinterpret_cast<u32*>(args.scores) + i64(row % INDEX_ROWS) * args.slot_pages * PAGE_BLOCKS;
}

// The sum of `value` over the threads before this one.
INLINE u32 sum_before(u32 value) {
  __shared__ u32 by_warp[CHOOSE_THREADS / 32];
  u32 sum = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_sync(WHOLE_WARP, sum, max(lane_index() - distance, 0));
    sum += lane_index() >= distance ? other : 0;
  }
  __syncthreads();
  if (lane_index() == 31) by_warp[warp_index()] = sum;
  __syncthreads();
  for (int warp = 0; warp < warp_index(); warp++) sum += by_warp[warp];
  return sum - value;
}

struct Threshold {
  u32 score;  // the lowest that is chosen
  u32 ties;   // how many blocks of just that score are
};

// Finds it a byte at a time.
INLINE Threshold find_threshold(const u32* scores, int blocks, int budget) {
  __shared__ u32 counts[CHOOSE_THREADS];
  __shared__ Threshold found;
  Threshold known = {0, u32(budget)};
  for (int shift = 24; shift >= 0; shift -= 8) {
    counts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 8
    for (int block = threadIdx.x; block < blocks; block += CHOOSE_THREADS) {
      const u32 byte = (scores[block] ^ known.score) >> shift;
      if (byte < 256) atomicAdd(&counts[255 - byte], 1);
    }
    __syncthreads();
    const u32 own = counts[threadIdx.x], higher = sum_before(own);
    if (higher < known.ties && known.ties <= higher + own) {
      found = {known.score | (255 - threadIdx.x) << shift, known.ties - higher};
    }
    __syncthreads();
    known = found;
  }
  return known;
}

// Writes the list of row `index` of the batch.
INLINE void choose_blocks(const IndexArgs& args, int index, const Row& row) {
  int* chosen = args.chosen + i64(index) * list_length(args.budget);
  const int blocks = complete_blocks(row), own = row.position / BLOCK;
  if (blocks > args.budget) {
    const u32* scores = scores_of(args, index);
    const Threshold threshold = find_threshold(scores, blocks, args.budget);
    const int length = divide_up(blocks, CHOOSE_THREADS), begin = threadIdx.x * length,
              end = min(begin + length, blocks);
    u32 above = 0, ties = 0;
    for (int block = begin; block < end; block++) {
      above += scores[block] > threshold.score;
      ties += scores[block] == threshold.score;
    }
    ties = sum_before(ties);
    u32 next = sum_before(above) + min(ties, threshold.ties);
    for (int block = begin; block < end; block++) {
      const u32 score = scores[block];
      if (score > threshold.score || (score == threshold.score && ties++ < threshold.ties))
        chosen[next++] = block;
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < list_length(args.budget); i += CHOOSE_THREADS) {
    const int block = i >= args.budget ? own : blocks > args.budget ? chosen[i] : min(i, own);
    chosen[i] = physical_page(args, row, block / PAGE_BLOCKS) * PAGE_BLOCKS + block % PAGE_BLOCKS;
  }
}
