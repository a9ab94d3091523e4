// Keeps the device's cache of blocks in step with pages that lie in RAM; see Resident in ops/attention.h.
#pragma once

#include "kernels/cuda/kv_cache.cuh"
#include "kernels/cuda/resident.cuh"

// Brings the blocks that the rows read or write.
KERNEL(32) bring_blocks(const AttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  bring_listed_blocks(args, batch, BUDGET, BLOCK_BYTES);
}

// The last row to write a block copies it to RAM. Grid: [rows].
KERNEL(32) save_blocks(const AttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  const int index = blockIdx.x;
  if (index >= batch->rows) return;
  const Row row = batch->row[index];
  const bool goes_on = index + 1 < batch->rows && batch->row[index + 1].slot == row.slot;
  if (goes_on && row.position % BLOCK < BLOCK - 1) return;
  const int number = block_of(args, row.slot, row.position);
  copy_block(block_in_pages(args, number, BLOCK_BYTES), block_on_device(args, number), BLOCK_BYTES);
}
