// Activations, and copies of rows.
#include "kernels/cuda/mixers.cuh"

INLINE float4 gelu(float4 x) {
  return x * activation(float4{gelu_logit(x.x), gelu_logit(x.y), gelu_logit(x.z), gelu_logit(x.w)}, false);
}

// Grid: [rows or outputs][columns, four a thread].
KERNEL(128) activate_rows(const ActivateArgs args, const Batch* batch) {
  const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  const float4 gain = args.gain ? load4(args.gain + column % args.head_dim) : float4{};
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
    float4 y = args.y ? load4(args.y + index) : ones;
    if (args.gain)
      y = y * rsqrtf(__fdividef(head_squares(y, args.head_dim), args.head_dim) + args.epsilon) * gain;
    float4 scaled = x * args.x_scale;
    if (args.limit > 0) {
      clamp_gated(args.limit, scaled.x, y.x);
      clamp_gated(args.limit, scaled.y, y.y);
      clamp_gated(args.limit, scaled.z, y.z);
      clamp_gated(args.limit, scaled.w, y.w);
    }
    sum = fused(!args.x ? ones : args.gelu ? gelu(scaled) : activation(scaled, args.silu), y, sum);
  }
  const float factor = __fdividef(args.row_gate ? activation(row_gate, false) : 1.0f, args.streams);
  if (row < rows) store_both(sum * factor, row * args.width + column, args.values, args.blocks);
}

// Grid: [rows or outputs][columns, four a thread].
KERNEL(128) gather_rows(const GatherArgs args, const Batch* batch) {
  await_previous_kernel();
  const i64 row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (row >= rows_of(batch, args.outputs_only) || column >= args.width) return;
  const i64 source = args.outputs_only ? batch->output[row].row : batch->row[row].source;
  store4(args.target + row * args.width + column, load4(args.source + source * args.width + column));
}
