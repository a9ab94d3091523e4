// The experts' matrices, for items of several entries. A module has one FORMAT. EPILOGUE (see job.cuh) is set
// at compile time too, and APART: whether a layer's gate and up matrices differ in type, so that each needs
// launches of its own.
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/half_matrix.cuh"
#include "kernels/cuda/work.cuh"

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
