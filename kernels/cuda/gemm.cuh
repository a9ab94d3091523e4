// A block multiplies a strip of GEMM_TILES tiles by up to GEMM_ROWS input rows, a stage of columns at a time.
// Each warp takes two tiles and all input rows. The next stage is on its way while it multiplies.
// GEMM_ROWS is set at compile time, to 32 or 64.
#pragma once

#include "kernels/cuda/gemm_float.cuh"
#include "kernels/cuda/gemm_inputs.cuh"
#include "kernels/cuda/gemm_quantized.cuh"

// So many blocks share a processor. With fewer rows, their sums take fewer registers.
constexpr int GEMM_BLOCKS = GEMM_ROWS > 32 ? 2 : 3;
#define GEMM_KERNEL KERNEL(GEMM_THREADS, GEMM_BLOCKS)

// A block's share of its processor's shared memory from Ampere on. The driver keeps 1 KiB of it.
constexpr int PROCESSOR_KIB = __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000 ? 228 : 100;
constexpr int BLOCK_KIB = PROCESSOR_KIB / GEMM_BLOCKS - 1;
constexpr int GEMM_SHARED_BYTES = 1024 * (BLOCK_KIB < 48 ? BLOCK_KIB : 48);

constexpr int GEMM_WARPS = GEMM_THREADS / 32, STRIP_ROWS = GEMM_TILES * TILE_ROWS;
constexpr int RESULT_ROWS = 32, RESULT_STRIDE = STRIP_ROWS + 16;  // two rows of results share no bank
static_assert(GEMM_TILES == 2 * GEMM_WARPS);

// Blocks that run together are a band of a few batches of rows times some strips, so that a small L2 serves
// most reads of both. Grid: [batches of a band][strips][bands].
INLINE int gemm_batch() { return blockIdx.z * gridDim.x + blockIdx.x; }

template <class Format, class Product>
union GemmShared {
  struct {
    typename Product::Staged weights[GEMM_WARPS];
    uint4 inputs[InputCopier<Format, Product>::shared_bytes / 16 + 1];  // a product reads a little ahead
  } stage;
  float results[RESULT_ROWS][RESULT_STRIDE];
};

// Longer stages spend less on barriers and addresses, but their inputs are too many to wait in registers.
// The pointer only carries its type.
template <class Format>
INLINE auto product_for() {
  if constexpr (Format::quantized) {
    using Long = QuantizedProduct<Format, 128>;
    if constexpr (InputCopier<Format, Long>::asynchronous &&
                  sizeof(GemmShared<Format, Long>) <= GEMM_SHARED_BYTES) {
      return static_cast<Long*>(nullptr);
    } else {
      return static_cast<QuantizedProduct<Format, 64>*>(nullptr);
    }
  } else if constexpr (ON_TENSOR_CORES<Format>) {
    return static_cast<BfloatProduct*>(nullptr);
  } else {
    return static_cast<FloatProduct<Format>*>(nullptr);
  }
}

// Rows come in eights. Each count has a loop of its own: branches between them would expose their latencies.
template <int Eights, class Product>
INLINE void multiply_stage(const Product& product, int rows, int buffer, int width, bool ends_span,
                           WarpSums& sums, WarpSums& totals) {
  constexpr int fewer = Eights > 2 ? Eights - 2 : Eights - 1;
  if (rows <= 8 * fewer) {
    if constexpr (fewer > 0) multiply_stage<fewer>(product, rows, buffer, width, ends_span, sums, totals);
    return;
  }
  product.template multiply<Eights>(buffer, width, sums);
  if (!ends_span) return;
#pragma unroll
  for (int i = 0; i < 8 * Eights; i++) {
    totals[i / 8][i % 8] += sums[i / 8][i % 8];
    sums[i / 8][i % 8] = 0;
  }
}

template <class Format, class Product, class Finish>
INLINE void gemm_with(Product*, const Job& job, int strip, int gap, Finish finish) {
  __shared__ GemmShared<Format, Product> shared;
  u8* staged_inputs = reinterpret_cast<u8*>(shared.stage.inputs);

  // A warp past the matrix's end reads the last tile, and multiplies nothing.
  const int last_tile = (job.matrix.rows - 1) / TILE_ROWS, own_tile = strip * GEMM_TILES + 2 * warp_index();
  const int tile = min(own_tile, last_tile), bytes = tile_bytes<Format>(job.columns);
  const WarpWeights weights = {job.matrix.tiles + i64(tile) * bytes + tile / 2 * gap,
                               tile < last_tile ? bytes : 0};
  const int rows = kept_uniform(own_tile > last_tile ? 0 : job.count);

  Product product(weights, job.columns, shared.stage.weights[warp_index()], staged_inputs);
  InputCopier<Format, Product> inputs(job, staged_inputs);
  int buffer = 0;
  inputs.start(buffer);
  WarpSums sums = {}, totals = {};
#pragma unroll 1
  for (int column = 0; column < job.columns; column += Product::stage_columns) {
    const int next = min(column + Product::stage_columns, job.columns);
    product.advance(column, job.columns);
    if (column % SPAN == 0) inputs.prefetch_span(SPAN / Product::stage_columns - 1);
    inputs.finish();
    inputs.start(inputs.other(buffer));
    multiply_stage<GEMM_ROWS / 8>(product, rows, buffer, next - column,
                                  next % SPAN == 0 || next == job.columns, sums, totals);
    buffer = inputs.other(buffer);
    __syncwarp();
  }

  float* own = &shared.results[lane_index() / 4][32 * warp_index() + 4 * (lane_index() % 4)];
#pragma unroll 1
  for (int first = 0; first < job.count; first += RESULT_ROWS) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < GEMM_ROWS / 4; i++) {
      const int row = 8 * (i / 2);
      const float* four = totals[i / 2] + 4 * (i % 2);
      if (row / RESULT_ROWS * RESULT_ROWS == first)
        store4(own + row % RESULT_ROWS * RESULT_STRIDE + TILE_ROWS * (i % 2),
               {four[0], four[1], four[2], four[3]});
    }
    __syncthreads();
    finish(shared.results, first);
  }
}

using GemmResults = float[RESULT_ROWS][RESULT_STRIDE];

// The block calls finish(results, first) with the products of the input rows from `first` on, until all are
// done. `gap` is the bytes of another matrix that lie after every two tiles.
template <class Format, class Finish>
INLINE void gemm(const Job& job, int strip, int gap, Finish finish) {
  gemm_with<Format>(product_for<Format>(), job, strip, gap, finish);
}

// A warp writes a row at a time.
INLINE void write_results(Job job, int strip, const GemmResults& results, int first) {
  constexpr int rows = RESULT_ROWS / GEMM_WARPS;
  const int column = 4 * lane_index(), weight_row = strip * STRIP_ROWS + column;
  const auto row = [](int i) { return warp_index() + i * GEMM_WARPS; };
  if (weight_row >= job.matrix.rows) return;
  if (job.matrix.rows % 4 || (EPILOGUE && job.matrix.epilogue.cap > 0)) {
#pragma unroll 1
    for (int i = 0; i < 4 * rows; i++)
      job.write(first + row(i / 4), weight_row + i % 4, results[row(i / 4)][column + i % 4]);
    return;
  }
  job.matrix.epilogue.cap = 0;  // tells the compiler so
  float* targets[rows];
  float4 values[rows];
#pragma unroll
  for (int i = 0; i < rows; i++) {
    targets[i] = job.out(min(first + row(i), job.count - 1)) + weight_row;
    const float4 products = load4(&results[row(i)][column]);
    const float4 finished = {job.finished(weight_row, products.x), job.finished(weight_row + 1, products.y),
                             job.finished(weight_row + 2, products.z),
                             job.finished(weight_row + 3, products.w)};
    values[i] = fused(finished, job.scale, job.accumulate ? load4(targets[i]) : float4{});
  }
#pragma unroll
  for (int i = 0; i < rows; i++) {
    if (first + row(i) < job.count) store4(targets[i], values[i]);
  }
}

// Writes the products as the job says.
template <class Format>
INLINE void gemm(const Job& job, int strip, int gap = 0) {
  gemm<Format>(job, strip, gap,
               [&](const GemmResults& results, int first) { write_results(job, strip, results, first); });
}
