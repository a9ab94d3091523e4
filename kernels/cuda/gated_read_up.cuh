// The second step of gated_read.cu: the gates, the pending write, and the gated mean of the streams.
#pragma once

#include "kernels/cuda/gated_read.cuh"

constexpr int UP_THREADS = 64 * STREAMS, GATES_STRIDE = 32 * STREAMS + 4;

// A row's low-rank values from `column` on, which is a multiple of 4.
INLINE float4 low_values(const GatedReadArgs& args, int row, int column) {
  float4 sum = {};
#pragma unroll
  for (int stream = 0; stream < STREAMS; stream++) {
    const float* partials = partials_of(args, row, stream);
    sum = fused(load4(partials + column), partials[FACTOR], sum);
  }
  sum = {finished(args.down, column, sum.x), finished(args.down, column + 1, sum.y),
         finished(args.down, column + 2, sum.z), finished(args.down, column + 3, sum.w)};
  return activation(sum * (1.0f / STREAMS), true);
}

INLINE void store_share(const GatedReadArgs& args, i64 row, int index) {
  float sum = 0;
#pragma unroll
  for (int stream = 0; stream < STREAMS; stream++) {
    const float* partials = partials_of(args, row, stream);
    sum = fused(partials[RANK + index], partials[FACTOR], sum);
  }
  args.inject.out[row * STREAMS + index] = finished(args.inject, index, sum);
}

// In a large batch the low-rank values are staged once, in `low`. Grid: [rows].
KERNEL(256) finish_down(const GatedReadArgs args, const Batch* batch) {
  await_previous_kernel();
  const int row = blockIdx.x, column = 4 * threadIdx.x, index = threadIdx.x - RANK / 4;
  if (row >= rows_of(batch, args.streams.outputs_only)) return;
  if (index >= 0) {
    if (index < args.inject.rows) store_share(args, row, index);
    return;
  }
  with_format(args.up.type, [&](auto format) {
    Staged<decltype(format), RANK>::store(reinterpret_cast<u8*>(args.low + row * RANK), column,
                                          low_values(args, row, column));
  });
}

// Of the block's 32 columns of every stream.
struct ColumnGains {
  float own[STREAMS][32];
  float next[STREAMS][32];  // the next layer's, times its usual gates
};

// A thread's four of the block's columns, in every stream of one row. Eight adjacent lanes share the row.
struct GatedColumns {
  float4 x[STREAMS], added;
  float logits[STREAMS], factors[STREAMS];

  static INLINE int in_block() { return 4 * (threadIdx.x % 8); }
  static INLINE int column() { return 32 * blockIdx.x + in_block(); }

  INLINE void load(const GatedReadArgs& args, const Batch* batch, int index) {
    const StreamsArgs& streams = args.streams;
    const i64 row = source_row(streams, batch, index);
    added = streams.added ? load4(streams.added + row * WIDTH + column()) : float4{};
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
      x[stream] =
          streams.replaces ? float4{} : load4(streams.x + (row * STREAMS + stream) * WIDTH + column());
      logits[stream] = streams.weights ? streams.weights[row * STREAMS + stream] : 0.0f;
      factors[stream] = partials_of(args, index, stream)[FACTOR];
    }
  }

  // Stores the pending write. Afterwards x is each stream's term of the mean, but for its gains and gates.
  INLINE void write_and_norm(const StreamsArgs& args, i64 row) {
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
      const float4 written = fused(added, write_share(args, logits[stream]), x[stream]);
      if (args.added) store4(args.x + (row * STREAMS + stream) * WIDTH + column(), written);
      x[stream] = written * (factors[stream] * (1.0f / STREAMS));
    }
  }

  // `gates` are the row's, [STREAMS][32].
  INLINE void finish(const GatedReadArgs& args, i64 row, const float* gates, const ColumnGains& gains) const {
    float4 sum = {}, predicted = {};
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
      sum = fused(x[stream] * load4(gains.own[stream] + in_block()), load4(gates + 32 * stream + in_block()),
                  sum);
      predicted = fused(x[stream], load4(gains.next[stream] + in_block()), predicted);
    }
    if (args.prediction.values) store4(args.prediction.values + row * WIDTH + column(), predicted);
    store_both(sum, row * WIDTH + column(), args.values, args.blocks);
  }
};

// The whole block stages the low-rank values of `count` rows. They are there after finish_copies().
template <class Format, bool Large>
INLINE void stage_low(const GatedReadArgs& args, int first, int count, u8* staged) {
  using Low = Staged<Format, RANK>;
  if constexpr (Large) {
    const u8* source = reinterpret_cast<const u8*>(args.low + (first + threadIdx.x / 8) * RANK);
#pragma unroll
    for (int start = 0; start < Low::bytes; start += 8 * 16) {
      const int offset = start + threadIdx.x % 8 * 16;
      if (threadIdx.x / 8 < count && offset < Low::bytes)
        start_copy(staged + threadIdx.x / 8 * Low::stride + offset, source + offset);
    }
  } else if (warp_index() > 0) {  // the first warp has the streams to load
#pragma unroll 2
    for (int i = threadIdx.x - 32; i < count * (RANK / 4); i += UP_THREADS - 32) {
      const int row = i / (RANK / 4), column = i % (RANK / 4) * 4;
      Low::store(staged + row * Low::stride, column, low_values(args, first + row, column));
    }
  }
}

// A block takes 32 columns of every stream, which make one block of activations, and each warp a tile of
// those. Shared memory: ColumnGains, [Rows][GATES_STRIDE] floats, then the staged rows.
// Grid: [WIDTH / 32][batches of Rows, strided if Large].
template <int Rows, bool Large>
INLINE void multiply_up(const GatedReadArgs& args, const Batch* batch) {
  const int rows = rows_of(batch, args.streams.outputs_only);
  if (blockIdx.y * Rows >= rows) return await_previous_kernel();
  const int first_weight_row = warp_index() / 2 * WIDTH + 32 * blockIdx.x + warp_index() % 2 * TILE_ROWS;
  ColumnGains& gains = *reinterpret_cast<ColumnGains*>(shared_memory);
  float* gates = reinterpret_cast<float*>(&gains + 1);
  u8* staged = reinterpret_cast<u8*>(gates + Rows * GATES_STRIDE);
  // Each of the later warps looks after the gains and the usual gates of one stream.
  const int own_stream = warp_index() - STREAMS, in_row = own_stream * WIDTH + 32 * blockIdx.x + lane_index();
  const auto load = [&](const float* from) { return from && own_stream >= 0 ? __ldcg(from + in_row) : 0.0f; };
  with_format(args.up.type, [&](auto format) {
    using Format = decltype(format);
    const float gain = load(args.streams.gain), usual = load(args.usual_gates);
    const float next_gain = load(args.prediction.gain), next_usual = load(args.prediction.usual_gates);
    const TileWeights<Format, RANK, !Large> weights(
        args.up.tiles + first_weight_row / TILE_ROWS * tile_bytes<Format>(RANK), RANK);
    if (own_stream >= 0) {
      gains.own[own_stream][lane_index()] = gain;
      gains.next[own_stream][lane_index()] = next_gain * (next_usual + 0.5f);
    }
    await_previous_kernel();
    int first = blockIdx.y * Rows;
#pragma unroll 1
    do {
      const int count = min(Rows, rows - first), own_row = threadIdx.x / 8;
      stage_low<Format, Large>(args, first, count, staged);
      if (const int ahead = first + gridDim.y * Rows + own_row;
          Large && own_row < Rows && ahead < rows && threadIdx.x % 8 < STREAMS) {
        prefetch_stream(args.streams, source_row(args.streams, batch, ahead), threadIdx.x % 8,
                        32 * blockIdx.x);
      }
      GatedColumns columns;
      if (own_row < count) {
        columns.load(args, batch, first + own_row);
        columns.write_and_norm(args.streams, first + own_row);
      }
      if (Large) finish_copies();
      __syncthreads();
      float sums[Rows / 8][4] = {};
      weights.add_to(sums, staged, count);
#pragma unroll
      for (int i = 0; i < Rows / 2; i++) {
        const int row = i / 4 * 8 + input_row_of(i), index = weight_row_of(i % 4);
        gates[row * GATES_STRIDE + warp_index() * TILE_ROWS + index] =
            activation(finished(args.up, first_weight_row + index, sums[i / 4][i % 4]), false);
      }
      __syncthreads();
      if (args.usual_gates && first == 0 && own_stream >= 0)
        args.usual_gates[in_row] = running_mean(usual, gates[32 * own_stream + lane_index()] - 0.5f);
      if (own_row < count) columns.finish(args, first + own_row, gates + own_row * GATES_STRIDE, gains);
      first += gridDim.y * Rows;
    } while (Large && first < rows);
  });
}

// One more block in each line of the grid stores the shares.
KERNEL(UP_THREADS, 512 / UP_THREADS) up_small(const GatedReadArgs args, const Batch* batch) {
  if (blockIdx.x < WIDTH / 32) return multiply_up<SMALL_BATCH_ROWS, false>(args, batch);
  await_previous_kernel();
  const int row = blockIdx.y * SMALL_BATCH_ROWS + threadIdx.x / STREAMS;
  if (threadIdx.x < SMALL_BATCH_ROWS * STREAMS && row < batch->rows)
    store_share(args, row, threadIdx.x % STREAMS);
}

KERNEL(UP_THREADS, 512 / UP_THREADS) up_large(const GatedReadArgs args, const Batch* batch) {
  multiply_up<UP_ROWS, true>(args, batch);
}
