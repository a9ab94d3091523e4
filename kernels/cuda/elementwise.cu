// Activations, and copies of rows.
#include "kernels/cuda/activate.cuh"

// Grid: [rows or outputs][columns, four a thread].
KERNEL(128) activate_rows(const ActivateArgs args, const Batch* batch) {
  const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  await_previous_kernel();
  const i64 row = blockIdx.x;
  if (column >= args.width) return;
  // A row past the batch's end is read too, so that no load waits for the count.
  const int rows = rows_of(batch, args.outputs_only);
  const float row_gate = args.row_gate ? args.row_gate[row] : 0.0f;
  float4 sum = {};
#pragma unroll 4
  for (int stream = 0; stream < args.streams; stream++) {
    const i64 index = (row * args.streams + stream) * args.width + column;
    const float4 ones = {1, 1, 1, 1}, x = args.x ? load4(args.x + index) : ones;
    sum = add_activated(args, x, args.y ? load4(args.y + index) : ones, sum);
  }
  if (row < rows)
    store_both(sum * row_factor(args, row_gate), row * args.width + column, args.values, args.blocks);
}

// Grid: [rows or outputs][columns, four a thread].
KERNEL(128) gather_rows(const GatherArgs args, const Batch* batch) {
  await_previous_kernel();
  const i64 row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (row >= rows_of(batch, args.outputs_only) || column >= args.width) return;
  const i64 source = args.outputs_only ? batch->output[row].row : batch->row[row].source;
  store4(args.target + row * args.width + column, load4(args.source + source * args.width + column));
}
