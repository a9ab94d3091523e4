// The small kernels of the trunk: the window, norms, the gate and sampling.
#include "kernels/cuda/rows.cuh"

// Brings the window from host memory, for at most `rows` rows.
KERNEL(256) load_window(const uint4* host, uint4* device, int rows) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < (sizeof(Window) + (rows - 1) * sizeof(Row)) / 16) device[index] = __ldcv(host + index);
}

// Grid: [rows or outputs].
KERNEL(ROW_THREADS) norm_rows(const NormArgs args, const Window* window) {
  const int row = blockIdx.x;
  if (row >= (args.outputs_only ? window->outputs : window->rows)) return;
  normalize_row(args, args.outputs_only ? window->output[row].row : row, row);
}

// A warp takes Size rows and Size experts. Each logit is summed alike for any Size.
template <int Size>
INLINE void gate_logits(const GateArgs& args, int first_row, int rows, int first_expert) {
  if (first_row >= rows || first_expert >= EXPERTS) return;
  float sums[Size][Size] = {};
#pragma unroll(Size == 1 ? 16 : 2)
  for (int i = 4 * lane_index(); i < args.width; i += 128) {
    float4 inputs[Size], weights[Size];
#pragma unroll
    for (int j = 0; j < Size; j++) {
      inputs[j] = load4(args.x + i64(min(first_row + j, rows - 1)) * args.width + i);
      weights[j] = load4(args.matrix + min(first_expert + j, EXPERTS - 1) * args.width + i);
    }
#pragma unroll
    for (int j = 0; j < Size * Size; j++) {
      sums[j / Size][j % Size] = add_products(inputs[j / Size], weights[j % Size], sums[j / Size][j % Size]);
    }
  }
#pragma unroll
  for (int j = 0; j < Size * Size; j++) {
    const int row = first_row + j / Size, expert = first_expert + j % Size;
    const float logit = warp_sum(sums[j / Size][j % Size]);
    if (lane_index() == 0 && row < rows && expert < EXPERTS) args.logits[row * EXPERTS + expert] = logit;
  }
}

// Grid: [experts][rows].
KERNEL(32) gate_narrow(const GateArgs args, const Window* window) {
  gate_logits<1>(args, blockIdx.y, window->rows, blockIdx.x);
}

// Grid: [experts / 16][rows / 4].
KERNEL(128) gate_wide(const GateArgs args, const Window* window) {
  gate_logits<4>(args, 4 * blockIdx.y, window->rows, 16 * blockIdx.x + 4 * warp_index());
}

// Grid: [rows, a warp each].
KERNEL(128) gate_choose(const GateArgs args, const Window* window) {
  const int row = 4 * blockIdx.x + warp_index();
  if (row < window->rows) choose_experts(args, row);
}

constexpr int PICK_THREADS = 1024;

INLINE u32 block_max(u32 value, u32* scratch) {
  value = warp_max(value);
  __syncthreads();
  if (lane_index() == 0) scratch[warp_index()] = value;
  __syncthreads();
  return warp_max(scratch[lane_index()]);
}

// Grid: [outputs].
KERNEL(PICK_THREADS) pick_tokens(const PickArgs args, const Window* window) {
  __shared__ u32 scratch[PICK_THREADS / 32];
  if (blockIdx.x >= window->outputs) return;
  const Output output = window->output[blockIdx.x];
  const float* logits = args.logits + i64(blockIdx.x) * args.vocabulary;

  constexpr int in_flight = 16;
  float best = minus_infinity(), largest = best, spoiled = 0;
  int best_token = 0;
  for (int first = threadIdx.x; first < args.vocabulary; first += in_flight * PICK_THREADS) {
    float values[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; i++) values[i] = logits[min(first + i * PICK_THREADS, args.vocabulary - 1)];
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      const int token = min(first + i * PICK_THREADS, args.vocabulary - 1);
      const float score = sampling_score(values[i], u32(token), output);
      best_token = score > best ? token : best_token;
      best = fmaxf(best, score);
      largest = fmaxf(largest, values[i]);
      spoiled += values[i] * 0.0f;
    }
  }
  const bool is_best = ordered_key(best) == block_max(ordered_key(best), scratch);
  Pick pick = {args.vocabulary - int(block_max(is_best ? args.vocabulary - best_token : 0, scratch)), 0};
  if (__syncthreads_or(spoiled != 0)) pick.token = -1;

  if (output.target >= 0) {
    const u32 key = block_max(ordered_key(largest), scratch);
    const float peak = from_bits(key >> 31 ? key & 0x7FFFFFFFu : ~key);
    float sum = 0;
    for (int token = threadIdx.x; token < args.vocabulary; token += PICK_THREADS) sum += exponential(logits[token] - peak);
    __syncthreads();
    pick.logprob = logits[output.target] - peak - logarithm(block_sum(sum, reinterpret_cast<float*>(scratch)));
  }
  if (threadIdx.x == 0) args.picks[blockIdx.x] = pick;
}
