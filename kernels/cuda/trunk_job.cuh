// How a block of a trunk's matrix kernel finds its job.
// HEADS is set at compile time: whether any product has a matrix for each head.
#pragma once

#include "kernels/cuda/job.cuh"

// The job of this block, without its rows. tiles_of(matrix) is the height of that matrix's parts.
template <class Tiles>
INLINE Job own_job(const MatmulArgs& args, Tiles tiles_of, int& first_tile, int part = blockIdx.x) {
  Matrix matrix = args.matrix[0];
#pragma unroll
  for (int next = 1; next < MAX_MATRICES; next++) {
    const int parts = divide_up(matrix.rows, tiles_of(matrix) * TILE_ROWS);
    if (part < parts) break;
    part -= parts;
    matrix = args.matrix[next];
  }
  first_tile = part * tiles_of(matrix);
  Job job = {matrix, args.columns, nullptr, 1, 0, 0, args.scale, args.accumulate != 0};
  if (HEADS && args.head_rows) {
    job.heads = matrix.rows / args.head_rows;
    job.head = first_tile * TILE_ROWS / args.head_rows;
  }
  return job;
}

INLINE int await_rows(const MatmulArgs& args, const Batch* batch) {
  await_previous_kernel();
  return args.streams * (args.outputs_only ? batch->outputs : batch->rows);
}
