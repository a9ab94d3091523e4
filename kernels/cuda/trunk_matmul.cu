// The trunk's matrices. KIND is set at compile time, and so is HEADS: whether any product has a matrix for
// each head. A GEMV or a GEMM_SMALL module has all of a model's formats, so that one launch takes matrices of
// any; a GEMM one has a single format, which saves registers and compile time.
#include "kernels/cuda/gemm_bf16.cuh"
#include "kernels/cuda/gemv.cuh"
#include "kernels/cuda/gemm_small.cuh"
#include "kernels/cuda/gemm.cuh"

#define GEMV 0
#define GEMM_SMALL 1
#define GEMM 2

// The job of this block, without its rows. tiles_of(matrix) is the height of that matrix's parts.
template <class Tiles>
INLINE Job own_job(const MatmulArgs& args, Tiles tiles_of, int& first_tile) {
  int part = blockIdx.x;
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

#if KIND == GEMV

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

#elif KIND == GEMM_SMALL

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
