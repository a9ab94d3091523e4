// A block multiplies some input rows by a part of a tiled matrix, in the trunk or in an expert.
// The narrow and the wide product share their arithmetic, and differ in how warps divide the work.
#pragma once

#include "kernels/cuda/tile_product.cuh"

// sizing.py sizes shared memory by these.
constexpr int WIDE_ROWS = 48, WIDE_TILES = 8;
constexpr int INPUT_STRIDE =
    400;  // a span of one quantized input row, padded so that eight rows share no bank

extern __shared__ uint4 shared_memory[];

// Some input rows times one matrix.
struct Job {
  Matrix matrix;
  int columns;
  const int*
      entries;  // optional: row i reads operand entries[i] / entries_per_operand and writes row entries[i]
  int entries_per_operand;
  int first;
  int count;
  float scale;
  bool accumulate;

  INLINE i64 out_row(int i) const { return entries ? entries[first + i] : first + i; }

  template <class Format>
  INLINE const u8* input(int i) const {
    const i64 row = entries ? entries[first + i] / entries_per_operand : first + i;
    return matrix.operand + row * operand_bytes<Format>(columns);
  }

  INLINE void write(int i, int weight_row, float product) const {
    if (i >= count || weight_row >= matrix.rows) return;
    float& out = matrix.out[out_row(i) * matrix.rows + weight_row];
    out = fused(product, scale, accumulate ? out : 0.0f);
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

template <class Format>
constexpr int SPAN_BYTES = SPAN / Format::block_weights* Format::block_bytes* TILE_ROWS;

// A warp's share of narrow_product. Its shared memory holds the weights, and then the input rows.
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
    each_group<Format>(width, [&](int group) {
      GroupWeights<Format> weights;
      weights.unpack(shared, group);
      weights.add_to(sums, inputs, group);
    });
    __syncwarp();
  } else if constexpr (ON_TENSOR_CORES<Format>) {
    const u8* input = job.input<Format>(min(lane_index() / 4, job.count - 1)) + start;
#pragma unroll 4
    for (int i = 0; i < width; i += 16) BfloatWeights(span, i).add_to(sums, input, i);
  } else {
    const LaneInputs inputs([&](int i) { return job.input<Format>(min(i, job.count - 1)) + start; });
    add_float_span<Format>(span, inputs, width, sums);
  }
}

// One tile and up to 8 rows. Each warp takes spans, whose sums are then added in order.
// Shared memory: [spans][input rows][16] floats, then each warp's own.
template <class Format>
INLINE void narrow_product(const Job& job, int tile) {
  const int warps = blockDim.x / 32, spans = divide_up(job.columns, SPAN);
  float* span_sums = reinterpret_cast<float*>(shared_memory);
  u8* shared = reinterpret_cast<u8*>(span_sums + spans * job.count * TILE_ROWS);
  shared += warp_index() * (SPAN_BYTES<Format> + job.count * INPUT_STRIDE);

  for (int span = warp_index(); span < spans; span += warps) {
    float sums[4] = {};
    narrow_span<Format>(job, job.matrix.tiles + tile * tile_bytes<Format>(job.columns), span * SPAN, shared,
                        sums);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = 2 * (lane_index() % 4) + i % 2;
      if (row < job.count)
        span_sums[(span * job.count + row) * TILE_ROWS + lane_index() / 4 * 2 + i / 2] = sums[i];
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < job.count * TILE_ROWS; index += blockDim.x) {
    float total = 0;
    for (int span = 0; span < spans; span++) total += span_sums[span * job.count * TILE_ROWS + index];
    job.write(index / TILE_ROWS, tile * TILE_ROWS + index % TILE_ROWS, total);
  }
}

// A warp's share of wide_product: totals[batch] += one span, with row_at(i) the start of input row i's part.
template <class Format, class RowAt>
INLINE void wide_span(const u8* span, int width, int rows, RowAt row_at, float (&totals)[WIDE_ROWS / 8][4]) {
  const auto each_batch = [&](auto add_span) {
#pragma unroll
    for (int batch = 0; batch < WIDE_ROWS / 8; batch++) {
      if (8 * batch >= rows) break;
      float sums[4] = {};
      add_span(LaneInputs([&](int i) { return row_at(8 * batch + i); }), sums);
#pragma unroll
      for (int i = 0; i < 4; i++) totals[batch][i] += sums[i];
    }
  };
  if constexpr (Format::quantized) {
    GroupWeights<Format> weights[SPAN_GROUPS<Format>];
    each_group<Format>(width, [&](int group) { weights[group].unpack(span, group); });
    each_batch([&](const LaneInputs& inputs, float(&sums)[4]) {
      each_group<Format>(width, [&](int group) { weights[group].add_to(sums, inputs, group); });
    });
  } else if constexpr (ON_TENSOR_CORES<Format>) {
    float sums[WIDE_ROWS / 8][4] = {};
#pragma unroll 2
    for (int i = 0; i < width; i += 16) {
      const BfloatWeights weights(span, i);
#pragma unroll
      for (int batch = 0; batch < WIDE_ROWS / 8; batch++)
        weights.add_to(sums[batch], row_at(8 * batch + lane_index() / 4), i);
    }
#pragma unroll
    for (int i = 0; i < WIDE_ROWS / 2; i++) totals[i / 4][i % 4] += sums[i / 4][i % 4];
  } else {
    each_batch([&](const LaneInputs& inputs, float(&sums)[4]) {
      add_float_span<Format>(span, inputs, width, sums);
    });
  }
}

// Eight tiles and up to WIDE_ROWS rows. Each warp takes a tile, and reads it straight from memory.
// Shared memory: two spans of the input rows, one in use and one on its way.
template <class Format>
INLINE void wide_product(const Job& job, int strip) {
  __shared__ const u8* sources[WIDE_ROWS];
  if (threadIdx.x < WIDE_ROWS) sources[threadIdx.x] = job.input<Format>(min(int(threadIdx.x), job.count - 1));
  __syncthreads();
  const int tile = strip * WIDE_TILES + warp_index(), last_tile = divide_up(job.matrix.rows, TILE_ROWS) - 1;
  const u8* weights = job.matrix.tiles + min(tile, last_tile) * tile_bytes<Format>(job.columns);
  const auto staged = [](int column, int i) {
    return reinterpret_cast<u8*>(shared_memory) + (column / SPAN % 2 * WIDE_ROWS + i) * INPUT_STRIDE;
  };
  const auto ask_for = [&](int column) {
    const int width = min(SPAN, job.columns - column);
    prefetch(weights + tile_bytes<Format>(column), tile_bytes<Format>(width), lane_index(), 32);
    for (int i = warp_index(); Format::quantized && i < job.count; i += WIDE_TILES) {
      stage<INPUT_STRIDE>(staged(column, i), sources[i] + operand_bytes<Format>(column),
                          operand_bytes<Format>(width));
    }
  };

  float totals[WIDE_ROWS / 8][4] = {};
  ask_for(0);
#pragma unroll 1
  for (int column = 0; column < job.columns; column += SPAN) {
    finish_copies();
    __syncthreads();
    if (column + SPAN < job.columns) ask_for(column + SPAN);
    const auto row_at = [&](int i) -> const u8* {
      return Format::quantized ? staged(column, i) : sources[i] + operand_bytes<Format>(column);
    };
    wide_span<Format>(weights + tile_bytes<Format>(column), min(SPAN, job.columns - column), job.count,
                      row_at, totals);
  }
#pragma unroll
  for (int i = 0; i < WIDE_ROWS / 2; i++) {
    const int row = 8 * (i / 4) + 2 * (lane_index() % 4) + i % 2;
    job.write(row, tile * TILE_ROWS + lane_index() / 4 * 2 + i % 4 / 2, totals[i / 4][i % 4]);
  }
}
