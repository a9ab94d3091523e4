// A block multiplies one tile of the trunk's BF16 weights by up to 8 rows. Each warp takes spans, and holds
// its first in registers while the kernel before it still runs.
#pragma once

#include "kernels/cuda/job.cuh"

// A matrix with few tiles and long rows would leave most of the GPU idle, so gridDim.z blocks share each
// tile. Their sums meet here, and the last block to arrive adds them.
struct SharedTiles : SharedTileSums {
  INLINE bool is_last() {
    __shared__ bool last;
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();  // after the barrier, so it covers the whole block's writes
      last = atomicInc(arrivals + blockIdx.x, gridDim.z - 1) == gridDim.z - 1;
    }
    __syncthreads();
    return last;
  }
};

struct HeldBfloats {
  BfloatWeights weights[SPAN / 16];

  INLINE HeldBfloats(const u8* span, int width) {
#pragma unroll
    for (int i = 0; i < SPAN / 16; i++) {
      const int column = (16 * i < width ? 16 * i : 0) + 4 * (lane_index() % 4);
      const u32* words =
          reinterpret_cast<const u32*>(span + int(tile_bytes<BF16>(column))) + lane_index() / 4;
      const auto load = [&](int next) { return load_weights(words + next * TILE_ROWS / 2); };
      weights[i] = BfloatWeights(uint4{load(0), load(1), load(2), load(3)});
    }
  }

  // `staged` is the warp's own shared memory. Columns past the width are zeros there.
  INLINE void multiply(const Job& job, int column, int width, u8* staged, float (&sums)[4]) const {
    const bool inside = 8 * lane_index() < width;
#pragma unroll 2
    for (int row = 0; row < job.count; row++) {
      const float* input = reinterpret_cast<const float*>(job.input<BF16>(row)) + column + 8 * lane_index();
      const uint2 low = to_bfloats(inside ? load4(input) : float4{}),
                  high = to_bfloats(inside ? load4(input + 4) : float4{});
      reinterpret_cast<uint4*>(staged + row * BFLOAT_STRIDE)[lane_index()] = {low.x, low.y, high.x, high.y};
    }
    __syncwarp();
    const uint2* inputs =
        reinterpret_cast<const uint2*>(staged + min(lane_index() / 4, job.count - 1) * BFLOAT_STRIDE);
#pragma unroll
    for (int i = 0; i < SPAN / 16; i++) weights[i].add_to(sums, inputs[4 * i + lane_index() % 4]);
    __syncwarp();
  }
};

// await_inputs() returns the job's count. Shared memory: [spans][input rows][16] floats, then each warp's
// own.
template <class Await>
INLINE void bfloat_product(Job job, int tile, SharedTiles* meeting, Await await_inputs) {
  const int warps = blockDim.x / 32, spans = divide_up(job.columns, SPAN);
  float* span_sums = reinterpret_cast<float*>(shared_memory);
  float* target = gridDim.z > 1 ? meeting->span_sums[blockIdx.x] : span_sums;
#pragma unroll 1
  for (int first = 0; first < spans; first += gridDim.z * warps) {
    const int span = first + blockIdx.z * warps + warp_index(), column = min(span, spans - 1) * SPAN;
    const int width = min(SPAN, job.columns - column);
    const u8* start = job.matrix.tiles + tile * tile_bytes<BF16>(job.columns) + tile_bytes<BF16>(column);
    const HeldBfloats held(start, width);
    if (first == 0) job.count = await_inputs();
    if (job.count <= 0) return;
    if (span >= spans) break;
    float sums[4] = {};
    if constexpr (ON_TENSOR_CORES<TensorBF16>) {
      u8* staged = reinterpret_cast<u8*>(span_sums + spans * job.count * TILE_ROWS);
      held.multiply(job, column, width, staged + warp_index() * job.count * BFLOAT_STRIDE, sums);
    } else {
      const LaneInputs inputs(
          [&](int i) { return job.input<BF16>(min(i, job.count - 1)) + operand_bytes<BF16>(column); });
      add_float_span<BF16>(start, inputs, width, sums);
    }
    job.keep_span(target, span, sums);
  }
  if (gridDim.z > 1) {
    if (!meeting->is_last()) return;
#pragma unroll 2
    for (int i = 4 * threadIdx.x; i < spans * job.count * TILE_ROWS; i += 4 * blockDim.x) {
      store4(span_sums + i, __ldcg(reinterpret_cast<const float4*>(target + i)));
    }
  }
  job.add_spans(span_sums, tile);
}
