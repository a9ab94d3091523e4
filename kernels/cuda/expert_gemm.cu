// The experts' matrices in a large batch. A batch of rows is an item of work.h.
// A module has one FORMAT and one of the KINDs of matrix. EPILOGUE (see job.cuh) is set at compile time too.
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/half_matrix.cuh"
#include "kernels/cuda/work.cuh"

#define GATE_UP 0
#define HALF 1
#define DOWN 2

// Its count is 0 if the block has no work.
INLINE Item own_item(const ExpertsArgs& args) {
  await_previous_kernel();
  const Item item =
      items_of(args)[min(gemm_batch(), args.max_entries - 1)];  // read before their count is known
  return {item.blob, item.first, gemm_batch() < work_of(args).items ? item.count : 0};
}

INLINE Job job_of(const ExpertsArgs& args, const Item& item, const Matrix& matrix) {
  const int columns = KIND == DOWN ? args.shape.width : args.shape.hidden;
  return {matrix,     columns,    order_of(args), KIND == DOWN ? 1 : args.exchange.top_k,
          item.first, item.count, 1.0f,           false};
}

#if KIND == GATE_UP

// A strip has 32 rows of the gate, 32 of up, and again. A thread activates eight of a row at a time. Past the
// last row or column it repeats another's work, so that its warp stays together.
INLINE void activate_results(const ExpertsArgs& args, const Job& job, bool quantizes,
                             const GemmResults& results, int first) {
  constexpr int columns = STRIP_ROWS / 2, row_threads = columns / 8, warp_rows = 32 / row_threads;
  const ExpertLayer& shape = args.shape;
  const int own = 8 * (lane_index() % row_threads) % min(columns, shape.width - int(blockIdx.y) * columns);
  const int column = blockIdx.y * columns + own, rows = min(RESULT_ROWS, job.count - first);
  const auto finished = [&](ExpertMatrix matrix, int i, float product) {
    return EPILOGUE ? finish_product(expert_epilogue(shape, job.matrix.tiles, matrix), column + i, product)
                    : product;
  };
#pragma unroll 1
  for (int start = warp_rows * warp_index(); start < rows; start += warp_rows * GEMM_WARPS) {
    const int row = min(start + lane_index() / row_threads, rows - 1);
    const i64 index = i64(job.entries[job.first + first + row]) * shape.width + column;
    const float* products = &results[row][own / 32 * 64 + own % 32];
    const LaneWeights gates(products, 4), ups(products + 32, 4);
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
      values[i] =
          activate_gated(shape, finished(GATE_MATRIX, i, gates.of[i]), finished(UP_MATRIX, i, ups.of[i]));
    if (quantizes) {
      quantize_lanes(values, reinterpret_cast<ActivationBlock*>(args.activated) + (index >> 5), WHOLE_WARP,
                     true);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i++) reinterpret_cast<float*>(args.activated)[index + i] = values[i];
    }
  }
}

GEMM_KERNEL gate_up_gemm(const ExpertsArgs args, int quantizes) {
  const Item item = own_item(args);
  if (item.count == 0) return;
  const Job job =
      job_of(args, item, {args.cache + item.blob, args.operand, nullptr, FORMAT::id, 2 * args.shape.width});
  gemm<FORMAT>(job, blockIdx.y, 0, [&](const GemmResults& results, int first) {
    activate_results(args, job, quantizes, results, first);
  });
}

#elif KIND == HALF

GEMM_KERNEL half_gemm(const ExpertsArgs args, int down_offset, int is_up) {
  const Item item = own_item(args);
  if (item.count == 0) return;
  const HalfMatrix half(args, down_offset, is_up);
  const Matrix matrix = {args.cache + item.blob + half.start, args.operand, half.out, FORMAT::id,
                         args.shape.width};
  gemm<FORMAT>(job_of(args, item, matrix), blockIdx.y, half.gap);
}

#else

GEMM_KERNEL down_gemm(const ExpertsArgs args, int down_offset) {
  const Item item = own_item(args);
  if (item.count == 0) return;
  const u8* blob = args.cache + item.blob;
  const Matrix matrix = {blob + down_offset, args.activated,
                         args.products,      FORMAT::id,
                         args.shape.hidden,  expert_epilogue(args.shape, blob, DOWN_MATRIX)};
  gemm<FORMAT>(job_of(args, item, matrix), blockIdx.y);
}

#endif
