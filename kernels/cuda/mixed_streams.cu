// The ops of mixed_streams.h.
#include "kernels/cuda/norm.cuh"
#include "kernels/ops/mixed_stream_math.h"

// A block takes Rows rows and Logits rows of the matrix. Each logit is summed alike for any sizes.
template <int Rows, int Logits>
INLINE void compute_logits(const ReadStreamsArgs& args, int rows) {
  constexpr int warps = ROW_THREADS / 32;
  __shared__ float by_warp[Rows][Logits + 1][warps];  // the last is the sum of squares
  const int first_row = blockIdx.x * Rows, first = blockIdx.y * Logits, columns = MIXED_STREAMS * args.width;
  if (first_row >= rows) return;
  float sums[Rows][Logits + 1] = {};
#pragma unroll(Rows == 1 ? 8 : 1)
  for (int column = 4 * threadIdx.x; column < columns; column += 4 * ROW_THREADS) {
    float4 inputs[Rows];
#pragma unroll
    for (int row = 0; row < Rows; row++) {
      inputs[row] = load4(args.x + i64(min(first_row + row, rows - 1)) * columns + column);
      sums[row][Logits] = add_products(inputs[row], inputs[row], sums[row][Logits]);
    }
#pragma unroll
    for (int i = 0; i < Logits; i++) {
      const float4 weights = load4(args.matrix + min(first + i, args.logit_count - 1) * columns + column);
#pragma unroll
      for (int row = 0; row < Rows; row++) sums[row][i] = add_products(inputs[row], weights, sums[row][i]);
    }
  }
#pragma unroll
  for (int i = 0; i < Rows * (Logits + 1); i++) {
    const float sum = warp_sum(sums[i / (Logits + 1)][i % (Logits + 1)]);
    if (lane_index() == 0) by_warp[i / (Logits + 1)][i % (Logits + 1)][warp_index()] = sum;
  }
  __syncthreads();
  const int row = threadIdx.x / Logits, index = threadIdx.x % Logits;
  if (row >= Rows || first_row + row >= rows || first + index >= args.logit_count) return;
  float product = 0, squares = 0;
  for (int warp = 0; warp < warps; warp++) {
    product += by_warp[row][index][warp];
    squares += by_warp[row][Logits][warp];
  }
  args.logits[(first_row + row) * args.logit_count + first + index] =
      product / sqrtf(squares / columns + args.epsilon);
}

// Grid: [rows][logits].
KERNEL(ROW_THREADS) logits_small(const ReadStreamsArgs args, const Batch* batch) {
  const int columns = MIXED_STREAMS * args.width;
  prefetch(args.matrix + blockIdx.y * columns, columns * sizeof(float));
  await_previous_kernel();
  compute_logits<1, 1>(args, batch->rows);
}

// Grid: [rows / STREAM_TILE_ROWS][logits / STREAM_TILE_LOGITS].
KERNEL(ROW_THREADS) logits_large(const ReadStreamsArgs args, const Batch* batch) {
  await_previous_kernel();
  compute_logits<STREAM_TILE_ROWS, STREAM_TILE_LOGITS>(args, batch->rows);
}

// Grid: [rows][2]. The second block finds the coefficients of the write, which takes one thread a while.
// If norm.x is set, the norm that follows is done here too.
KERNEL(ROW_THREADS) read_streams(const ReadStreamsArgs args, const Batch* batch, const NormArgs norm) {
  await_previous_kernel();
  const i64 row = blockIdx.x;
  if (row >= batch->rows) return;
  const float *logits = args.logits + row * args.logit_count, *x = args.x + row * MIXED_STREAMS * args.width;
  if (blockIdx.y) {
    if (threadIdx.x == 0)
      store_write_coefficients(args, logits, args.coefficients + row * STREAM_COEFFICIENTS);
    return;
  }
  float shares[MIXED_STREAMS];
#pragma unroll
  for (int stream = 0; stream < MIXED_STREAMS; stream++)
    shares[stream] = read_coefficient(args, logits, stream);
  for (int i = 4 * threadIdx.x; i < args.width; i += 4 * ROW_THREADS) {
    float4 sum = {};
#pragma unroll
    for (int stream = 0; stream < MIXED_STREAMS; stream++)
      sum = fused(load4(x + stream * args.width + i), shares[stream], sum);
    store4(args.out + row * args.width + i, sum);
  }
  if (norm.x) normalize_row(norm, row, row);  // each thread reads back only what it wrote
}

// Grid: [rows][columns, four a thread].
KERNEL(128) mix_streams(const MixStreamsArgs args, const Batch* batch) {
  await_previous_kernel();
  const i64 row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (row >= batch->rows || column >= args.width) return;
  const float* coefficients = args.coefficients + row * STREAM_COEFFICIENTS;
  float* x = args.x + row * MIXED_STREAMS * args.width + column;
  const float4 added = load4(args.added + row * args.width + column);
  float4 old[MIXED_STREAMS], sums[MIXED_STREAMS];
#pragma unroll
  for (int stream = 0; stream < MIXED_STREAMS; stream++) old[stream] = load4(x + stream * args.width);
#pragma unroll
  for (int to = 0; to < MIXED_STREAMS; to++) {
    sums[to] = fused(added, coefficients[FIRST_WRITE + to], float4{});
#pragma unroll
    for (int from = 0; from < MIXED_STREAMS; from++)
      sums[to] = fused(old[from], coefficients[FIRST_MIX + from * MIXED_STREAMS + to], sums[to]);
  }
#pragma unroll
  for (int to = 0; to < MIXED_STREAMS; to++) store4(x + to * args.width, sums[to]);
}
