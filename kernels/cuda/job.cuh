// Some input rows times one matrix, in the trunk or in an expert.
// EPILOGUE is set at compile time: whether any matrix has one. Without, no registers are spent on it.
#pragma once

#include "kernels/cuda/mma_tile.cuh"

struct Job {
  Matrix matrix;
  int columns;
  const int* entries;  // optional: row i reads operand entries[i] / per_operand and writes row entries[i]
  int per_operand;
  int first;
  int count;
  float scale;
  bool accumulate;
  int heads = 1, head = 0;  // an input row has `columns` for each head, and this job reads one

  template <class Format>
  INLINE const u8* input(int i) const {
    const i64 row = entries ? entries[first + i] / per_operand : first + i;
    return matrix.operand + (row * heads + head) * operand_bytes<Format>(columns);
  }

  INLINE float* out(int i) const {
    return matrix.out + i64(entries ? entries[first + i] : first + i) * matrix.rows;
  }

  INLINE float finished(int weight_row, float product) const {
    return EPILOGUE ? finish_product(matrix.epilogue, weight_row, product) : product;
  }

  INLINE void write(int i, int weight_row, float product) const {
    if (i >= count || weight_row >= matrix.rows) return;
    float& target = out(i)[weight_row];
    target = fused(finished(weight_row, product), scale, accumulate ? target : 0.0f);
  }

  // A warp keeps the sums of one span in span_sums, [spans][count][16].
  INLINE void keep_span(float* span_sums, int span, const float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = 2 * (lane_index() % 4) + i % 2;
      if (row < count) span_sums[(span * count + row) * TILE_ROWS + lane_index() / 4 * 2 + i / 2] = sums[i];
    }
  }

  // The block adds those in order, and writes a tile's results.
  INLINE void add_spans(const float* span_sums, int tile) const {
    __syncthreads();
    for (int index = threadIdx.x; index < count * TILE_ROWS; index += blockDim.x) {
      float total = 0;
#pragma unroll 4
      for (int span = 0; span < divide_up(columns, SPAN); span++)
        total += span_sums[span * count * TILE_ROWS + index];
      write(index / TILE_ROWS, tile * TILE_ROWS + index % TILE_ROWS, total);
    }
  }
};

// The warp starts to copy up to MaxBytes into shared memory.
template <int MaxBytes>
INLINE void stage(u8* target, const u8* source, int bytes) {
#pragma unroll
  for (int start = 0; start < MaxBytes; start += 512) {
    const int offset = start + 16 * lane_index();
    if (offset < bytes) start_copy(target + offset, source + offset);
  }
}
