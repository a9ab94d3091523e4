// The op of gated_read.h, in two steps. STREAMS, WIDTH, RANK, DOWN_WARPS, UP_ROWS and EPILOGUE (whether
// any matrix has one) are set at compile time.
//   down  multiplies each stream by its part of `down` and `inject`. The norm's factor is applied afterwards,
//         so that no product waits for a sum of squares.
//   up    adds the streams' products, multiplies them by `up`, and gates the streams. Both steps apply the
//         pending write, but only this one stores it, as here no two blocks read the same columns.
// Small and large batches add the same numbers in the same order.
#include "kernels/cuda/mma_tile.cuh"
#include "kernels/cuda/stream_write.cuh"
#include "kernels/ops/gated_read.h"

constexpr int SPANS = (WIDTH + SPAN - 1) / SPAN, DOWN_TILES = RANK / TILE_ROWS;
constexpr int PARTIAL_WIDTH = RANK + PARTIAL_EXTRAS, FACTOR = RANK + TILE_ROWS;
constexpr int UP_THREADS = 64 * STREAMS, GATES_STRIDE = 32 * STREAMS + 4;

template <class Format>
constexpr bool IS_BFLOAT = Format::id == BF16::id && ON_TENSOR_CORES<TensorBF16>;

// Input rows in the form that the weights take. The padding keeps eight rows from sharing a bank.
template <class Format, int Columns>
struct Staged {
  static constexpr int bytes = IS_BFLOAT<Format> ? 2 * Columns : operand_bytes<Format>(Columns);
  static constexpr int stride = bytes + (Format::quantized ? 16 : 32);

  // Adjacent lanes store adjacent columns.
  static INLINE void store(u8* row, int column, float4 values) {
    if constexpr (Format::quantized) {
      quantize_quarters(values, reinterpret_cast<ActivationBlock*>(row) + column / 32);
    } else if constexpr (IS_BFLOAT<Format>) {
      const uint2 four = to_bfloats(values);  // in the order of bfloat_weights()
      u16* target = reinterpret_cast<u16*>(row) + column / 16 * 16 + column / 4 % 4;
      target[0] = four.x, target[4] = four.x >> 16, target[8] = four.y, target[12] = four.y >> 16;
    } else {
      store4(reinterpret_cast<float*>(row) + column, values);
    }
  }
};

// Sixteen columns of a tile, of which a lane gets every fourth. So each load of a warp is one whole line.
template <bool Once>
INLINE BfloatWeights bfloat_weights(const u8* tile, int column) {
  const u32* words =
      reinterpret_cast<const u32*>(tile + tile_bytes<BF16>(column + lane_index() % 4)) + lane_index() / 4;
  const auto load = [&](int word) { return Once ? load_weights(words + word) : words[word]; };
  return BfloatWeights(uint4{load(0), load(32), load(64), load(96)});
}

// Up to Columns of a tile. The warp holds BF16 weights in registers, and asks for any others in L2.
// `Once` says that no other block needs them.
template <class Format, int Columns, bool Once, bool Holds = IS_BFLOAT<Format>>
struct TileWeights {
  const u8* start;
  int width;
  BfloatWeights held[Holds ? Columns / 16 : 1];

  INLINE TileWeights(const u8* start, int width) : start(start), width(width) {
    if constexpr (Holds) {
#pragma unroll
      for (int i = 0; i < Columns / 16; i++)
        held[i] = bfloat_weights<Once>(start, 16 * i < width ? 16 * i : 0);
    } else if constexpr (!IS_BFLOAT<Format>) {
      prefetch(start, tile_bytes<Format>(width), lane_index(), 32);
    }
  }

  // `rows` are staged, and those from `count` on repeat the last.
  template <int Batches>
  INLINE void add_to(float (&sums)[Batches][4], const u8* rows, int count = 8 * Batches) const {
    const auto inputs = [&](int batch, int offset) {
      return LaneInputs([&](int i) {
        return rows + (Batches > 1 ? 8 * batch + i : min(i, count - 1)) * Staged<Format, Columns>::stride +
               offset;
      });
    };
    if constexpr (IS_BFLOAT<Format>) {
#pragma unroll
      for (int i = 0; i < Columns / 16; i++) {
        if (16 * i >= width) break;
        const BfloatWeights weights = Holds ? held[Holds ? i : 0] : bfloat_weights<Once>(start, 16 * i);
#pragma unroll
        for (int batch = 0; batch < Batches; batch++) {
          weights.add_to(sums[batch],
                         reinterpret_cast<const uint2*>(inputs(batch, 32 * i).for_codes)[lane_index() % 4]);
        }
      }
    } else {
#pragma unroll 1
      for (int column = 0; column < width; column += SPAN) {
        const u8* span = start + tile_bytes<Format>(column);
        const int offset = operand_bytes<Format>(column), columns = min(SPAN, width - column);
        if constexpr (Format::quantized) {
          each_group<Format>(span, columns, [&](const GroupWeights<Format>& weights) {
#pragma unroll
            for (int batch = 0; batch < Batches; batch++) weights.add_to(sums[batch], inputs(batch, offset));
          });
        } else {
#pragma unroll
          for (int batch = 0; batch < Batches; batch++)
            add_float_span<Format>(span, inputs(batch, offset), columns, sums[batch]);
        }
      }
    }
  }
};

// The input row and the tile's row of a lane's sums[i]; see mma_tile.cuh.
INLINE int input_row_of(int i) { return 2 * (lane_index() % 4) + i % 2; }
INLINE int weight_row_of(int i) { return lane_index() / 4 * 2 + i / 2; }

INLINE float* partials_of(const GatedReadArgs& args, i64 row, int stream) {
  return args.partials + (row * STREAMS + stream) * PARTIAL_WIDTH;
}

INLINE int width_of(int span) { return WIDTH % SPAN ? min(SPAN, WIDTH - span * SPAN) : SPAN; }

INLINE float finished(const Matrix& matrix, int row, float product) {
  return EPILOGUE ? finish_product(matrix.epilogue, row, product) : product;
}

INLINE float norm_factor(const GatedReadArgs& args, float squares) {
  return rsqrtf(squares * (1.0f / WIDTH) + args.streams.epsilon);
}

INLINE void prefetch_stream(const StreamsArgs& args, i64 row, int stream, int column) {
  prefetch_line(reinterpret_cast<const u8*>(args.x + (row * STREAMS + stream) * WIDTH + column));
  if (args.added) prefetch_line(reinterpret_cast<const u8*>(args.added + row * WIDTH + column));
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
