// The experts' matrices. An item of one entry takes the gemv kernels, in a batch of any width.
// A module has one FORMAT. GATE_UP_THREADS is set at compile time too.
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

// Gate, up and SwiGLU. Grid: [width / 32][items, strided].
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
    const float value = swiglu(gemv.total(0, lane_index()), gemv.total(0, 32 + lane_index()));
    const i64 block = i64(entry) * gridDim.x + blockIdx.x;
    if (quantizes) {
      quantize_warp(value, reinterpret_cast<ActivationBlock*>(args.activated) + block);
    } else {
      reinterpret_cast<float*>(args.activated)[32 * block + lane_index()] = value;
    }
  });
}

// It follows gate_up_gemv, so the lists and the weights are final when it starts.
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
      args.products[entry * shape.hidden + first * TILE_ROWS + row] = gemv.total(0, row);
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
      down ? Matrix{blob + down_offset, args.activated, args.products, shape.down_type, shape.hidden}
           : Matrix{blob, args.operand, args.gate_up, shape.gate_up_type, 2 * shape.width};
  const int columns = down ? shape.width : shape.hidden, per_operand = down ? 1 : args.exchange.top_k;
  const Job job = {matrix, columns, order_of(args), per_operand, item.first, item.count, 1.0f, false};
  gemm<FORMAT>(job, blockIdx.x);
}
