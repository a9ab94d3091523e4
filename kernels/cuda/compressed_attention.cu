// The ops of ops/compressed_attention.h. DIM is set at compile time.
#include "kernels/cuda/heads.cuh"
#include "kernels/ops/compressed_attention.h"

// Grid: [rows][the compressed row, the cell, each head: a warp each].
KERNEL(128) prepare_cells(const PrepareCellsArgs args, const Batch* batch) {
  __shared__ float shared[4][DIM];
  const int head = 4 * blockIdx.y + warp_index() - 2;
  const i64 index = blockIdx.x;
  await_previous_kernel();
  if (index >= batch->rows || head >= args.heads) return;
  const Row row = batch->row[index];
  const bool is_query = head >= 0, is_pooled = head == -2;
  u16* halves = is_pooled ? args.target(row) : args.halves + index * DIM;
  if (is_pooled && !args.ends_group(row)) {
    for (int i = lane_index(); halves && i < DIM; i += 32) halves[i] = 0;
    return;
  }

  float* query = args.queries + (index * args.heads + head) * DIM;
  Head<DIM> own(is_query ? query : (is_pooled ? args.pooled : args.cells) + index * DIM,
                is_query    ? nullptr
                : is_pooled ? args.pooled_gain
                            : args.cell_gain);
  own.is_normed = true;
  Rope rope = args.rope;
  if (is_pooled) rope.angles = args.group_rope.angles;
  own.rotate(rope, index, args.epsilon, shared[warp_index()]);
#pragma unroll
  for (int step = 0; step < DIM / 32; step++) {
    if (is_query) {
      query[32 * step + lane_index()] = own.numbers[step];
    } else {
      halves[32 * step + lane_index()] = to_half(own.numbers[step]);
    }
  }
}

// Grid: [rows][the rotated dimensions of all heads, four a thread].
KERNEL(128) unrotate(const UnrotateArgs args, const Batch* batch) {
  await_previous_kernel();
  const i64 row = blockIdx.x;
  const int number = 4 * (blockIdx.y * blockDim.x + threadIdx.x), head = number / args.rope.dims,
            i = number % args.rope.dims;
  if (row >= batch->rows || head >= args.heads) return;
  const i64 at = (row * args.heads + head) * DIM + args.rope.first + i;
  float4 values = load4(args.values + at);
  unrotate_pair(args.rope, row, i / 2, values.x, values.y);
  unrotate_pair(args.rope, row, i / 2 + 1, values.z, values.w);
  store_both(values, at, args.values, args.blocks);
}
