// A block multiplies one tile by up to 8 rows. Each warp takes spans, whose sums are then added in order.
#pragma once

#include "kernels/cuda/job.cuh"

template <class Format>
constexpr int SPAN_BYTES = SPAN / Format::block_weights * Format::block_bytes * TILE_ROWS;

// A warp's shared memory holds the weights, and then the input rows.
template <class Format>
INLINE void gemm_small_span(const Job& job, const u8* tile, int column, u8* shared, float (&sums)[4]) {
  const int width = min(SPAN, job.columns - column), start = operand_bytes<Format>(column);
  const u8* span = tile + tile_bytes<Format>(column);
  if constexpr (Format::quantized) {
    u8* staged = shared + SPAN_BYTES<Format>;
    stage<SPAN_BYTES<Format>>(shared, span, tile_bytes<Format>(width));
    for (int i = 0; i < job.count; i++) {
      stage<INPUT_STRIDE>(staged + i * INPUT_STRIDE, job.input<Format>(i) + start,
                          operand_bytes<Format>(width));
    }
    finish_copies();
    __syncwarp();
    const LaneInputs inputs([&](int i) { return staged + min(i, job.count - 1) * INPUT_STRIDE; });
    each_group<Format>(shared, width,
                       [&](const GroupWeights<Format>& weights) { weights.add_to(sums, inputs); });
    __syncwarp();
  } else {
    const LaneInputs inputs([&](int i) { return job.input<Format>(min(i, job.count - 1)) + start; });
    add_float_span<Format>(span, inputs, width, sums);
  }
}

// Shared memory: [spans][input rows][16] floats, then each warp's own.
template <class Format>
INLINE void gemm_small(const Job& job, int tile) {
  const int spans = divide_up(job.columns, SPAN);
  float* span_sums = reinterpret_cast<float*>(shared_memory);
  u8* shared = reinterpret_cast<u8*>(span_sums + spans * job.count * TILE_ROWS);
  shared += warp_index() * (SPAN_BYTES<Format> + job.count * INPUT_STRIDE);
  for (int span = warp_index(); span < spans; span += blockDim.x / 32) {
    float sums[4] = {};
    gemm_small_span<Format>(job, job.matrix.tiles + tile * tile_bytes<Format>(job.columns), span * SPAN,
                            shared, sums);
    job.keep_span(span_sums, span, sums);
  }
  job.add_spans(span_sums, tile);
}
