// One round on a CUDA helper. It uses the primary's matmul kernels, so its results have the same bits:
//   take_round, gate and up, activate, down, return_rows
// The helper's buffers have a row for each entry of the round. The other side is pinned RAM, or for a peer
// the primary's memory.
#include "kernels/cuda/work.cuh"
#include "kernels/offload/helper_round.h"

// What return_rows needs of the round, so that it reads no host memory.
struct Return {
  float* results;
  int entries;
  u32 number;
  u32 finished_blocks;
  i64 take_ns, taken_ns;
  int entry[ROUND_ENTRIES];
};
static_assert(sizeof(Return) <= sizeof(Round), "helper.py reserves this much");

// The blocks copy `count` rows of 16-byte pieces between them. source(row) and target(row) give their starts.
template <class Source, class Target>
INLINE void copy_rows(int count, int bytes, Source source, Target target) {
  for (int row = blockIdx.x; row < count; row += gridDim.x) {
    const uint4* from = reinterpret_cast<const uint4*>(source(row));
    uint4* to = reinterpret_cast<uint4*>(target(row));
#pragma unroll 4
    for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x) to[i] = __ldcv(from + i);
  }
}

// Grid: [entries, strided].
KERNEL(256) take_round(const ExpertsArgs args, const Round* round, Return* back, int operand_bytes) {
  await_previous_kernel();
  const i64 start_ns = clock_ns();
  // These loads are issued together, so that a small round costs one round trip over the link.
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  const uint4 counts = __ldcv(reinterpret_cast<const uint4*>(&round->entries));
  const i64 operands = __ldcv(reinterpret_cast<const i64*>(&round->operands));
  const i64 results = __ldcv(reinterpret_cast<const i64*>(&round->results));
  const int first_entry = __ldcv(round->entry + blockIdx.x);
  const uint4* pieces = reinterpret_cast<const uint4*>(round->piece);
  const uint4 first_piece = threadIdx.x == 0 ? __ldcv(pieces + blockIdx.x) : uint4{};
  const int entries = counts.x, piece_count = counts.y, top_k = counts.z;

  if (thread == 0) {
    work_of(args).items = piece_count;
    back->results = reinterpret_cast<float*>(results);
    back->entries = entries;
    back->number = counts.w;
  }
  uint4* items = reinterpret_cast<uint4*>(items_of(args));
  if (threadIdx.x == 0 && blockIdx.x < piece_count) items[blockIdx.x] = first_piece;
  for (int index = gridDim.x + thread; index < piece_count; index += threads)
    items[index] = __ldcv(pieces + index);

  const auto source = [&](int row) {
    const int entry = row == blockIdx.x ? first_entry : __ldcv(round->entry + row);
    if (threadIdx.x == 0) {
      back->entry[row] = entry;
      order_of(args)[row] = row;
    }
    return reinterpret_cast<const u8*>(operands) + i64(entry / top_k) * operand_bytes;
  };
  copy_rows(entries, operand_bytes, source,
            [&](int row) { return const_cast<u8*>(args.operand) + i64(row) * operand_bytes; });
  if (thread == 0) back->take_ns = start_ns, back->taken_ns = clock_ns();
}

// Grid: [entries, strided]. The last block to finish rings.
KERNEL(256) return_rows(const ExpertsArgs args, Round* round, Return* back) {
  await_previous_kernel();
  const i64 hidden = args.shape.hidden, start_ns = clock_ns();
  const int blocks = min(int(gridDim.x), back->entries);
  if (blockIdx.x >= blocks) return;
  copy_rows(
      back->entries, 4 * hidden, [&](int row) { return args.products + row * hidden; },
      [&](int row) { return back->results + back->entry[row] * hidden; });
  __syncthreads();
  if (threadIdx.x > 0) return;
  const u32 number = back->number;
  if (blockIdx.x == 0) round->times = {back->take_ns, back->taken_ns, start_ns, clock_ns()};
  __threadfence_system();  // after the barrier, so it covers the whole block's writes
  if (atomicInc(&back->finished_blocks, blocks - 1) != blocks - 1) return;
  __threadfence_system();
  *static_cast<volatile u32*>(&round->returned.stamp) = number;
}
