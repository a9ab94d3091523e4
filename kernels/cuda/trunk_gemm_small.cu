// The trunk's matrices for a few rows. The module has all of a model's formats but BF16, so that one launch
// takes matrices of any.
#include "kernels/cuda/gemm_small.cuh"
#include "kernels/cuda/trunk_job.cuh"

// Grid: [tiles of all matrices][batches of rows, strided].
KERNEL(512, 2) multiply_rows(const MatmulArgs args, const Batch* batch) {
  int tile;
  Job job = own_job(args, [](const Matrix&) { return 1; }, tile);
  with_format(job.matrix.type, [&](auto format) {
    using Format = decltype(format);
    prefetch(job.matrix.tiles + tile * tile_bytes<Format>(job.columns), tile_bytes<Format>(job.columns));
    const int rows = await_rows(args, batch);
    for (job.first = blockIdx.y * SMALL_BATCH_ROWS; job.first < rows;
         job.first += gridDim.y * SMALL_BATCH_ROWS) {
      job.count = min(SMALL_BATCH_ROWS, rows - job.first);
      gemm_small<Format>(job, tile);
      __syncthreads();
    }
  });
}
