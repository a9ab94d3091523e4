// The stages of ops/sampling.h, a kernel each.
#include "kernels/cuda/common.cuh"
#include "kernels/ops/sampling.h"

struct WholeBlock {
  template <class Action>
  INLINE void each(int count, Action action) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x) action(i);
  }

  template <class Merge>
  INLINE u64 reduce(u64 value, Merge merge) const {
    __shared__ u64 by_warp[SAMPLE_THREADS / 32];
    const auto across_warp = [&](u64 own) {
      for (int distance = 16; distance > 0; distance /= 2)
        own = merge(own, __shfl_xor_sync(WHOLE_WARP, own, distance));
      return own;
    };
    value = across_warp(value);
    __syncthreads();
    if (lane_index() == 0) by_warp[warp_index()] = value;
    __syncthreads();
    return across_warp(lane_index() < blockDim.x / 32 ? by_warp[lane_index()] : 0);
  }
  INLINE u64 largest(u64 value) const {
    return reduce(value, [](u64 a, u64 b) { return larger(a, b); });
  }
  INLINE u64 total(u64 value) const {
    return reduce(value, [](u64 a, u64 b) { return a + b; });
  }
  INLINE int next_index(int& counter) const { return atomicAdd(&counter, 1); }
  INLINE bool leads() const { return threadIdx.x == 0; }
};

// Calls stage(sampler) for the output blockIdx.x, if the batch has it.
template <class Stage>
INLINE void with_sampler(const SampleArgs& args, const Batch* batch, Stage stage) {
  const int outputs = batch->outputs;
  WholeBlock team;
  TokenSampler<WholeBlock> sampler(team, args, batch->output[blockIdx.x], blockIdx.x);
  await_previous_kernel();
  if (blockIdx.x < outputs) stage(sampler);
}

// Grid: [outputs][parts, strided].
KERNEL(SAMPLE_THREADS) scan_logits(const SampleArgs args, const Batch* batch) {
  with_sampler(args, batch, [](auto& sampler) {
    for (int part = blockIdx.y; part < SAMPLE_PARTS; part += gridDim.y) sampler.scan(part);
  });
}

// Grid: [outputs][a divisor of SAMPLE_PARTS].
KERNEL(SAMPLE_THREADS) gather_candidates(const SampleArgs args, const Batch* batch) {
  const int parts = SAMPLE_PARTS / gridDim.y;
  with_sampler(args, batch,
               [&](auto& sampler) { sampler.gather(blockIdx.y * parts, (blockIdx.y + 1) * parts); });
}

// Grid: [outputs].
KERNEL(SAMPLE_THREADS) sample_tokens(const SampleArgs args, const Batch* batch) {
  with_sampler(args, batch, [](auto& sampler) { sampler.finish(); });
}
