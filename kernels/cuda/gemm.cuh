// A block multiplies eight tiles by up to GEMM_ROWS rows. Each warp takes a tile, and reads it straight from
// memory. The input rows pass through shared memory, a span at a time.
#pragma once

#include "kernels/cuda/job.cuh"

constexpr int ROW_COPIERS = 4;  // threads that fetch one input row
static_assert(BFLOAT_STRIDE <= 2 * INPUT_STRIDE && ROW_COPIERS * GEMM_ROWS <= 32 * GEMM_TILES);

using GemmSums = float[GEMM_ROWS / 8][4];

// totals[batch] += one span. A group's batches are independent, and hide each other's latency.
template <class Format, int Batches, class RowAt>
INLINE void gemm_span(const u8* span, int width, RowAt row_at, GemmSums& totals) {
  const auto inputs = [&](int batch) { return LaneInputs([&](int i) { return row_at(8 * batch + i); }); };
  float sums[Batches][4] = {};
  if constexpr (Format::quantized) {
    each_group<Format>(span, width, [&](const GroupWeights<Format>& weights) {
#pragma unroll
      for (int batch = 0; batch < Batches; batch++) weights.add_to(sums[batch], inputs(batch));
    });
  } else if constexpr (ON_TENSOR_CORES<Format>) {
#pragma unroll 16
    for (int column = 0; column < width; column += 16) {
      const BfloatWeights weights(span, column);
#pragma unroll
      for (int batch = 0; batch < Batches; batch++) {
        weights.add_to(sums[batch], reinterpret_cast<const uint2*>(
                                        inputs(batch).for_codes)[column / 4 + lane_index() % 4]);
      }
    }
  } else {
#pragma unroll
    for (int batch = 0; batch < Batches; batch++)
      add_float_span<Format>(span, inputs(batch), width, sums[batch]);
  }
#pragma unroll
  for (int i = 0; i < 4 * Batches; i++) totals[i / 4][i % 4] += sums[i / 4][i % 4];
}

// Some threads share out the pieces of up to MostBytes. As a loop, this would hold up every span.
template <int MostBytes, int PieceBytes, int Threads, class Action>
INLINE void each_piece(int thread, int bytes, Action action) {
#pragma unroll
  for (int start = 0; start < MostBytes; start += Threads * PieceBytes) {
    if (thread * PieceBytes < bytes - start) action(start + thread * PieceBytes);
  }
}

// The block rounds a span of its input rows into shared memory.
INLINE void stage_bfloats(const u8* const* sources, int column, int width) {
  constexpr int row_threads = SPAN / 4, step = 32 * GEMM_TILES / row_threads;
  const int first = threadIdx.x / row_threads, offset = 4 * (threadIdx.x % row_threads);
  if (offset >= width) return;
  float4 values[GEMM_ROWS / step];
#pragma unroll
  for (int i = 0; i < GEMM_ROWS / step; i++)
    values[i] = load4(reinterpret_cast<const float*>(sources[first + i * step]) + column + offset);
#pragma unroll
  for (int i = 0; i < GEMM_ROWS / step; i++) {
    u8* row = reinterpret_cast<u8*>(shared_memory) + (first + i * step) * BFLOAT_STRIDE;
    *reinterpret_cast<uint2*>(row + 2 * offset) = to_bfloats(values[i]);
  }
}

// `gap` is the bytes of another matrix that lie after every two tiles.
template <class Format>
INLINE void gemm(const Job& job, int strip, int gap = 0) {
  __shared__ const u8* sources[GEMM_ROWS];
  if (threadIdx.x < GEMM_ROWS) sources[threadIdx.x] = job.input<Format>(min(int(threadIdx.x), job.count - 1));
  __syncthreads();
  const int tile = strip * GEMM_TILES + warp_index();
  const bool has_tile = tile * TILE_ROWS < job.matrix.rows;
  const u8* weights = job.matrix.tiles + tile * tile_bytes<Format>(job.columns) + tile / 2 * gap;
  // Quantized rows have two buffers, one in use and one on its way.
  const auto staged = [](int column, int i) {
    const int offset =
        Format::quantized ? (column / SPAN % 2 * GEMM_ROWS + i) * INPUT_STRIDE : i * BFLOAT_STRIDE;
    return reinterpret_cast<u8*>(shared_memory) + offset;
  };
  const auto ask_for = [&](int column) {
    const int width = min(SPAN, job.columns - column), row = threadIdx.x / ROW_COPIERS;
    if (has_tile) {
      each_piece<tile_bytes<Format>(SPAN), 128, 32>(lane_index(), tile_bytes<Format>(width), [&](int offset) {
        prefetch_line(weights + tile_bytes<Format>(column) + offset);
      });
    }
    if (row >= job.count) return;
    const u8* source = sources[row] + operand_bytes<Format>(column);
    each_piece<operand_bytes<Format>(SPAN), Format::quantized ? 16 : 128, ROW_COPIERS>(
        threadIdx.x % ROW_COPIERS, operand_bytes<Format>(width), [&](int offset) {
          if constexpr (Format::quantized) {
            start_copy(staged(column, row) + offset, source + offset);
          } else {
            prefetch_line(source + offset);
          }
        });
  };

  GemmSums totals = {};
  ask_for(0);
#pragma unroll 1
  for (int column = 0; column < job.columns; column += SPAN) {
    const int width = min(SPAN, job.columns - column);
    finish_copies();
    __syncthreads();
    if (column + SPAN < job.columns) ask_for(column + SPAN);
    if constexpr (ON_TENSOR_CORES<Format>) {
      stage_bfloats(sources, column, width);
      __syncthreads();
    }
    if (!has_tile) continue;
    const auto row_at = [&](int i) -> const u8* {
      return Format::quantized || ON_TENSOR_CORES<Format> ? staged(column, i)
                                                          : sources[i] + operand_bytes<Format>(column);
    };
    const u8* span = weights + tile_bytes<Format>(column);
    // Only an expert often has few rows.
    if (job.entries && job.count <= 8) {
      gemm_span<Format, 1>(span, width, row_at, totals);
    } else if (job.entries && job.count <= 24) {
      gemm_span<Format, 3>(span, width, row_at, totals);
    } else {
      gemm_span<Format, GEMM_ROWS / 8>(span, width, row_at, totals);
    }
  }
#pragma unroll
  for (int i = 0; i < GEMM_ROWS / 4; i++) {
    const int row = 8 * (i / 2) + 2 * (lane_index() % 4) + i % 2;
    job.write_pair(row, tile * TILE_ROWS + lane_index() / 4 * 2, totals[i / 2][i % 2],
                   totals[i / 2][i % 2 + 2]);
  }
}
