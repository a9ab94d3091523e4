// The small kernels of the trunk: the batch, norms, the gate and sampling.
#include "kernels/cuda/rows.cuh"
#include "kernels/ops/sampling.h"

// Brings the batch from host memory, for at most `rows` rows.
KERNEL(256) load_batch(const uint4* host, uint4* device, int rows) {
  await_previous_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < (sizeof(Batch) + (rows - 1) * sizeof(Row)) / 16) device[index] = __ldcv(host + index);
}

// Grid: [rows or outputs].
KERNEL(ROW_THREADS) norm_rows(const NormArgs args, const Batch* batch) {
  prefetch(args.gain, args.width * sizeof(float));
  await_previous_kernel();
  const int row = blockIdx.x;
  if (row >= (args.outputs_only ? batch->outputs : batch->rows)) return;
  normalize_row(args, args.outputs_only ? batch->output[row].row : row, row);
}

INLINE Router router_of(const GateArgs& args) { return blockIdx.z ? args.router[1] : args.router[0]; }

// A warp takes Size rows and Size experts. Each logit is summed alike for any Size.
template <int Size>
INLINE void gate_logits(const GateArgs& args, int first_row, int rows, int first_expert) {
  const Router router = router_of(args);
  if (first_row >= rows || first_expert >= EXPERTS) return;
  float sums[Size][Size] = {}, squares[Size] = {};
#pragma unroll(Size == 1 ? 16 : 2)
  for (int i = 4 * lane_index(); i < args.width; i += 128) {
    const float4 gain = router.gain ? load4(router.gain + i) : float4{1, 1, 1, 1};
    float4 inputs[Size], weights[Size];
#pragma unroll
    for (int j = 0; j < Size; j++) {
      inputs[j] = load4(router.x + i64(min(first_row + j, rows - 1)) * args.width + i);
      if (router.gain) squares[j] = add_products(inputs[j], inputs[j], squares[j]);
      weights[j] = load4(router.matrix + min(first_expert + j, EXPERTS - 1) * args.width + i);
      weights[j] = {weights[j].x * gain.x, weights[j].y * gain.y, weights[j].z * gain.z,
                    weights[j].w * gain.w};
    }
#pragma unroll
    for (int j = 0; j < Size * Size; j++) {
      sums[j / Size][j % Size] = add_products(inputs[j / Size], weights[j % Size], sums[j / Size][j % Size]);
    }
  }
  float factors[Size];
#pragma unroll
  for (int j = 0; j < Size; j++)
    factors[j] = router.gain ? rsqrtf(warp_sum(squares[j]) / args.width + args.epsilon) : 1.0f;
#pragma unroll
  for (int j = 0; j < Size * Size; j++) {
    const int row = first_row + j / Size, expert = first_expert + j % Size;
    const float logit = warp_sum(sums[j / Size][j % Size]) * factors[j / Size];
    if (lane_index() == 0 && row < rows && expert < EXPERTS)
      router.logits[row * EXPERTS + expert] = router.bias ? logit + router.bias[expert] : logit;
  }
}

// Grid: [experts][rows][routers].
KERNEL(32) gate_small(const GateArgs args, const Batch* batch) {
  prefetch(router_of(args).matrix + blockIdx.x * args.width, args.width * sizeof(float));
  await_previous_kernel();
  gate_logits<1>(args, blockIdx.y, batch->rows, blockIdx.x);
}

// Grid: [experts / 16][rows / 4][routers].
KERNEL(128) gate_large(const GateArgs args, const Batch* batch) {
  await_previous_kernel();
  gate_logits<4>(args, 4 * blockIdx.y, batch->rows, 16 * blockIdx.x + 4 * warp_index());
}

// Grid: [rows, a warp each][routers].
KERNEL(128) gate_choose(const GateArgs args, const Batch* batch) {
  await_previous_kernel();
  const int row = 4 * blockIdx.x + warp_index();
  if (row < batch->rows) choose_experts(args, batch, blockIdx.y, row);
}

struct WholeBlock {
  template <class Action>
  INLINE void each(int count, Action action) const {
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += SAMPLE_THREADS) action(i);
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
    return across_warp(by_warp[lane_index()]);
  }
  INLINE u64 largest(u64 value) const {
    return reduce(value, [](u64 a, u64 b) { return larger(a, b); });
  }
  INLINE u64 total(u64 value) const {
    return reduce(value, [](u64 a, u64 b) { return a + b; });
  }
  INLINE int next_index() const { return atomicAdd(indices, 1); }
  INLINE bool leads() const { return threadIdx.x == 0; }

  int* indices;
};

// Grid: [outputs].
KERNEL(SAMPLE_THREADS) sample_tokens(const SampleArgs args, const Batch* batch) {
  await_previous_kernel();
  __shared__ int indices;
  if (blockIdx.x >= batch->outputs) return;
  if (threadIdx.x == 0) indices = 0;  // the sampler reduces before it counts
  WholeBlock team = {&indices};
  TokenSampler<WholeBlock>(team, args, batch->output[blockIdx.x], blockIdx.x).run();
}
