// The experts' matrices. An item of one entry takes the lone kernels, in a window of any width.
#include "kernels/cuda/lone_product.cuh"
#include "kernels/cuda/wide_product.cuh"
#include "kernels/cuda/work.cuh"

constexpr int LONE_THREADS = 384;  // at most; as in sizing.py
constexpr int GATED_TILES = 4;     // 32 rows of gate and 32 of up, which make one block of activations

template <class Action>
INLINE void each_lone_entry(const ExpertsArgs& args, Action action) {
  const int items = work_of(args).items;
  for (int index = blockIdx.y; index < args.max_entries; index += gridDim.y) {
    const Item item = items_of(args)[index];  // read before its count is known
    if (index >= items) return;
    if (item.count > 1) continue;
    action(args.cache + item.blob, i64(order_of(args)[item.first]));
    __syncthreads();
  }
}

// Gate, up and SwiGLU. Grid: [width / 32][items, strided].
KERNEL(LONE_THREADS, 2) gate_up_lone(const ExpertsArgs args, int down_offset, int quantizes) {
  await_previous_kernel();
  const ExpertLayer& shape = args.shape;
  const LoneProduct lone(shape.hidden);
  each_lone_entry(args, [&](const u8* blob, i64 entry) {
    const int own_bytes = down_offset / gridDim.x,
              down_bytes = (int(shape.blob_bytes) - down_offset) / gridDim.x;
    const u8* tiles = blob + blockIdx.x * own_bytes;
    prefetch(tiles, own_bytes);
    prefetch(blob + down_offset + blockIdx.x * down_bytes, down_bytes);
    with_format(shape.gate_up_type, [&](auto format) {
      using Format = decltype(format);
      const u8* input =
          args.operand + int(entry) / args.exchange.top_k * i64(operand_bytes<Format>(shape.hidden));
      lone.run<Format>(tiles, GATED_TILES, shape.hidden, input);
    });
    if (warp_index() > 0) return;
    const float value = swiglu(lone.total(lane_index()), lone.total(32 + lane_index()));
    const i64 block = entry * gridDim.x + blockIdx.x;
    if (quantizes) {
      quantize_warp(value, reinterpret_cast<ActivationBlock*>(args.activated) + block);
    } else {
      reinterpret_cast<float*>(args.activated)[32 * block + lane_index()] = value;
    }
  });
}

// Grid: [parts of `tiles` tiles][items, strided].
KERNEL(LONE_THREADS, 2) down_lone(const ExpertsArgs args, int down_offset, int tiles) {
  await_previous_kernel();
  const ExpertLayer& shape = args.shape;
  const LoneProduct lone(shape.width);
  const int first = blockIdx.x * tiles, count = min(tiles, shape.hidden / TILE_ROWS - first);
  each_lone_entry(args, [&](const u8* blob, i64 entry) {
    with_format(shape.down_type, [&](auto format) {
      using Format = decltype(format);
      const u8* input = args.activated + entry * operand_bytes<Format>(shape.width);
      lone.run<Format>(blob + down_offset + first * tile_bytes<Format>(shape.width), count, shape.width,
                       input);
    });
    for (int row = threadIdx.x; row < count * TILE_ROWS; row += blockDim.x) {
      args.products[entry * shape.hidden + first * TILE_ROWS + row] = lone.total(row);
    }
  });
}

// Grid: [strips][items].
KERNEL(256, 2) experts_wide(const ExpertsArgs args, int down_offset, int down) {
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
  with_format(matrix.type, [&](auto format) { wide_product<decltype(format)>(job, blockIdx.x); });
}
