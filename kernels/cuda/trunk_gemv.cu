// The trunk's matrices for a few rows. A module has all of a model's formats, so that one launch takes
// matrices of any.
#include "kernels/cuda/gemm_bf16.cuh"
#include "kernels/cuda/gemv.cuh"
#include "kernels/cuda/trunk_job.cuh"

// It computes all ROWS rows, in the batch or not, so as not to wait for their count. With ROWS = 0 all
// matrices are BF16, in batches of 8 rows. Grid: [parts: `tiles` tiles, or one of BF16][batches][blocks that
// share a tile].
KERNEL(GEMV_THREADS)
multiply_rows(const MatmulArgs args, const Batch* batch, int tiles, SharedTiles* meeting) {
  int tile;
  Job job = own_job(args, [&](const Matrix& matrix) { return matrix.type == BF16::id ? 1 : tiles; }, tile);
  job.first = blockIdx.y * SMALL_BATCH_ROWS;
  job.count = ROWS;
  with_format(job.matrix.type, [&](auto format) {
    using Format = decltype(format);
    if constexpr (Format::id == BF16::id) {
      bfloat_product(job, tile, meeting, [&] {
        const int rows = await_rows(args, batch);
        return ROWS ? ROWS : min(rows - job.first, SMALL_BATCH_ROWS);
      });
    } else {
      const int count = min(tiles, divide_up(job.matrix.rows, TILE_ROWS) - tile), height = count * TILE_ROWS;
      const Gemv gemv(job.columns, count);
      const u8* start = job.matrix.tiles + tile * tile_bytes<Format>(job.columns);
      gemv.run<Format, ROWS>(start, job.matrix.operand, [] { await_previous_kernel(); });
      for (int i = threadIdx.x; i < ROWS * height; i += blockDim.x) {
        job.write(i / height, tile * TILE_ROWS + i % height, gemv.total(i / height, i % height));
      }
    }
  });
}
