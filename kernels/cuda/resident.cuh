// Fills the device's cache of blocks from pages that lie in RAM; see Resident in ops/attention.h.
// Args is the struct of either kind of attention.
#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/ops/attention.h"

// One warp, with many pieces on the link at a time.
INLINE void copy_block(u8* target, const u8* source, int bytes) {
  constexpr int in_flight = 16;
  const int pieces = bytes / 16;
  for (int first = lane_index(); first < pieces; first += 32 * in_flight) {
    uint4 values[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      if (first + 32 * i < pieces)
        values[i] = __ldcv(reinterpret_cast<const uint4*>(source) + first + 32 * i);
    }
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      if (first + 32 * i < pieces) reinterpret_cast<uint4*>(target)[first + 32 * i] = values[i];
    }
  }
}

// Each lane names a block, which the warp brings if that lane wants it and no other warp has.
template <class Args>
INLINE void bring_missing(const Args& args, int number, bool wanted, int block_bytes) {
  const int tag = args.resident.first_tag + number;
  int* held = args.resident.tags + args.resident.line_of(number);
  const bool claimed = wanted && *held != tag && atomicExch(held, tag) != tag;
  for (u32 lanes = __ballot_sync(WHOLE_WARP, claimed); lanes; lanes &= lanes - 1) {
    const int missing = __shfl_sync(WHOLE_WARP, number, __ffs(lanes) - 1);
    copy_block(args.resident.block(missing, block_bytes), block_in_pages(args, missing, block_bytes),
               block_bytes);
  }
}

// Brings the blocks on the rows' lists. Grid: [rows][parts of a list, of up to 32 blocks], a warp each.
template <class Args>
INLINE void bring_listed_blocks(const Args& args, const Batch* batch, int budget, int block_bytes) {
  if (blockIdx.x >= batch->rows) return;
  const int entry = lane_index() * gridDim.y + blockIdx.y;
  const int number = args.chosen[i64(blockIdx.x) * list_length(budget) + min(entry, budget)];
  bring_missing(args, number, entry <= budget, block_bytes);
}

// Brings all blocks of the batch's sequences. Grid: [any number of warps].
template <class Args>
INLINE void bring_all_blocks(const Args& args, const Batch* batch, int block_bytes) {
  for (int first = 0; first < batch->rows; first += 32) {
    const int own = first + lane_index(), last = batch->rows - 1;
    const bool ends = own == last || (own < last && batch->row[own].slot != batch->row[own + 1].slot);
    for (u32 lanes = __ballot_sync(WHOLE_WARP, ends); lanes; lanes &= lanes - 1) {
      const Row row = batch->row[first + __ffs(lanes) - 1];
      for (int start = blockIdx.x; BLOCK * start <= row.position; start += 32 * gridDim.x) {
        const int position = BLOCK * (start + lane_index() * gridDim.x);
        bring_missing(args, block_of(args, row.slot, min(position, row.position)), position <= row.position,
                      block_bytes);
      }
    }
  }
}
