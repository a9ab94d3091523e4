// The ops of ops/compressed_attention.h. DIM and INT8 are set at compile time.
#include "kernels/cuda/heads.cuh"
#include "kernels/ops/compressed_attention.h"

// Grid: [rows][the cell, and the compressed row if there is a ratio].
KERNEL(32) prepare_cells(const PrepareCellsArgs args, const Batch* batch) {
  const i64 index = blockIdx.x;
  await_previous_kernel();
  if (index >= batch->rows) return;
  const Row row = batch->row[index];
  const bool is_pooled = blockIdx.y;
  const HeadCells<1> target = {is_pooled ? args.target(row) : args.window_cells + index * args.cell_bytes,
                               DIM};
  const bool is_empty = is_pooled && !args.ends_group(row);
  const int used = is_empty ? 0 : target.bytes(DIM, INT8) / 2;
  for (int i = used + lane_index(); target.start && i < args.cell_bytes / 2; i += 32) target.halves()[i] = 0;
  if (is_empty) return;

  Head<DIM> own((is_pooled ? args.pooled : args.cells) + index * DIM,
                is_pooled ? args.pooled_gain : args.cell_gain,
                (is_pooled ? args.group_rope : args.rope).angles, index);
  own.norm_and_rotate(args.epsilon);
#pragma unroll
  for (int step = 0; step < DIM / 32; step++)
    write_number<INT8>(target, 0, 32 * step, 32 * step + lane_index(), own.numbers[step]);
}
