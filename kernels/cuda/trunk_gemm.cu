// The trunk's matrices for many rows. A module has one FORMAT.
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/trunk_job.cuh"

// The grid's strips are those of all matrices.
GEMM_KERNEL trunk_gemm(const MatmulArgs args, const Batch* batch) {
  int tile;
  Job job = own_job(args, [](const Matrix&) { return GEMM_TILES; }, tile, blockIdx.y);
  job.first = gemm_batch() * GEMM_ROWS;
  job.count = min(GEMM_ROWS, await_rows(args, batch) - job.first);
  if (job.count > 0) gemm<FORMAT>(job, tile / GEMM_TILES);
}
