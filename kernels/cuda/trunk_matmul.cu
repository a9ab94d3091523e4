// The trunk's matrices on the tensor cores. KIND is set at compile time. A GEMM_SMALL module has all of a
// model's formats, so that one launch takes matrices of any; a GEMM one has a single format, which saves
// registers and compile time.
#include "kernels/cuda/gemm_small.cuh"
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/trunk_job.cuh"

#define GEMM_SMALL 1
#define GEMM 2

#if KIND == GEMM_SMALL

// Grid: [tiles of all matrices][batches of rows, strided]. BF16 never comes here.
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

#else

// Grid: [strips of all matrices][batches of rows].
KERNEL(256, 2) multiply_rows(const MatmulArgs args, const Batch* batch) {
  int tile;
  Job job = own_job(args, [](const Matrix&) { return GEMM_TILES; }, tile);
  job.first = blockIdx.y * GEMM_ROWS;
  job.count = min(GEMM_ROWS, await_rows(args, batch) - job.first);
  if (job.count <= 0) return;
  with_format(job.matrix.type, [&](auto format) {
    if constexpr (decltype(format)::id == BF16::id) {
      gemm<TensorBF16>(job, tile / GEMM_TILES);
    } else {
      gemm<decltype(format)>(job, tile / GEMM_TILES);
    }
  });
}

#endif
