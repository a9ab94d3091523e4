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

// A thread pools one channel. Lane l finds the inputs of position l of a round, and then all their loads are
// in flight together.
struct PoolingRound {
  static constexpr int POSITIONS = 8;
  const float *values, *gates, *bias;

  INLINE PoolingRound(const CompressArgs& args, const Batch& batch, int index, int first) {
    const int last = batch.row[index].position, position = min(first + lane_index() % POSITIONS, last);
    const int column = args.column(last, position);
    values = reinterpret_cast<const float*>(args.values.at(batch, index, position)) + column;
    gates = reinterpret_cast<const float*>(args.gates.at(batch, index, position)) + column;
    bias = args.bias_of(position) + column;
  }

  static INLINE float load(const float* own, int lane, int channel) {
    return reinterpret_cast<const float*>(__shfl_sync(WHOLE_WARP, reinterpret_cast<u64>(own), lane))[channel];
  }
};

INLINE void compress_channel(const CompressArgs& args, const Batch& batch, bool saves) {
  constexpr int positions = PoolingRound::POSITIONS;
  const int index = blockIdx.x, channel = blockIdx.y * blockDim.x + threadIdx.x;
  const Row row = batch.row[index];
  const bool exists = index < batch.rows && channel < args.dim;  // alike for a warp's lanes
  await_previous_kernel();
  if (!exists) return;
  float own[2][2];
  const auto each_own = [&](auto action) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (saves && i / 2 <= args.overlaps)
        action(i % 2 ? args.gates : args.values, i / 2 * args.dim + channel, own[i / 2][i % 2]);
    }
  };
  each_own([&](const RecentRows& rows, int column, float& number) {
    number = reinterpret_cast<const float*>(rows.rows + i64(index) * rows.row_bytes)[column];
  });

  if ((row.position + 1) % args.ratio == 0) {
    float peak = minus_infinity(), sum = 0, total = 0;
#pragma unroll 1
    for (int first = args.first_position(row.position); first <= row.position; first += positions) {
      const PoolingRound round(args, batch, index, first);
      float logits[positions], values[positions], higher = peak;
#pragma unroll
      for (int i = 0; i < positions; i++) {
        logits[i] = round.load(round.gates, i, channel) + round.load(round.bias, i, channel);
        values[i] = round.load(round.values, i, channel);
        higher = fmaxf(higher, logits[i]);
      }
      const float keep = __expf(peak - higher);
      peak = higher, sum *= keep, total *= keep;
#pragma unroll
      for (int i = 0; i < positions; i++) {
        const float weight = first + i <= row.position ? __expf(logits[i] - peak) : 0.0f;
        sum = fused(weight, values[i], sum);
        total += weight;
      }
    }
    args.pooled[i64(index) * args.dim + channel] = sum / total;
  }
  each_own([&](const RecentRows& rows, int column, float number) {
    reinterpret_cast<float*>(rows.in_ring(row.slot, row.position))[column] = number;
  });
}

// With `saves` it also copies its inputs into their rings. Grid: [rows][channels, a thread each][1 or 2 ops].
KERNEL(128) compress(const CompressArgs args, const Batch* batch, const CompressArgs second, int saves) {
  blockIdx.z ? compress_channel(second, *batch, saves) : compress_channel(args, *batch, saves);
}
