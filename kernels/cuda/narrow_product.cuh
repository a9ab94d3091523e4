// A block multiplies one tile by up to 8 rows. Each warp takes spans, whose sums are then added in order.
#pragma once

#include "kernels/cuda/job.cuh"

template <class Format>
constexpr int SPAN_BYTES = SPAN / Format::block_weights* Format::block_bytes* TILE_ROWS;

// A warp's shared memory holds the weights, and then the input rows.
template <class Format>
INLINE void narrow_span(const Job& job, const u8* tile, int column, u8* shared, float (&sums)[4]) {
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
    if constexpr (ON_TENSOR_CORES<Format>) {
      const float* input = reinterpret_cast<const float*>(inputs.for_codes) + 4 * (lane_index() % 4);
#pragma unroll 4
      for (int i = 0; i < width; i += 16) BfloatWeights(span, i).add_to(sums, to_bfloats(load4(input + i)));
    } else {
      add_float_span<Format>(span, inputs, width, sums);
    }
  }
}

// A matrix with few tiles and long rows would leave most of the card idle, so gridDim.z blocks share each
// tile. Their sums meet here, and the last block to arrive adds them.
struct SharedTiles {
  static constexpr int MOST_TILES = 64, MOST_SPANS = 64;  // as in sizing.py
  u32 arrivals[MOST_TILES];
  float span_sums[MOST_TILES][MOST_SPANS * NARROW_ROWS * TILE_ROWS];

  INLINE bool is_last() {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) last = atomicInc(arrivals + blockIdx.x, gridDim.z - 1) == gridDim.z - 1;
    __syncthreads();
    return last;
  }
};

// Shared memory: [spans][input rows][16] floats, then each warp's own.
template <class Format>
INLINE void narrow_product(const Job& job, int tile, SharedTiles* meeting) {
  const int warps = blockDim.x / 32, spans = divide_up(job.columns, SPAN),
            span_floats = job.count * TILE_ROWS;
  float* span_sums = reinterpret_cast<float*>(shared_memory);
  u8* shared = reinterpret_cast<u8*>(span_sums + spans * span_floats);
  shared += warp_index() * (SPAN_BYTES<Format> + job.count * INPUT_STRIDE);
  float* target = gridDim.z > 1 ? meeting->span_sums[blockIdx.x] : span_sums;

  for (int span = blockIdx.z * warps + warp_index(); span < spans; span += gridDim.z * warps) {
    float sums[4] = {};
    narrow_span<Format>(job, job.matrix.tiles + tile * tile_bytes<Format>(job.columns), span * SPAN, shared,
                        sums);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = 2 * (lane_index() % 4) + i % 2;
      if (row < job.count)
        target[span * span_floats + row * TILE_ROWS + lane_index() / 4 * 2 + i / 2] = sums[i];
    }
  }
  if (gridDim.z > 1) {
    if (!meeting->is_last()) return;
#pragma unroll 4
    for (int i = 4 * threadIdx.x; i < spans * span_floats; i += 4 * blockDim.x) {
      store4(span_sums + i, __ldcg(reinterpret_cast<const float4*>(target + i)));
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < span_floats; index += blockDim.x) {
    float total = 0;
    for (int span = 0; span < spans; span++) total += span_sums[span * span_floats + index];
    job.write(index / TILE_ROWS, tile * TILE_ROWS + index % TILE_ROWS, total);
  }
}
