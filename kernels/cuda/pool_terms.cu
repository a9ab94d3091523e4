// The terms of the weighted mean that makes a block's index key. DIM is set at compile time.
#include "kernels/cuda/common.cuh"
#include "kernels/ops/indexer.h"

// Grid: [rows].
KERNEL(32) pool_terms(const PoolTermsArgs args, const Batch* batch) {
  await_previous_kernel();
  const i64 row = blockIdx.x;
  if (row >= batch->rows) return;
  float key[DIM / 32], sum = 0, squares = 0;
#pragma unroll
  for (int step = 0; step < DIM / 32; step++)
    sum += key[step] = args.keys[row * DIM + 32 * step + lane_index()];
  const float mean = warp_sum(sum) / DIM;
#pragma unroll
  for (int step = 0; step < DIM / 32; step++) squares = fused(key[step] - mean, key[step] - mean, squares);
  const float factor = rsqrtf(warp_sum(squares) / DIM + args.epsilon);
#pragma unroll
  for (int step = 0; step < DIM / 32; step++)
    write_pool_terms(args, row, 32 * step + lane_index(), (key[step] - mean) * factor,
                     [](float x) { return exponential(x); });
}
