// The experts' matrices, for items of one entry. A module has one FORMAT. RESIDENT_THREADS, which a processor
// must have registers for, is set at compile time too, and APART: whether a layer's gate and up matrices
// differ in type, so that each needs launches of its own.
#include "kernels/cuda/expert_gemv.cuh"
#include "kernels/cuda/half_matrix.cuh"
#include "kernels/cuda/work.cuh"

// The lists are read past L1, like the weights.
template <class Action>
INLINE void each_gemv_entry(const ExpertsArgs& args, Action action) {
  const int items = __ldcg(&work_of(args).items);
  for (int index = blockIdx.y; index < args.max_entries; index += gridDim.y) {
    const int4 item = __ldcg(reinterpret_cast<const int4*>(items_of(args) + index));
    const int first = item.z, count = item.w;
    // No item is empty. The test makes the compiler read it along with `items`, not afterwards.
    if ((index >= items) | (count == 0)) return;
    action(args.cache + (i64(item.y) << 32 | u32(item.x)), __ldcg(order_of(args) + first));
    __syncthreads();
  }
}

// Gate, up and the activation. Grid: [width / 32][items, strided].
KERNEL(RESIDENT_THREADS) gate_up_gemv(const ExpertsArgs args, int quantizes) {
  const GateAndUp<FORMAT> product(args);
  const bool has_one_row = args.max_entries == args.exchange.top_k;
  await_previous_kernel();
  if (has_one_row) product.start_input(0);
  each_gemv_entry(args, [&](const u8* blob, int entry) {
    const auto await_input = [] {
      finish_copies();
      __syncthreads();
    };
    // A barrier after the weights' loads holds every warp until the last has found room in the queue.
    has_one_row ? await_input() : product.start_input(entry / args.exchange.top_k);
    product.run(blob, entry, quantizes, [&] {
      if (!has_one_row) await_input();
    });
  });
  finish_copies();  // for a block without work
}

// It follows gate_up_gemv or `activate`, so the lists and the weights are final when it starts.
// Grid: [parts of `tiles` tiles][items, strided].
KERNEL(RESIDENT_THREADS) down_gemv(const ExpertsArgs args, int down_offset, int tiles) {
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

#if APART

// Grid: [width / 32][items, strided].
KERNEL(RESIDENT_THREADS) half_gemv(const ExpertsArgs args, int down_offset, int is_up) {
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

#endif
