// Everything that reads tiled weights: the trunk's matrices, the experts and the embedding.
// The narrow and the wide kernels share their arithmetic, and differ in how warps divide the work.
#include "kernels/cuda/tile_product.cuh"
#include "kernels/cuda/work.cuh"

constexpr int WIDE_ROWS = 32, WIDE_TILES = 8;

extern __shared__ uint4 shared_memory[];

// Some input rows times one matrix.
struct Job {
  Matrix matrix;
  int columns;
  const int* entries;  // optional: row i reads operand entries[i] / entries_per_operand and writes row entries[i]
  int entries_per_operand;
  int first;
  int count;
  float scale;
  bool accumulate;

  INLINE i64 out_row(int i) const { return entries ? entries[first + i] : first + i; }

  template <class Format>
  INLINE void stage_input(int i, int column, int width, u8* inputs) const {
    const i64 row = entries ? entries[first + i] / entries_per_operand : first + i;
    const u8* source = matrix.operand + row * operand_bytes<Format>(columns) + operand_bytes<Format>(column);
    if (16 * lane_index() < operand_bytes<Format>(width)) {
      reinterpret_cast<uint4*>(inputs + i * INPUT_STRIDE)[lane_index()] = reinterpret_cast<const uint4*>(source)[lane_index()];
    }
  }

  INLINE void write(int i, int weight_row, float product) const {
    if (i >= count || weight_row >= matrix.rows) return;
    float& out = matrix.out[out_row(i) * matrix.rows + weight_row];
    out = fused(product, scale, accumulate ? out : 0.0f);
  }
};

// One tile and up to 8 rows. Each warp takes spans, whose sums are then added in order.
// Shared memory: [warps][weights, input rows], then [spans][input rows][16] floats.
template <class Format>
INLINE void narrow_product(const Job& job, int tile) {
  using Weights = Stage<Format>;
  const int warps = blockDim.x / 32, spans = divide_up(job.columns, SPAN);
  const int warp_bytes = Weights::bytes + job.count * INPUT_STRIDE;
  u8* weights = reinterpret_cast<u8*>(shared_memory) + warp_index() * warp_bytes;
  u8* inputs = weights + Weights::bytes;
  float* span_sums = reinterpret_cast<float*>(reinterpret_cast<u8*>(shared_memory) + warps * warp_bytes);

  for (int span = warp_index(); span < spans; span += warps) {
    float sums[1][4] = {};
    const int end = min(job.columns, (span + 1) * SPAN);
    for (int column = span * SPAN; column < end; column += Weights::columns) {
      const int width = min(Weights::columns, end - column);
      Weights stage;
      stage.load(job.matrix.tiles + tile * tile_bytes<Format>(job.columns), column, end);
      for (int i = 0; i < job.count; i++) job.stage_input<Format>(i, column, width, inputs);
      stage.store(weights);
      __syncwarp();
      add_stage<Format>(weights, StagedInputs<1>{inputs, job.count}, width, sums);
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = 2 * (lane_index() % 4) + i % 2;
      if (row < job.count) span_sums[(span * job.count + row) * TILE_ROWS + lane_index() / 4 * 2 + i / 2] = sums[0][i];
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < job.count * TILE_ROWS; index += blockDim.x) {
    float total = 0;
    for (int span = 0; span < spans; span++) total += span_sums[span * job.count * TILE_ROWS + index];
    job.write(index / TILE_ROWS, tile * TILE_ROWS + index % TILE_ROWS, total);
  }
}

// Eight tiles and up to 32 rows. Each warp takes a tile. Shared memory: input rows, then [warps][weights].
template <class Format>
INLINE void wide_product(const Job& job, int strip) {
  using Weights = Stage<Format>;
  constexpr int batches = WIDE_ROWS / 8;
  u8* inputs = reinterpret_cast<u8*>(shared_memory);
  u8* weights = inputs + WIDE_ROWS * INPUT_STRIDE + warp_index() * Weights::bytes;
  const int tile = strip * WIDE_TILES + warp_index();
  const int present_tile = min(tile, divide_up(job.matrix.rows, TILE_ROWS) - 1);
  const u8* source = job.matrix.tiles + present_tile * tile_bytes<Format>(job.columns);

  float totals[batches][4] = {}, sums[batches][4] = {};
  Weights stage;
  stage.load(source, 0, job.columns);
  for (int column = 0; column < job.columns; column += Weights::columns) {
    const int width = min(Weights::columns, job.columns - column), next = column + width;
#pragma unroll
    for (int i = warp_index(); i < WIDE_ROWS; i += WIDE_TILES) {
      if (i < job.count) job.stage_input<Format>(i, column, width, inputs);
    }
    stage.store(weights);
    __syncthreads();
    if (next < job.columns) stage.load(source, next, job.columns);
    add_stage<Format>(weights, StagedInputs<batches>{inputs, job.count}, width, sums);
    if (next % SPAN == 0 || next == job.columns) {
#pragma unroll
      for (int i = 0; i < 4 * batches; i++) {
        totals[i / 4][i % 4] += sums[i / 4][i % 4];
        sums[i / 4][i % 4] = 0;
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 4 * batches; i++) {
    const int row = 8 * (i / 4) + 2 * (lane_index() % 4) + i % 2;
    job.write(row, tile * TILE_ROWS + lane_index() / 4 * 2 + i % 4 / 2, totals[i / 4][i % 4]);
  }
}

template <bool Wide>
INLINE void run_job(const Job& job, int part) {
  with_format(job.matrix.type, [&](auto format) {
    if constexpr (Wide) {
      wide_product<decltype(format)>(job, part);
    } else {
      narrow_product<decltype(format)>(job, part);
    }
  });
}

// Grid: [tiles or strips of all matrices][batches of rows, strided].
template <bool Wide>
INLINE void trunk_matmul(const MatmulArgs& args, const Window* window) {
  constexpr int part_rows = Wide ? WIDE_TILES * TILE_ROWS : TILE_ROWS, batch = Wide ? WIDE_ROWS : NARROW_ROWS;
  int part = blockIdx.x;
  Matrix matrix = args.matrix[0];
#pragma unroll
  for (int next = 1; next < 3; next++) {
    if (part < divide_up(matrix.rows, part_rows)) break;
    part -= divide_up(matrix.rows, part_rows);
    matrix = args.matrix[next];
  }
  const int rows = args.outputs_only ? window->outputs : window->rows;
  for (int first = blockIdx.y * batch; first < rows; first += gridDim.y * batch) {
    run_job<Wide>({matrix, args.columns, nullptr, 1, first, min(batch, rows - first), args.scale, args.accumulate != 0}, part);
    __syncthreads();
  }
}

// Grid: [tiles or strips][items, strided].
template <bool Wide>
INLINE void expert_matmul(const ExpertsArgs& args, int branch, bool down, i64 down_offset) {
  const ExpertLayer& shape = args.shape;
  const int items = work_of(args).items[branch];
  for (int index = blockIdx.y; index < items; index += gridDim.y) {
    const Item item = items_of(args, branch)[index];
    const u8* blob = args.cache + item.blob;
    const Matrix matrix = down ? Matrix{blob + down_offset, args.activated, args.products, shape.down_type, shape.hidden}
                               : Matrix{blob, args.operand, args.gate_up, shape.gate_up_type, 2 * shape.width};
    const int columns = down ? shape.width : shape.hidden, entries_per_operand = down ? 1 : args.exchange.top_k;
    run_job<Wide>({matrix, columns, order_of(args), entries_per_operand, item.first, item.count, 1.0f, false}, blockIdx.x);
    __syncthreads();
  }
}

KERNEL(512) matmul_narrow(const MatmulArgs args, const Window* window) { trunk_matmul<false>(args, window); }
KERNEL(256) matmul_wide(const MatmulArgs args, const Window* window) { trunk_matmul<true>(args, window); }

KERNEL(512) experts_narrow(const ExpertsArgs args, int branch, int down, int down_offset) {
  expert_matmul<false>(args, branch, down, down_offset);
}

KERNEL(256) experts_wide(const ExpertsArgs args, int branch, int down, int down_offset) {
  expert_matmul<true>(args, branch, down, down_offset);
}

// Grid: [rows]. A thread takes four columns at a time.
KERNEL(512) embed(const EmbedArgs args, const Window* window) {
  if (blockIdx.x >= window->rows) return;
  const int token = window->row[blockIdx.x].token;
  const auto own = [&](auto pair) { return token % 2 ? pair.y : pair.x; };
  with_format(args.type, [&](auto format) {
    using Format = decltype(format);
    const u8* tile = args.table + token / TILE_ROWS * tile_bytes<Format>(args.width);
    const auto block_at = [&](int column) { return BlockPair{tile + tile_bytes<Format>(column), token % TILE_ROWS / 2}; };
    for (int column = 4 * threadIdx.x; column < args.width; column += 4 * blockDim.x) {
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if constexpr (Format::quantized) {
          const BlockPair block = block_at(column);
          const int index = column % Format::block_weights, group = index / Format::group_weights;
          const int code = own(Format::codes(block, index / 16, index / 4 % 4)) >> (8 * i) & 255;
          values[i] = own(Format::scale(block, group)) * float(code - Format::bias);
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
