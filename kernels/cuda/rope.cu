// RoPE's angles for the rows of a batch.
#include "kernels/cuda/common.cuh"
#include "kernels/ops/rope.h"

// Grid: [rows][pairs, a thread each].
KERNEL(32) rope_angles(const AnglesArgs args, const Batch* batch) {
  await_previous_kernel();
  const int row = blockIdx.x, pair = 32 * blockIdx.y + threadIdx.x;
  if (row < batch->rows && pair < args.pairs) write_angle(args, row, batch->row[row].position, pair);
}
