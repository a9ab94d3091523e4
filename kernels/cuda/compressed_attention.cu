// The ops of ops/compressed_attention.h. DIM and INT8 are set at compile time.
#include "kernels/cuda/heads.cuh"
#include "kernels/ops/compressed_attention.h"

// Grid: [rows][the cell; the compressed row if there is a ratio; the cell's copy in its ring, if wanted].
KERNEL(32) prepare_cells(const PrepareCellsArgs args, const Batch* batch) {
  const i64 index = blockIdx.x;
  const Row row = batch->row[index];
  const bool exists = index < batch->rows, is_pooled = args.ratio && blockIdx.y == 1;
  u8* cell = blockIdx.y ? args.recent.in_ring(row.slot, row.position) : args.window_cell(index);
  const HeadCells<1> target = {exists && is_pooled ? args.target(row) : cell, DIM};
  prefetch(is_pooled ? args.pooled_gain : args.cell_gain, 4 * DIM);
  await_previous_kernel();
  if (!exists) return;
  const bool is_empty = is_pooled && !args.ends_group(row);
  const int used = is_empty ? 0 : target.bytes(DIM, INT8) / 2;
  for (int i = used + lane_index(); target.start && i < args.recent.row_bytes / 2; i += 32)
    target.halves()[i] = 0;
  if (is_empty) return;

  Head<DIM> own((is_pooled ? args.pooled : args.cells) + index * DIM,
                is_pooled ? args.pooled_gain : args.cell_gain,
                (is_pooled ? args.group_rope : args.rope).angles, index);
  own.norm_and_rotate(args.epsilon);
#pragma unroll
  for (int step = 0; step < DIM / 32; step++)
    write_number<INT8>(target, 0, 32 * step, 32 * step + lane_index(), own.numbers[step]);
}
