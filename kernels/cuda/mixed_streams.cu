// The ops of mixed_streams.h. WIDTH is set at compile time.
#include "kernels/cuda/mixers.cuh"
#include "kernels/ops/mixed_stream_math.h"

constexpr int STREAM_PARTS = (WIDTH + 4 * ROW_THREADS - 1) / (4 * ROW_THREADS);
constexpr int SQUARES = STREAM_COEFFICIENTS;  // among a slice's sums

// Four columns of the stream that a warp takes, after a mix if there is one. The constructor only loads.
struct MixedColumns {
  float4 old[MIXED_STREAMS], added;
  float factors[MIXED_STREAMS], write;

  INLINE MixedColumns(const MixStreamsArgs& args, i64 row, int column) {
    const float* x = args.x + row * MIXED_STREAMS * WIDTH + column;
    if (!args.added) {
      old[0] = load4(x + warp_index() * WIDTH);
      return;
    }
    const float* coefficients = args.coefficients + row * STREAM_COEFFICIENTS + warp_index();
    added = load4(args.added + row * WIDTH + column);
    write = coefficients[FIRST_WRITE];
#pragma unroll
    for (int from = 0; from < MIXED_STREAMS; from++) {
      old[from] = load4(x + from * WIDTH);
      factors[from] = coefficients[FIRST_MIX + from * MIXED_STREAMS];
    }
  }

  INLINE float4 result(const MixStreamsArgs& args) const {
    if (!args.added) return old[0];
    float4 sum = added * write;
#pragma unroll
    for (int from = 0; from < MIXED_STREAMS; from++) sum = fused(old[from], factors[from], sum);
    return sum;
  }
};

// Mixes a slice of the streams if mix.added is set, and sums its part of the logits if read.matrix is set.
// A warp takes a stream, and holds its weights in registers. Grid: [slices][rows, strided].
KERNEL(32 * MIXED_STREAMS)
mix_and_multiply(const MixStreamsArgs mix, const Batch* batch, const ReadStreamsArgs read) {
  constexpr int threads = 32 * MIXED_STREAMS, ahead = 4;
  __shared__ float4 terms[2][SQUARES + 1][threads / 4 + 4];  // padded, so that two lines share no bank
  const int own_column = STREAM_SLICE * blockIdx.x + 4 * lane_index(), column = min(own_column, WIDTH - 4);
  const int in_row = warp_index() * WIDTH + column, rows = batch->rows;
  if (blockIdx.y >= rows) return await_previous_kernel();
  float4 weights[STREAM_COEFFICIENTS];
#pragma unroll
  for (int i = 0; i < STREAM_COEFFICIENTS; i++)
    weights[i] = i < read.logit_count ? load4(read.matrix + i * MIXED_STREAMS * WIDTH + in_row) : float4{};
  await_previous_kernel();
  MixedColumns next(mix, blockIdx.y, column);
#pragma unroll 1
  for (int row = blockIdx.y, turn = 0; row < rows; row += gridDim.y, turn ^= 1) {
    const float4 x = own_column == column ? next.result(mix) : float4{};
    if (row + gridDim.y < rows) next = MixedColumns(mix, row + gridDim.y, column);
    if (const i64 later = row + ahead * gridDim.y; later < rows && lane_index() % 8 == 0) {
      prefetch_line(reinterpret_cast<const u8*>(mix.x + later * MIXED_STREAMS * WIDTH + in_row));
      if (mix.added) prefetch_line(reinterpret_cast<const u8*>(mix.added + later * WIDTH + column));
    }
#pragma unroll
    for (int i = 0; i <= SQUARES; i++)
      reinterpret_cast<float*>(terms[turn][i])[threadIdx.x] =
          add_products(x, i < SQUARES ? weights[i % SQUARES] : x, 0);
    __syncthreads();  // and every warp has read the old streams
    if (mix.added && own_column == column) store4(mix.x + i64(row) * MIXED_STREAMS * WIDTH + in_row, x);
    if (!read.matrix) continue;
    // Four threads add up each line.
    const float4* line = terms[turn][min(threadIdx.x / 4, SQUARES)] + threadIdx.x % 4;
    float4 sums = {};
#pragma unroll
    for (int i = 0; i < threads / 4; i += 4) sums = fused(line[i], 1.0f, sums);
    float sum = (sums.x + sums.y) + (sums.z + sums.w);
    sum += __shfl_xor_sync(WHOLE_WARP, sum, 1);
    sum += __shfl_xor_sync(WHOLE_WARP, sum, 2);
    if (threadIdx.x % 4 == 0)
      read.logits[(i64(row) * gridDim.x + blockIdx.x) * SLICE_SUMS + threadIdx.x / 4] = sum;
  }
}

// The whole block adds a row's slices. Lane i of every warp gets logit i.
INLINE float own_logit(const ReadStreamsArgs& args, i64 row) {
  constexpr int warps = ROW_THREADS / 32;
  __shared__ float by_warp[warps][SLICE_SUMS];
  const int slices = divide_up(WIDTH, STREAM_SLICE);
  float sum = 0;
#pragma unroll
  for (int part = 0; part < STREAM_PARTS; part++) {
    const int slice = part * warps + warp_index();
    sum += slice < slices ? args.logits[(row * slices + slice) * SLICE_SUMS + lane_index()] : 0.0f;
  }
  by_warp[warp_index()][lane_index()] = sum;
  __syncthreads();
  sum = 0;
#pragma unroll
  for (int warp = 0; warp < warps; warp++) sum += by_warp[warp][lane_index()];
  const float squares = __shfl_sync(WHOLE_WARP, sum, SQUARES);
  return sum * rsqrtf(squares * (1.0f / (MIXED_STREAMS * WIDTH)) + args.epsilon);
}

// Sinkhorn's iterations, by one warp. Lane FIRST_MIX + 4 * i + j has the matrix's entry [i][j] until the
// softmax is done. Then every lane takes the whole matrix, as shuffles would lengthen each iteration.
INLINE void store_coefficients(const ReadStreamsArgs& args, float logit, float* coefficients) {
  float largest = logit;
  for (int distance = 1; distance < MIXED_STREAMS; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
  const float power = fast_exp(logit - largest);
  if (lane_index() < FIRST_MIX) coefficients[lane_index()] = 2.0f * activation(logit, false);
  float mix[MIXED_STREAMS][MIXED_STREAMS];
#pragma unroll
  for (int i = 0; i < MIXED_STREAMS * MIXED_STREAMS; i++)
    mix[i / MIXED_STREAMS][i % MIXED_STREAMS] = __shfl_sync(WHOLE_WARP, power, FIRST_MIX + i);
  if (lane_index() == 0) store_balanced(args, mix, coefficients);
}

// Grid: [rows][2]. The second block finds the coefficients of the write, which take about as long as the
// read. If norm.x is set, the norm that follows is done here too.
KERNEL(ROW_THREADS) read_streams(const ReadStreamsArgs args, const Batch* batch, const NormArgs norm) {
  __shared__ float scratch[ROW_THREADS / 32];
  const i64 row = blockIdx.x;
  if (row >= batch->rows) return await_previous_kernel();
  const int index = min(lane_index(), args.logit_count - 1);
  const float scale = args.scales[min(index / MIXED_STREAMS, 2)], bias = args.biases[index];
  if (blockIdx.y) {
    await_previous_kernel();
    const float logit = fused(own_logit(args, row), scale, bias);
    if (warp_index() == 0) store_coefficients(args, logit, args.coefficients + row * STREAM_COEFFICIENTS);
    if (warp_index() == 1 && row == 0 && args.usual.shares) {
      float shares[MIXED_STREAMS];
#pragma unroll
      for (int stream = 0; stream < MIXED_STREAMS; stream++)
        shares[stream] = activation(__shfl_sync(WHOLE_WARP, logit, stream), false);
      if (lane_index() == 0) note_shares(args.usual, shares);
    }
    return;
  }

  const auto each_part = [&](auto action) {
#pragma unroll
    for (int part = 0; part < STREAM_PARTS; part++) {
      const int column = 4 * (part * ROW_THREADS + threadIdx.x);
      if (column < WIDTH) action(part, column);
    }
  };
  const MixedPrediction& next = args.prediction;
  const float usual = next.values ? __ldcg(next.usual_shares + lane_index() % MIXED_STREAMS) + 0.5f : 0.0f;
  float4 gains[STREAM_PARTS], x[STREAM_PARTS][MIXED_STREAMS] = {};
  if (norm.x) each_part([&](int part, int column) { gains[part] = load4(norm.gain + column); });
  await_previous_kernel();
  each_part([&](int part, int column) {
#pragma unroll
    for (int stream = 0; stream < MIXED_STREAMS; stream++)
      x[part][stream] = load4(args.x + (row * MIXED_STREAMS + stream) * WIDTH + column);
  });
  // Lane i has the share of stream i.
  const auto add_streams = [&](float share, float4(&sums)[STREAM_PARTS]) {
#pragma unroll
    for (int stream = 0; stream < MIXED_STREAMS; stream++) {
      const float factor = __shfl_sync(WHOLE_WARP, share, stream);
#pragma unroll
      for (int part = 0; part < STREAM_PARTS; part++) sums[part] = fused(x[part][stream], factor, sums[part]);
    }
  };
  float4 sums[STREAM_PARTS] = {}, predicted[STREAM_PARTS] = {};
  add_streams(activation(fused(own_logit(args, row), scale, bias), false) + args.mixing_epsilon, sums);
  if (next.values) {
    add_streams(usual, predicted);
    each_part([&](int part, int column) { store4(next.values + row * WIDTH + column, predicted[part]); });
  }
  float squares = 0;
  each_part([&](int part, int column) {
    store4(args.out + row * WIDTH + column, sums[part]);
    squares = add_products(sums[part], sums[part], squares);
  });
  if (!norm.x) return;
  const float factor = rsqrtf(block_sum(squares, scratch) * (1.0f / WIDTH) + norm.epsilon);
  each_part([&](int part, int column) {
    store_both(sums[part] * factor * gains[part], row * WIDTH + column, norm.values, norm.blocks);
  });
}
