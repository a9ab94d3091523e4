// The layer norm of an indexer's keys.
#include "kernels/cuda/common.cuh"
#include "kernels/ops/indexer.h"

// Grid: [rows].
KERNEL(32) layer_norm(const LayerNormArgs args, const Batch* batch) {
  await_previous_kernel();
  if (blockIdx.x >= batch->rows) return;
  const float* x = args.x + i64(blockIdx.x) * args.dim;
  float sum = 0, squares = 0;
  for (int i = lane_index(); i < args.dim; i += 32) sum += x[i];
  const float mean = warp_sum(sum) / args.dim;
  for (int i = lane_index(); i < args.dim; i += 32) squares = fused(x[i] - mean, x[i] - mean, squares);
  const float factor = rsqrtf(warp_sum(squares) / args.dim + args.epsilon);
  for (int i = lane_index(); i < args.dim; i += 32)
    args.out[i64(blockIdx.x) * args.dim + i] = (x[i] - mean) * factor * args.gain[i] + args.bias[i];
}
