// The trunk's matrices. A narrow module has all of a model's formats, so that one launch takes matrices of
// any; a WIDE one has a single format, which saves registers and compile time.
#include "kernels/cuda/products.cuh"

constexpr int PART_ROWS = WIDE ? WIDE_TILES * TILE_ROWS : TILE_ROWS, BATCH = WIDE ? WIDE_ROWS : NARROW_ROWS;

template <class Format>
INLINE void product(const Job& job, int part) {
  if constexpr (WIDE) {
    wide_product<Format>(job, part);
  } else {
    narrow_product<Format>(job, part);
  }
}

// Grid: [tiles or strips of all matrices][batches of rows; strided if narrow].
KERNEL(WIDE ? 256 : 512, 2) multiply_rows(const MatmulArgs args, const Window* window) {
  int part = blockIdx.x;
  Matrix matrix = args.matrix[0];
#pragma unroll
  for (int next = 1; next < MAX_MATRICES; next++) {
    if (part < divide_up(matrix.rows, PART_ROWS)) break;
    part -= divide_up(matrix.rows, PART_ROWS);
    matrix = args.matrix[next];
  }
  if (!WIDE) {
    with_format(matrix.type, [&](auto format) {
      const i64 bytes = tile_bytes<decltype(format)>(args.columns);
      prefetch(matrix.tiles + part * bytes, bytes);
    });
  }
  await_previous_kernel();
  const int rows = args.streams * (args.outputs_only ? window->outputs : window->rows);
  for (int first = blockIdx.y * BATCH; first < rows; first += gridDim.y * BATCH) {
    const Job job = {matrix,     args.columns,        nullptr, 1, first, min(BATCH, rows - first),
                     args.scale, args.accumulate != 0};
    with_format(matrix.type, [&](auto format) {
      if constexpr (decltype(format)::id == BF16::id) {
        product<TensorBF16>(job, part);
      } else {
        product<decltype(format)>(job, part);
      }
    });
    if (WIDE) break;  // a loop would cost it registers
    __syncthreads();
  }
}
