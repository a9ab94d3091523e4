// The ops of ops/compressed_attention.h. DIM is set at compile time.
#include "kernels/cuda/heads.cuh"
#include "kernels/ops/compressed_attention.h"

// Grid: [rows][the cell, and the compressed row if there is a ratio].
KERNEL(32) prepare_cells(const PrepareCellsArgs args, const Batch* batch) {
  __shared__ float shared[DIM];
  const i64 index = blockIdx.x;
  await_previous_kernel();
  if (index >= batch->rows) return;
  const Row row = batch->row[index];
  const bool is_pooled = blockIdx.y;
  u16* halves = is_pooled ? args.target(row) : args.halves + index * DIM;
  if (is_pooled && !args.ends_group(row)) {
    for (int i = lane_index(); halves && i < DIM; i += 32) halves[i] = 0;
    return;
  }

  Head<DIM> own((is_pooled ? args.pooled : args.cells) + index * DIM, is_pooled ? args.pooled_gain : args.cell_gain);
  Rope rope = args.rope;
  if (is_pooled) rope.angles = args.group_rope.angles;
  own.rotate(rope, index, args.epsilon, shared);
#pragma unroll
  for (int step = 0; step < DIM / 32; step++) halves[32 * step + lane_index()] = to_half(own.numbers[step]);
}
