// The trunk's matrices. KIND is set at compile time. A LONE or a NARROW module has all of a model's formats,
// so that one launch takes matrices of any; a WIDE one has a single format, which saves registers and compile
// time.
#include "kernels/cuda/lone_product.cuh"
#include "kernels/cuda/narrow_product.cuh"
#include "kernels/cuda/wide_product.cuh"

enum Kind { LONE, NARROW, WIDE };

constexpr int BATCH = KIND == LONE ? 1 : KIND == NARROW ? NARROW_ROWS : WIDE_ROWS;

template <class Format>
INLINE void product(const Job& job, int part, int tiles, SharedTiles* meeting) {
  if constexpr (KIND == WIDE) {
    wide_product<Format>(job, part);
  } else if constexpr (KIND == NARROW || Format::id == BF16::id) {
    narrow_product<Format>(job, part, meeting);
  } else {
    const LoneProduct lone(job.columns);
    const int count = min(tiles, divide_up(job.matrix.rows, TILE_ROWS) - part * tiles);
    const u8* start = job.matrix.tiles + part * tiles * tile_bytes<Format>(job.columns);
    lone.run<Format>(start, count, job.columns, job.input<Format>(0));
    for (int row = threadIdx.x; row < count * TILE_ROWS; row += blockDim.x) {
      job.write(0, part * tiles * TILE_ROWS + row, lone.total(row));
    }
  }
}

// A part is `part_tiles` tiles, or in a LONE module one tile of BF16.
// Grid: [parts of all matrices][batches of rows; strided unless wide][blocks that share a tile].
KERNEL(KIND == NARROW ? 512 : 256, KIND == LONE ? 3 : 2)
multiply_rows(const MatmulArgs args, const Window* window, int part_tiles, SharedTiles* meeting) {
  const auto tiles_of = [&](const Matrix& matrix) {
    return KIND == LONE && matrix.type == BF16::id ? 1 : part_tiles;
  };
  int part = blockIdx.x;
  Matrix matrix = args.matrix[0];
#pragma unroll
  for (int next = 1; next < MAX_MATRICES; next++) {
    const int parts = divide_up(matrix.rows, tiles_of(matrix) * TILE_ROWS);
    if (part < parts) break;
    part -= parts;
    matrix = args.matrix[next];
  }
  const int tiles = tiles_of(matrix);
  if (KIND != WIDE && blockIdx.y == 0) {
    with_format(matrix.type, [&](auto format) {
      const i64 bytes = tile_bytes<decltype(format)>(args.columns);
      const int count = min(tiles, divide_up(matrix.rows, TILE_ROWS) - part * tiles);
      prefetch(matrix.tiles + part * tiles * bytes, count * bytes, blockIdx.z * blockDim.x + threadIdx.x,
               gridDim.z * blockDim.x);
    });
  }
  await_previous_kernel();
  const int rows = args.streams * (args.outputs_only ? window->outputs : window->rows);
  for (int first = blockIdx.y * BATCH; first < rows; first += gridDim.y * BATCH) {
    const Job job = {matrix,     args.columns,        nullptr, 1, first, min(BATCH, rows - first),
                     args.scale, args.accumulate != 0};
    with_format(matrix.type, [&](auto format) {
      if constexpr (decltype(format)::id == BF16::id) {
        product<TensorBF16>(job, part, tiles, meeting);
      } else {
        product<decltype(format)>(job, part, tiles, meeting);
      }
    });
    if (KIND == WIDE) break;  // a loop would cost it registers
    __syncthreads();
  }
}
