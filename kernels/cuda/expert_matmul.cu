// The experts' matrices. An item of one entry takes the gemv kernels, in a batch of any width.
// A module has one FORMAT. GATE_UP_THREADS and EPILOGUE (see job.cuh) are set at compile time too, and APART:
// whether a layer's gate and up matrices differ in type, so that each needs launches of its own.
#include "kernels/cuda/gemv.cuh"
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/work.cuh"

// As many blocks share a processor as have registers for their weights, and some more.
constexpr int GATE_UP_REGISTERS =
    FORMAT::quantized ? SPAN / FORMAT::block_weights * ((FORMAT::block_bytes + 3) / 4) + 26 : 64;
constexpr int GATE_UP_BLOCKS =
    2 * GATE_UP_THREADS * GATE_UP_REGISTERS <= 65536 && (GATE_UP_THREADS <= 512 || __CUDA_ARCH__ >= 800) ? 2
                                                                                                         : 1;

// The lists are read past L1, like the weights.
template <class Action>
INLINE void each_gemv_entry(const ExpertsArgs& args, Action action) {
  const int items = __ldcg(&work_of(args).items);
  for (int index = blockIdx.y; index < args.max_entries; index += gridDim.y) {
    const Item* item = items_of(args) + index;  // read before their count is known
    const i64 blob = __ldcg(&item->blob);
    const int first = __ldcg(&item->first), count = __ldcg(&item->count);
    if (index >= items) return;
    if (count > 1) continue;
    action(args.cache + blob, __ldcg(order_of(args) + first));
    __syncthreads();
  }
}

// A warp makes one block from a value each.
INLINE void quantize_warp(float value, ActivationBlock* block) {
  const auto neighbour = [&](int i) { return __shfl_sync(WHOLE_WARP, value, 4 * (lane_index() % 8) + i); };
  const float4 quarter = {neighbour(0), neighbour(1), neighbour(2), neighbour(3)};
  if (lane_index() < 8) quantize_quarters(quarter, block);
}

INLINE float finish_expert(const ExpertsArgs& args, const u8* blob, ExpertMatrix matrix, int row,
                           float product) {
  return EPILOGUE ? finish_product(expert_epilogue(args.shape, blob, matrix), row, product) : product;
}

// Gate, up and the activation. Grid: [width / 32][items, strided].
KERNEL(GATE_UP_THREADS, GATE_UP_BLOCKS) gate_up_gemv(const ExpertsArgs args, int down_offset, int quantizes) {
  const ExpertLayer& shape = args.shape;
  const Gemv gemv(shape.hidden, GATED_TILES);
  const int own_bytes = down_offset / gridDim.x,
            down_bytes = (int(shape.blob_bytes) - down_offset) / gridDim.x;
  await_previous_kernel();
  each_gemv_entry(args, [&](const u8* blob, int entry) {
    const u8* input = args.operand + entry / args.exchange.top_k * i64(operand_bytes<FORMAT>(shape.hidden));
    gemv.run<FORMAT>(blob + blockIdx.x * own_bytes, input,
                     [&] { prefetch(blob + down_offset + blockIdx.x * down_bytes, down_bytes); });
    if (warp_index() > 0) return;
    const int row = 32 * blockIdx.x + lane_index();
    const float value =
        activate_gated(shape, finish_expert(args, blob, GATE_MATRIX, row, gemv.total(0, lane_index())),
                       finish_expert(args, blob, UP_MATRIX, row, gemv.total(0, 32 + lane_index())));
    const i64 block = i64(entry) * gridDim.x + blockIdx.x;
    if (quantizes) {
      quantize_warp(value, reinterpret_cast<ActivationBlock*>(args.activated) + block);
    } else {
      reinterpret_cast<float*>(args.activated)[32 * block + lane_index()] = value;
    }
  });
}

// It follows gate_up_gemv or `activate`, so the lists and the weights are final when it starts.
// Grid: [parts of `tiles` tiles][items, strided].
KERNEL(GEMV_THREADS) down_gemv(const ExpertsArgs args, int down_offset, int tiles) {
  const ExpertLayer& shape = args.shape;
  const int first = blockIdx.x * tiles, count = min(tiles, shape.hidden / TILE_ROWS - first);
  const Gemv gemv(shape.width, count);
  each_gemv_entry(args, [&](const u8* blob, i64 entry) {
    const u8* input = args.activated + entry * operand_bytes<FORMAT>(shape.width);
    gemv.run<FORMAT>(blob + down_offset + first * tile_bytes<FORMAT>(shape.width), input,
                     [] { await_previous_kernel(); });
    for (int row = threadIdx.x; row < count * TILE_ROWS; row += blockDim.x) {
      args.products[entry * shape.hidden + first * TILE_ROWS + row] =
          finish_expert(args, blob, DOWN_MATRIX, first * TILE_ROWS + row, gemv.total(0, row));
    }
  });
  await_previous_kernel();  // for a block without work
}

// Grid: [strips][items].
KERNEL(256, 2) experts_gemm(const ExpertsArgs args, int down_offset, int down) {
  await_previous_kernel();
  if (blockIdx.y >= work_of(args).items) return;
  const ExpertLayer& shape = args.shape;
  const Item item = items_of(args)[blockIdx.y];
  if (item.count == 1) return;
  const u8* blob = args.cache + item.blob;
  const Matrix matrix =
      down ? Matrix{blob + down_offset, args.activated, args.products,
                    shape.down_type,    shape.hidden,   expert_epilogue(shape, blob, DOWN_MATRIX)}
           : Matrix{blob, args.operand, args.gate_up, shape.gate_type, 2 * shape.width, Epilogue{}};
  const int columns = down ? shape.width : shape.hidden, per_operand = down ? 1 : args.exchange.top_k;
  const Job job = {matrix, columns, order_of(args), per_operand, item.first, item.count, 1.0f, false};
  gemm<FORMAT>(job, blockIdx.x);
}

#if APART

// The gate matrix alone, or with `is_up` the up matrix. `activate` then joins their products.
struct HalfMatrix {
  int start, strip_bytes,
      gap;  // of its first two tiles in the blob; of a strip of both; of the other's tiles
  float* out;

  INLINE HalfMatrix(const ExpertsArgs& args, int down_offset, bool is_up) {
    strip_bytes = down_offset / (args.shape.width / 32);
    gap = strip_bytes - 2 * int(tile_bytes<FORMAT>(args.shape.hidden));
    start = is_up ? gap : 0;
    out = args.gate_up + (is_up ? i64(args.max_entries) * args.shape.width : 0);
  }
};

// Grid: [width / 32][items, strided].
KERNEL(GEMV_THREADS) half_gemv(const ExpertsArgs args, int down_offset, int is_up) {
  const HalfMatrix matrix(args, down_offset, is_up);
  const Gemv gemv(args.shape.hidden, GATED_TILES / 2);
  await_previous_kernel();
  each_gemv_entry(args, [&](const u8* blob, i64 entry) {
    const u8* input = args.operand + entry / args.exchange.top_k * operand_bytes<FORMAT>(args.shape.hidden);
    gemv.run<FORMAT>(blob + matrix.start + blockIdx.x * matrix.strip_bytes, input, [] {});
    if (threadIdx.x < 32)
      matrix.out[entry * args.shape.width + 32 * blockIdx.x + threadIdx.x] = gemv.total(0, threadIdx.x);
  });
}

// Grid: [strips][items].
KERNEL(256, 2) half_gemm(const ExpertsArgs args, int down_offset, int is_up) {
  await_previous_kernel();
  if (blockIdx.y >= work_of(args).items) return;
  const Item item = items_of(args)[blockIdx.y];
  if (item.count == 1) return;
  const HalfMatrix half(args, down_offset, is_up);
  const Matrix matrix = {
      args.cache + item.blob + half.start, args.operand, half.out, FORMAT::id, args.shape.width, Epilogue{}};
  const Job job = {matrix,     args.shape.hidden, order_of(args), args.exchange.top_k,
                   item.first, item.count,        1.0f,           false};
  gemm<FORMAT>(job, blockIdx.x, half.gap);
}

#endif
