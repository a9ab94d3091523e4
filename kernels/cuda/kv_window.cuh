// What a sliding window needs in a large batch; see Window in ops/attention.h.
#pragma once

#include "kernels/cuda/kv_cache.cuh"

// An overflow page lies in scratch, which may hold anything, and hidden values are multiplied by 0.
// So after a sequence's last row, one warp clears the values in the rest of the page.
INLINE void clear_later_values(const AttentionArgs& args, const Batch& batch, int index, const Row& row,
                               int kv_head) {
  u8* page = overflow_page(args, batch, index, row, row.position / PAGE);
  if (!page || (index + 1 < batch.rows && batch.row[index + 1].slot == row.slot)) return;
#pragma unroll 1
  for (int cell = row.position % PAGE + 1; cell < PAGE; cell++) {
    const HeadCache values = values_in(page + cell / BLOCK * BLOCK_BYTES, kv_head);
    for (int i = lane_index(); i < HEAD_DIM; i += 32)
      write_number<INT8>(values, cell % BLOCK, i, i * BLOCK + cell % BLOCK, 0.0f);
  }
}

// Copies the overflow pages that are still needed into their rings. Grid: [overflow pages][PAGE_BLOCKS].
KERNEL(128) save_overflow(const AttentionArgs args, const Batch* batch) {
  static_assert(OVERFLOW_ROWS == 32, "a lane looks at each row at which the page could start");
  await_previous_kernel();
  const int own = OVERFLOW_ROWS * (blockIdx.x + 1) + lane_index();
  const u32 found = __ballot_sync(WHOLE_WARP, own < batch->rows && page_to_save(args, *batch, own));
  if (!found) return;
  const int index = OVERFLOW_ROWS * (blockIdx.x + 1) + __ffs(found) - 1;
  const Row row = batch->row[index];
  const u8* source = page_to_save(args, *batch, index) + blockIdx.y * BLOCK_BYTES;
  u8* target = ring_page(args, row.slot, row.position / PAGE) + blockIdx.y * BLOCK_BYTES;
  for (int piece = threadIdx.x; piece < BLOCK_BYTES / 16; piece += blockDim.x)
    reinterpret_cast<uint4*>(target)[piece] = reinterpret_cast<const uint4*>(source)[piece];
}
