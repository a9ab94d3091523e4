// The experts' matrices.
#include "kernels/cuda/products.cuh"
#include "kernels/cuda/work.cuh"

// Grid: [tiles or strips][items; strided if narrow].
template <bool Wide>
INLINE void expert_matmul(const ExpertsArgs& args, bool down, i64 down_offset) {
  const ExpertLayer& shape = args.shape;
  const int items = work_of(args).items;
  for (int index = blockIdx.y; index < items; index += gridDim.y) {
    const Item item = items_of(args)[index];
#ifdef SMALL
    if (Wide && item.count <= SMALL) break;
    if (!Wide && item.count > SMALL) continue;
#endif
    const u8* blob = args.cache + item.blob;
    const Matrix matrix =
        down ? Matrix{blob + down_offset, args.activated, args.products, shape.down_type, shape.hidden}
             : Matrix{blob, args.operand, args.gate_up, shape.gate_up_type, 2 * shape.width};
    const int columns = down ? shape.width : shape.hidden,
              entries_per_operand = down ? 1 : args.exchange.top_k;
    const Job job = {matrix,     columns,    order_of(args), entries_per_operand,
                     item.first, item.count, 1.0f,           false};
    with_format(matrix.type, [&](auto format) {
      if constexpr (Wide) {
        wide_product<decltype(format)>(job, blockIdx.x);
      } else {
        narrow_product<decltype(format)>(job, blockIdx.x);
      }
    });
    if (Wide) break;  // a loop would cost it registers
    __syncthreads();
  }
}

KERNEL(512, 2) experts_narrow(const ExpertsArgs args, int down, int down_offset) {
  await_previous_kernel();
  expert_matmul<false>(args, down, down_offset);
}

KERNEL(256, 2) experts_wide(const ExpertsArgs args, int down, int down_offset) {
  await_previous_kernel();
  expert_matmul<true>(args, down, down_offset);
}
