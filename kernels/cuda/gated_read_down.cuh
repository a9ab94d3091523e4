// The first step of gated_read.cu: each stream's products with `down` and `inject`, and its norm's factor.
#pragma once

#include "kernels/cuda/gated_read.cuh"

constexpr int SPANS = (WIDTH + SPAN - 1) / SPAN, DOWN_TILES = RANK / TILE_ROWS;

INLINE int width_of(int span) { return WIDTH % SPAN ? min(SPAN, WIDTH - span * SPAN) : SPAN; }

INLINE float norm_factor(const GatedReadArgs& args, float squares) {
  return rsqrtf(squares * (1.0f / WIDTH) + args.streams.epsilon);
}

// The block's stream is blockIdx.y.
template <class Format>
INLINE const u8* down_span(const Matrix& matrix, int tile, int span) {
  return matrix.tiles + tile * tile_bytes<Format>(STREAMS * WIDTH) +
         tile_bytes<Format>(blockIdx.y * WIDTH + span * SPAN);
}

// A warp stages a span of the block's stream, times its gains.
struct SpanStager {
  const StreamsArgs& args;
  int span;
  float4 gains[2];

  INLINE int column(int half) const { return 128 * half + 4 * lane_index(); }
  INLINE int in_stream(int half) const { return span * SPAN + min(column(half), width_of(span) - 4); }

  INLINE SpanStager(const StreamsArgs& args, int span) : args(args), span(span) {
#pragma unroll
    for (int half = 0; half < 2; half++)
      gains[half] = load4(args.gain + blockIdx.y * WIDTH + in_stream(half));
  }

  // Rows at a time, so that their loads are in flight together. Row i is the batch's row first + i * step.
  // Calls done(i, its sum of squares).
  template <class Format, int Rows, class Done>
  INLINE void stage(const Batch* batch, int first, int step, int end, u8* target, Done done) const {
    StreamWrite<2> writes[Rows];
#pragma unroll
    for (int i = 0; i < Rows; i++) {
      writes[i].load(args, source_row(args, batch, min(first + i * step, end - 1)), blockIdx.y,
                     [&](int half) { return in_stream(half); });
    }
#pragma unroll
    for (int i = 0; i < Rows; i++) {
      if (first + i * step >= end) break;
      float squares = 0;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        if (column(half) >= width_of(span)) continue;
        const float4 x = writes[i].result(args, half);
        squares = add_products(x, x, squares);
        Staged<Format, SPAN>::store(target + i * step * Staged<Format, SPAN>::stride, column(half),
                                    x * gains[half]);
      }
      done(i, warp_sum(squares));
    }
  }
};

// A block takes one tile of one stream, and each warp a span. Shared memory: SpanSums, then each warp's
// staged rows. Grid: [tiles][streams][batches of rows].
template <int Together>
INLINE void down_by_span(const GatedReadArgs& args, const Batch* batch, int batch_rows) {
  using SpanSums = float[SPANS][SMALL_BATCH_ROWS][TILE_ROWS + 1];  // the last is the sum of squares
  SpanSums& span_sums = *reinterpret_cast<SpanSums*>(shared_memory);
  release_next_kernel();  // `up` reads only constants before its wait, and so gets longer to load them
  const bool injects = blockIdx.x == DOWN_TILES;
  const int first = blockIdx.z * batch_rows;
  const int count = min(batch_rows, rows_of(batch, args.streams.outputs_only) - first);
  if (count <= 0) return await_previous_kernel();
  const Matrix matrix = injects ? args.inject : args.down;
  with_format(matrix.type, [&](auto format) {
    using Format = decltype(format);
    constexpr int stride = Staged<Format, SPAN>::stride;
    u8* staged = reinterpret_cast<u8*>(&span_sums + 1) + warp_index() * batch_rows * stride;
#pragma unroll 1
    for (int span = warp_index(); span < SPANS; span += DOWN_WARPS) {
      const SpanStager stager(args.streams, span);
      const TileWeights<Format, SPAN, true> weights(down_span<Format>(matrix, injects ? 0 : blockIdx.x, span),
                                                    width_of(span));
      if (span < DOWN_WARPS) await_previous_kernel();
#pragma unroll 1
      for (int row = 0; row < count; row += Together) {
        stager.stage<Format, Together>(batch, first + row, 1, first + count, staged + row * stride,
                                       [&](int i, float sum) { span_sums[span][row + i][TILE_ROWS] = sum; });
      }
      __syncwarp();
      float sums[1][4] = {};
      weights.add_to(sums, staged, count);
#pragma unroll
      for (int i = 0; i < 4; i++) span_sums[span][input_row_of(i)][weight_row_of(i)] = sums[0][i];
      __syncwarp();
    }
  });
  __syncthreads();
  for (int i = threadIdx.x; i < count * (TILE_ROWS + 1); i += blockDim.x) {
    const int row = i / (TILE_ROWS + 1), index = i % (TILE_ROWS + 1);
    float total = 0, *partials = partials_of(args, first + row, blockIdx.y);
#pragma unroll
    for (int span = 0; span < SPANS; span++) total += span_sums[span][row][index];
    if (index < TILE_ROWS) {
      partials[blockIdx.x * TILE_ROWS + index] = total;
    } else if (blockIdx.x == 0) {
      partials[FACTOR] = norm_factor(args, total);
    }
  }
}

KERNEL(32 * DOWN_WARPS, 2) down_row(const GatedReadArgs args, const Batch* batch, int) {
  down_by_span<1>(args, batch, 1);
}

KERNEL(32 * DOWN_WARPS) down_small(const GatedReadArgs args, const Batch* batch, int batch_rows) {
  down_by_span<4>(args, batch, batch_rows);
}

// Each warp takes a tile of one stream, and `inject` counts as tile number `inject_tile`.
// Grid: [tiles / GATE_DOWN_TILES][streams][rows / GATE_DOWN_ROWS].
KERNEL(32 * GATE_DOWN_TILES, 2) down_large(const GatedReadArgs args, const Batch* batch, int inject_tile) {
  constexpr int batches = GATE_DOWN_ROWS / 8, together = 2;
  __shared__ float squares[GATE_DOWN_ROWS];
  await_previous_kernel();
  const int first = blockIdx.z * GATE_DOWN_ROWS, tile = blockIdx.x * GATE_DOWN_TILES + warp_index();
  const int count = min(GATE_DOWN_ROWS, rows_of(batch, args.streams.outputs_only) - first);
  if (count <= 0) return;
  const bool injects = tile == inject_tile && args.inject.rows, has_tile = tile < DOWN_TILES || injects;
  if (threadIdx.x < GATE_DOWN_ROWS) squares[threadIdx.x] = 0;
  u8* staged = reinterpret_cast<u8*>(shared_memory);
  float totals[batches][4] = {};
  with_format(
      blockIdx.x * GATE_DOWN_TILES < DOWN_TILES ? args.down.type : args.inject.type, [&](auto format) {
        using Format = decltype(format);
#pragma unroll 1
        for (int span = 0; span < SPANS; span++) {
          const SpanStager stager(args.streams, span);
          if (span + 1 < SPANS && blockIdx.x == 0) {
            for (int i = threadIdx.x; i < count * (SPAN / 32); i += blockDim.x) {
              prefetch_stream(args.streams, source_row(args.streams, batch, first + i / 8), blockIdx.y,
                              min((span + 1) * SPAN + i % 8 * 32, WIDTH - 32));
            }
          }
          const u8* start =
              injects ? down_span<Format>(args.inject, 0, span) : down_span<Format>(args.down, tile, span);
          if (has_tile && blockIdx.z == 0)
            prefetch(start, tile_bytes<Format>(width_of(span)), lane_index(), 32);
          __syncthreads();
#pragma unroll 1
          for (int row = warp_index(); row < count; row += together * GATE_DOWN_TILES) {
            stager.stage<Format, together>(batch, first + row, GATE_DOWN_TILES, first + count,
                                           staged + row * Staged<Format, SPAN>::stride,
                                           [&](int i, float sum) {
                                             if (lane_index() == 0) squares[row + i * GATE_DOWN_TILES] += sum;
                                           });
          }
          __syncthreads();
          if (!has_tile) continue;
          float sums[batches][4] = {};
          TileWeights<Format, SPAN, false, false>(start, width_of(span)).add_to(sums, staged);
#pragma unroll
          for (int i = 0; i < 4 * batches; i++) totals[i / 4][i % 4] += sums[i / 4][i % 4];
        }
      });
  if (blockIdx.x == 0 && threadIdx.x < count)
    partials_of(args, first + threadIdx.x, blockIdx.y)[FACTOR] = norm_factor(args, squares[threadIdx.x]);
#pragma unroll
  for (int i = 0; i < 2 * batches; i++) {
    const int row = 8 * (i / 2) + input_row_of(i), index = (injects ? DOWN_TILES : tile) * TILE_ROWS;
    if (has_tile && row < count) {
      *reinterpret_cast<float2*>(partials_of(args, first + row, blockIdx.y) + index + weight_row_of(0)) = {
          totals[i / 2][i % 2], totals[i / 2][i % 2 + 2]};
    }
  }
}
