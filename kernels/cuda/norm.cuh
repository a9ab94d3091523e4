// The RMS norm of one row, with which several kernels end.
#pragma once

#include "kernels/cuda/common.cuh"

// The whole block norms x[source] into row `row` of the outputs.
INLINE void normalize_row(const NormArgs& args, i64 source, i64 row) {
  __shared__ float scratch[ROW_THREADS / 32];
  const float* x = args.x + source * args.width;
  const int first = 4 * threadIdx.x;
  const float4 first_gain =
      first < args.width ? load4(args.gain + first) : float4{};  // on its way during the sum
  float squares = 0;
  for (int i = first; i < args.width; i += 4 * ROW_THREADS)
    squares = add_products(load4(x + i), load4(x + i), squares);
  const float factor = 1.0f / sqrtf(block_sum(squares, scratch) / args.width + args.epsilon);
  for (int i = first; i < args.width; i += 4 * ROW_THREADS) {
    const float4 in = load4(x + i), gain = i == first ? first_gain : load4(args.gain + i);
    const float4 out = {in.x * factor * gain.x, in.y * factor * gain.y, in.z * factor * gain.z,
                        in.w * factor * gain.w};
    if (args.accumulate) {
      float* values = args.values + row * args.width + i;
      const float4 old = load4(values);
      const float scale = args.scale ? *args.scale : 1.0f;
      store4(values, {(old.x + out.x) * scale, (old.y + out.y) * scale, (old.z + out.z) * scale,
                      (old.w + out.w) * scale});
    } else {
      store_both(out, row * args.width + i, args.values, args.blocks);
    }
  }
}
