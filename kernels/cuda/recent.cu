// The ops of ops/recent.h.
#include "kernels/cuda/common.cuh"
#include "kernels/ops/recent.h"

// Grid: [rows][parts].
KERNEL(128) save_recent(const SaveRecentArgs args, const Batch* batch) {
  await_previous_kernel();
  const int index = blockIdx.x;
  const RecentRows part = args.part[blockIdx.y];
  if (index >= batch->rows || !part.is_kept(*batch, index)) return;
  const uint4* source = reinterpret_cast<const uint4*>(part.rows + i64(index) * part.row_bytes);
  uint4* target = reinterpret_cast<uint4*>(part.in_ring(batch->row[index].slot, batch->row[index].position));
  for (int piece = threadIdx.x; piece < part.row_bytes / 16; piece += blockDim.x)
    target[piece] = source[piece];
}

// Grid: [rows][channels, a thread each].
KERNEL(128) compress(const CompressArgs args, const Batch* batch) {
  await_previous_kernel();
  const int index = blockIdx.x, channel = blockIdx.y * blockDim.x + threadIdx.x;
  if (index >= batch->rows || (batch->row[index].position + 1) % args.ratio || channel >= args.dim) return;
  args.pooled[i64(index) * args.dim + channel] = pool_channels<float>(
      args, *batch, index, channel, [](const float* at) { return *at; }, [](float x) { return __expf(x); });
}
