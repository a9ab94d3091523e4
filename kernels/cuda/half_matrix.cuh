// For experts whose gate and up matrices differ in type, so that each needs launches of its own.
#pragma once

#include "kernels/cuda/mma_tile.cuh"

// The gate matrix alone, or with `is_up` the up matrix. `activate` then joins their products.
struct HalfMatrix {
  int start;        // of its first two tiles in the blob
  int strip_bytes;  // of two tiles of each matrix
  int gap;          // the bytes of the other's two
  float* out;

  INLINE HalfMatrix(const ExpertsArgs& args, int down_offset, bool is_up) {
    strip_bytes = down_offset / (args.shape.width / 32);
    gap = strip_bytes - 2 * int(tile_bytes<FORMAT>(args.shape.hidden));
    start = is_up ? gap : 0;
    out = args.gate_up + (is_up ? i64(args.max_entries) * args.shape.width : 0);
  }
};
