// What the two steps of gated_read.cu share.
#pragma once

#include "kernels/cuda/staged_tile.cuh"
#include "kernels/cuda/stream_write.cuh"
#include "kernels/ops/gated_read.h"

constexpr int PARTIAL_WIDTH = RANK + PARTIAL_EXTRAS, FACTOR = RANK + TILE_ROWS;

INLINE float* partials_of(const GatedReadArgs& args, i64 row, int stream) {
  return args.partials + (row * STREAMS + stream) * PARTIAL_WIDTH;
}

INLINE float finished(const Matrix& matrix, int row, float product) {
  return EPILOGUE ? finish_product(matrix.epilogue, row, product) : product;
}

INLINE void prefetch_stream(const StreamsArgs& args, i64 row, int stream, int column) {
  prefetch_line(reinterpret_cast<const u8*>(args.x + (row * STREAMS + stream) * WIDTH + column));
  if (args.added) prefetch_line(reinterpret_cast<const u8*>(args.added + row * WIDTH + column));
}
