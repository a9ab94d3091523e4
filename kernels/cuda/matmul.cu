// Everything that reads tiled weights: the trunk's matrices, the experts and the embedding.
// The narrow and the wide kernels share their arithmetic, and differ in how warps divide the work.
#include "kernels/cuda/tile_product.cuh"
#include "kernels/cuda/work.cuh"

// launches.py sizes shared memory by these.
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

template <bool Wide, class Format>
INLINE void run_job_as(const Job& job, int part) {
  if constexpr (Wide) {
    wide_product<Format>(job, part);
  } else {
    narrow_product<Format>(job, part);
  }
}

template <bool Wide, bool InTrunk>
INLINE void run_job(const Job& job, int part) {
  with_format(job.matrix.type, [&](auto format) {
    if constexpr (InTrunk && decltype(format)::id == BF16::id) {
      run_job_as<Wide, TensorBF16>(job, part);
    } else {
      run_job_as<Wide, decltype(format)>(job, part);
    }
  });
}

// Grid: [tiles or strips of all matrices][batches of rows; strided if narrow].
template <bool Wide>
INLINE void trunk_matmul(const MatmulArgs& args, const Window* window) {
  constexpr int part_rows = Wide ? WIDE_TILES * TILE_ROWS : TILE_ROWS, batch = Wide ? WIDE_ROWS : NARROW_ROWS;
  int part = blockIdx.x;
  Matrix matrix = args.matrix[0];
#pragma unroll
  for (int next = 1; next < MAX_MATRICES; next++) {
    if (part < divide_up(matrix.rows, part_rows)) break;
    part -= divide_up(matrix.rows, part_rows);
    matrix = args.matrix[next];
  }
  if (!Wide) {
    with_format(matrix.type, [&](auto format) {
      const i64 bytes = tile_bytes<decltype(format)>(args.columns);
      prefetch(matrix.tiles + part * bytes, bytes);
    });
  }
  await_previous_kernel();
  const int rows = args.streams * (args.outputs_only ? window->outputs : window->rows);
  for (int first = blockIdx.y * batch; first < rows; first += gridDim.y * batch) {
    run_job<Wide, true>(
        {matrix, args.columns, nullptr, 1, first, min(batch, rows - first), args.scale, args.accumulate != 0},
        part);
    if (Wide) break;  // a loop would cost it registers
    __syncthreads();
  }
}

// Grid: [tiles or strips][items; strided if narrow].
template <bool Wide>
INLINE void expert_matmul(const ExpertsArgs& args, bool down, i64 down_offset) {
  const ExpertLayer& shape = args.shape;
  const int items = work_of(args).items;
  for (int index = blockIdx.y; index < items; index += gridDim.y) {
    const Item item = items_of(args)[index];
    const u8* blob = args.cache + item.blob;
    const Matrix matrix =
        down ? Matrix{blob + down_offset, args.activated, args.products, shape.down_type, shape.hidden}
             : Matrix{blob, args.operand, args.gate_up, shape.gate_up_type, 2 * shape.width};
    const int columns = down ? shape.width : shape.hidden,
              entries_per_operand = down ? 1 : args.exchange.top_k;
    run_job<Wide, false>(
        {matrix, columns, order_of(args), entries_per_operand, item.first, item.count, 1.0f, false},
        blockIdx.x);
    if (Wide) break;
    __syncthreads();
  }
}

KERNEL(512, 2) matmul_narrow(const MatmulArgs args, const Window* window) {
  trunk_matmul<false>(args, window);
}
KERNEL(256, 2) matmul_wide(const MatmulArgs args, const Window* window) { trunk_matmul<true>(args, window); }

KERNEL(512, 2) experts_narrow(const ExpertsArgs args, int down, int down_offset) {
  await_previous_kernel();
  expert_matmul<false>(args, down, down_offset);
}

KERNEL(256, 2) experts_wide(const ExpertsArgs args, int down, int down_offset) {
  await_previous_kernel();
  expert_matmul<true>(args, down, down_offset);
}

// Grid: [rows]. A thread takes four columns at a time.
KERNEL(512) embed(const EmbedArgs args, const Window* window) {
  await_previous_kernel();
  if (blockIdx.x >= window->rows) return;
  const int token = args.by_row ? blockIdx.x : window->row[blockIdx.x].token;
  const auto own = [&](auto pair) { return token % 2 ? pair.y : pair.x; };
  with_format(args.type, [&](auto format) {
    using Format = decltype(format);
    const u8* tile = args.table + token / TILE_ROWS * tile_bytes<Format>(args.width);
    const auto block_at = [&](int column) {
      return BlockPair{tile + tile_bytes<Format>(column), token % TILE_ROWS / 2};
    };
    for (int column = 4 * threadIdx.x; column < args.width; column += 4 * blockDim.x) {
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if constexpr (Format::quantized) {
          const BlockPair block = block_at(column);
          const int index = column % Format::block_weights, group = index / Format::group_weights;
          const signed char code = own(signed_codes<Format>(block, index / 16, index / 4 % 4)) >> (8 * i);
          values[i] = own(Format::scale(block, group)) * float(code);
          if constexpr (Format::has_minimum) values[i] -= own(Format::minimum(block, group));
        } else {
          values[i] = own(Format::value(block_at(column + i)));
        }
        values[i] *= args.scale;
      }
      store4(args.out + i64(blockIdx.x) * args.width + column, {values[0], values[1], values[2], values[3]});
    }
  });
}
