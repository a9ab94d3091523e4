// Keeps the device's cache of blocks in step with pages that lie in RAM; see Resident in ops/attention.h.
#pragma once

#include "kernels/cuda/kv_cache.cuh"

// One warp, with many pieces on the link at a time.
INLINE void copy_block(u8* target, const u8* source) {
  constexpr int pieces = BLOCK_BYTES / 16, in_flight = 16;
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

// Brings the blocks that the rows read or write. Grid: [rows][parts of a list, of up to 32 blocks].
KERNEL(32) bring_blocks(const AttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  if (blockIdx.x >= batch->rows) return;
  const int entry = lane_index() * gridDim.y + blockIdx.y;
  const int number = args.chosen[i64(blockIdx.x) * list_length(BUDGET) + min(entry, BUDGET)];
  const int tag = args.resident.first_tag + number;
  int* held = args.resident.tags + resident_place(args, number);
  const bool claimed = entry <= BUDGET && *held != tag && atomicExch(held, tag) != tag;
  for (u32 lanes = __ballot_sync(WHOLE_WARP, claimed); lanes; lanes &= lanes - 1) {
    const int missing = __shfl_sync(WHOLE_WARP, number, __ffs(lanes) - 1);
    copy_block(block_on_device(args, missing), block_in_pages(args, missing));
  }
}

// The last row to write a block copies it to RAM. Grid: [rows].
KERNEL(32) save_blocks(const AttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  const int index = blockIdx.x;
  if (index >= batch->rows) return;
  const Row row = batch->row[index];
  const bool goes_on = index + 1 < batch->rows && batch->row[index + 1].slot == row.slot;
  if (goes_on && row.position % BLOCK < BLOCK - 1) return;
  copy_block(block_in_pages(args, own_block(args, row)), block_on_device(args, own_block(args, row)));
}
