// For experts whose gate and up matrices differ in type.
#pragma once

#include "kernels/cuda/mma_tile.cuh"

// The gate matrix alone, or with `is_up` the up matrix. `activate` then joins their products.
struct HalfMatrix {
  int start, strip_bytes,
      gap;  // of its first two tiles in the blob; of a strip of both; of the other's tiles
  float* out;

  INLINE HalfMatrix(const ExpertsArgs& args, int down_offset, bool is_up) {
    strip_bytes = down_offset / (args.shape.width / 32);
    gap = strip_bytes - 2 * int(tile_bytes<FORMAT>(args.shape.hidden));
    start = is_up ? gap : 0;
    out = args.gate_up + (is_up ? i64(args.max_entries) * args.shape.width : 0);
  }
};
