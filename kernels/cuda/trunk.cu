// The small kernels of the trunk: the batch, norms and the gate.
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/rows.cuh"

// Brings the batch from host memory, for at most `rows` rows.
KERNEL(256) load_batch(const uint4* host, uint4* device, int rows) {
  await_previous_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < (sizeof(Batch) + (rows - 1) * sizeof(Row)) / 16) device[index] = __ldcv(host + index);
}

// With `copies_gain`, shared memory has room for the gain. Grid: [rows or outputs].
KERNEL(ROW_THREADS) norm_rows(const NormArgs args, const Batch* batch, int copies_gain) {
  if (copies_gain) start_copies(shared_memory, args.gain, args.width * sizeof(float));
  const float* gain = copies_gain ? reinterpret_cast<const float*>(shared_memory) : args.gain;
  const int row = blockIdx.x;
  const bool is_idle = args.outputs_only ? row >= batch->outputs : row > 0 && row >= batch->rows;
  const i64 source = args.outputs_only && !is_idle ? batch->output[row].row : row;
  await_previous_kernel();
  if (is_idle) return finish_copies();
  write_norm(args, args.x + source * args.width, gain, row);
}

INLINE Router router_of(const GateArgs& args) { return blockIdx.z ? args.router[1] : args.router[0]; }

// Each of the first `warps` warps takes one logit, which it sums as gate_gemm does. If a router has a gain,
// the block norms its input first. One more block then does the whole op `norm`, if that is given.
// Grid: [experts / warps, and that one][rows][routers]. Shared memory: a row of x, and the gain.
KERNEL(ROW_THREADS) gate_small(const GateArgs args, const NormArgs norm, int warps) {
  constexpr int held = 16;
  const Router router = router_of(args);
  const int row = blockIdx.y, expert = blockIdx.x * warps + warp_index();
  float *x = reinterpret_cast<float*>(shared_memory), *gain = x + args.width;
  const auto start_loads = [&] {
    start_copies(x, router.x + row * args.width, args.width * sizeof(float));
    if (router.gain) start_copies(gain, router.gain, args.width * sizeof(float));
  };
  if (INPUTS_FIRST) start_loads();

  const bool multiplies = warp_index() < warps && expert < EXPERTS;
  const int width = multiplies ? args.width : 0;
  const float* matrix = router.matrix + expert * args.width;
  float4 weights[held];
  const auto load_row = [&](int first) {
#pragma unroll
    for (int i = 0; i < held; i++) {
      if (first + 128 * i < width)
        weights[i] = __ldcg(reinterpret_cast<const float4*>(matrix + first + 128 * i));
    }
  };
  load_row(4 * lane_index());
  prefetch(matrix + 128 * held, (width - 128 * held) * int(sizeof(float)), lane_index(), 32);
  const float bias = multiplies && router.bias ? router.bias[expert] : 0.0f;

  await_previous_kernel();
  if (!INPUTS_FIRST) start_loads();
  finish_copies();
  __syncthreads();
  if (blockIdx.x * warps >= EXPERTS) {
    if (blockIdx.z == 0) write_norm(norm, x, gain, row);
    return;
  }
  if (router.gain) {
    normalize(x, gain, args.width, args.epsilon, [&](int column, Eight normed, bool inside) {
      if (inside) normed.store(x + column);
    });
    __syncthreads();
  }
  if (!multiplies) return;
  float sum = 0;
#pragma unroll 1
  for (int first = 4 * lane_index(); first < width; first += 128 * held) {
    if (first >= 128 * held) load_row(first);
#pragma unroll
    for (int i = 0; i < held; i++) {
      if (first + 128 * i < width) sum = add_products(load4(x + first + 128 * i), weights[i], sum);
    }
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) router.logits[row * EXPERTS + expert] = router.bias ? sum + bias : sum;
}

// Grid: [rows, a warp each][routers].
KERNEL(128) gate_choose(const GateArgs args, const Batch* batch) {
  await_previous_kernel();
  const int row = 4 * blockIdx.x + warp_index();
  if (row >= batch->rows) return;
  const int chosen = choose_experts(args, batch, blockIdx.y, row);
  if (blockIdx.y == 0) weigh_experts(args, row, chosen);
}
