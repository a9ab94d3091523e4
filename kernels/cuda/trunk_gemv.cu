// The trunk's matrices for ROWS rows. A module has many formats, so that one launch takes matrices of any;
// HAS_BFLOATS says whether BF16 is one. With ROWS = 0 all matrices are BF16, and the rows come in batches
// of 8.
#include "kernels/cuda/gemm_bf16.cuh"
#include "kernels/cuda/gemv.cuh"
#include "kernels/cuda/prologue.cuh"
#include "kernels/cuda/trunk_job.cuh"

// What the block's first products need from memory before they are stored. It comes along with the inputs.
struct Addends {
  static constexpr int most = 128;
  float old[most], scale[EPILOGUE ? most : 1], bias[EPILOGUE ? most : 1];

  INLINE void start_loads(const Job& job, int index, int input_row, int weight_row) {
    if (weight_row >= job.matrix.rows) return;
    const Epilogue& epilogue = job.matrix.epilogue;
    if (job.accumulate) start_copy(old + index, job.out(input_row) + weight_row);
    if (EPILOGUE && epilogue.scale) start_copy(scale + index, epilogue.scale);
    if (EPILOGUE && epilogue.bias) start_copy(bias + index, epilogue.bias + weight_row);
  }

  // Like Job::write.
  INLINE void write(const Job& job, int index, int input_row, int weight_row, float product) const {
    if (weight_row >= job.matrix.rows) return;
    const auto from = [&](const float* copies) {
      return [=](const float* global) { return index < most ? copies[index] : *global; };
    };
    if (EPILOGUE) product = apply_epilogue(job.matrix.epilogue, weight_row, product, from(bias), from(scale));
    float* out = job.out(input_row) + weight_row;
    *out = fused(product, job.scale, job.accumulate ? from(old)(out) : 0.0f);
  }
};

// The block multiplies `count` tiles, from `first` on.
template <int Rows>
INLINE void multiply_tiles(const Job& job, int first, int count, const ActivateArgs& activation) {
  const Gemv gemv(job.columns, count);
  const Prologue<Rows> prologue(activation, gemv.staged(Rows));
  const auto weight_row = [&](int index) { return first * TILE_ROWS + index / Rows; };
  __shared__ Addends addends;
  const auto load_addends = [&] {
#pragma unroll 1
    for (int i = threadIdx.x; i < min(Rows * count * TILE_ROWS, Addends::most); i += blockDim.x)
      addends.start_loads(job, i, i % Rows, weight_row(i));
  };
  const auto tiles_as = [&](auto format) {
    return [&](int tile) {
      return job.matrix.tiles + (first + tile) * tile_bytes<decltype(format)>(job.columns);
    };
  };
  if (prologue.exists()) {
    if (INPUTS_FIRST) prologue.start_loads();
    with_format(job.matrix.type,
                [&](auto format) { gemv.prefetch_first<decltype(format)>(tiles_as(format)); });
    await_previous_kernel();
    if (!INPUTS_FIRST) prologue.start_loads();
    load_addends();
    prologue.compute();
    __syncthreads();
  }
  with_format(job.matrix.type, [&](auto format) {
    using Format = decltype(format);
    if constexpr (Format::id != BF16::id) {
      const int row_bytes = operand_bytes<Format>(job.columns);
      const auto start_loads = [&] {
        load_addends();
        if (!HEADS) return start_copies(gemv.staged(Rows), job.input<Format>(0), Rows * row_bytes);
#pragma unroll 1
        for (int row = 0; row < Rows; row++)
          start_copies(gemv.staged(Rows) + row * row_bytes, job.input<Format>(row), row_bytes);
      };
      if (INPUTS_FIRST && !prologue.exists()) start_loads();
      // With fewer registers to spare, each sum would wait for its inputs.
      constexpr bool loads_ahead =
          2 * GemvSpan<Format>::registers + 24 + 12 * Rows <= 65536 / GEMV_THREADS / 8 * 8;
      gemv.multiply<Format, Rows, loads_ahead>(
          tiles_as(format), [&](int) { return gemv.staged(Rows); }, row_bytes,
          [&] {
            if (prologue.exists()) return;
            await_previous_kernel();
            if (!INPUTS_FIRST) start_loads();
            finish_copies();
            __syncthreads();
          });
    }
  });
#pragma unroll 1
  for (int i = threadIdx.x; i < Rows * count * TILE_ROWS; i += blockDim.x) {
    addends.write(job, i, i % Rows, weight_row(i), gemv.total(i % Rows, i / Rows));
  }
  if (prologue.exists()) prologue.write_results();
}

// How the blocks share the matrices. Each takes `tiles` tiles, or one of BF16.
struct Parts {
  int tiles;
  int first_block[MAX_MATRICES];  // past the grid for a matrix that is absent
};

INLINE Job job_of_block(const MatmulArgs& args, const Parts& parts, int& tile) {
  int index = 0, first_block = 0;
#pragma unroll
  for (int next = 1; next < MAX_MATRICES; next++) {
    if (blockIdx.x >= parts.first_block[next]) index = next, first_block = parts.first_block[next];
  }
  const int first_row = ROWS ? 0 : blockIdx.y * SMALL_BATCH_ROWS;
  Job job = {args.matrix[index], args.columns, nullptr, 1, first_row, ROWS, args.scale, args.accumulate != 0};
  tile = (blockIdx.x - first_block) * (job.matrix.type == BF16::id ? 1 : parts.tiles);
  if (HEADS && args.head_rows) {
    job.heads = divide_small(job.matrix.rows, args.head_rows);
    job.head = divide_small(tile * TILE_ROWS, args.head_rows);
  }
  return job;
}

// It computes all ROWS rows, in the batch or not, so as not to wait for their count. Only quantized matrices
// may have a prologue. Grid: [parts][batches][blocks that share a tile].
KERNEL(GEMV_THREADS)
multiply_rows(const MatmulArgs args, const Batch* batch, const Parts parts, SharedTiles* meeting,
              const ActivateArgs activation) {
  int tile;
  const Job job = job_of_block(args, parts, tile);
  if (HAS_BFLOATS && job.matrix.type == BF16::id) {
    bfloat_product(job, tile, meeting, [&] {
      const int rows = await_rows(args, batch);
      return ROWS ? ROWS : min(rows - job.first, SMALL_BATCH_ROWS);
    });
  } else if constexpr (ROWS > 0) {
    const int count = min(parts.tiles, divide_up(job.matrix.rows, TILE_ROWS) - tile);
    multiply_tiles<ROWS ? ROWS : 1>(job, tile, count, activation);
  }
}
