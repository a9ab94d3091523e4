// A gate's logits for many rows. Lane l adds the four columns from 4 * l on of every 128, and then the warp
// adds its lanes. gate_small in trunk.cu does the same. EXPERTS and WIDTH are set at compile time.
#include "kernels/cuda/common.cuh"

constexpr int WARP_COLUMNS = 128;

// Like warp_sum for each value, but at every distance a lane keeps only half of them. In the end it has those
// from Count * lane / 32 on.
template <int Count, int Distance = 16>
INLINE void spread_sums(float* values) {
  const bool upper = Count > 1 && (lane_index() & Distance);
#pragma unroll
  for (int i = 0; i < (Count + 1) / 2; i++) {
    const float low = values[i], high = values[i + Count / 2];
    values[i] = (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, Distance);
  }
  if constexpr (Distance > 1) spread_sums<(Count + 1) / 2, Distance / 2>(values);
}

// A warp takes GATE_TILE rows and GATE_TILE experts. A block has GATE_WARPS side by side, which share rows
// through L1.
template <bool Norms>
INLINE void gate_logits(const GateArgs& args, const Router& router, int rows) {
  const int first_row = GATE_TILE * blockIdx.y;
  const int first_expert = GATE_TILE * (blockIdx.x * GATE_WARPS + warp_index());
  if (first_row >= rows || first_expert >= EXPERTS) return;
  const float *x = router.x + i64(first_row) * WIDTH, *matrix = router.matrix + first_expert * WIDTH;
  const int last_row = rows - 1 - first_row,
            last_expert = EXPERTS % GATE_TILE ? EXPERTS - 1 - first_expert : GATE_TILE;
  float4 inputs[GATE_TILE] = {};
  float sums[GATE_TILE * GATE_TILE] = {}, squares[GATE_TILE] = {};
#pragma unroll 1
  for (int i = 4 * lane_index(); i < WIDTH; i += WARP_COLUMNS) {
    const int ahead = i + 2 * WARP_COLUMNS;  // a lane asks for one of a row's four lines
    if (ahead < WIDTH)
      prefetch_line(reinterpret_cast<const u8*>(x + min(lane_index() % 8, last_row) * WIDTH + ahead));
    const float4 gain = Norms ? load4(router.gain + i) : float4{};
#pragma unroll
    for (int row = 0; row < GATE_TILE; row++) {
      if (row <= last_row) inputs[row] = load4(x + i + row * WIDTH);
      if (Norms) squares[row] = add_products(inputs[row], inputs[row], squares[row]);
    }
#pragma unroll
    for (int expert = 0; expert < GATE_TILE; expert++) {
      float4 weights = load4(matrix + i + min(expert, last_expert) * WIDTH);
      if (Norms) weights = {weights.x * gain.x, weights.y * gain.y, weights.z * gain.z, weights.w * gain.w};
#pragma unroll
      for (int row = 0; row < GATE_TILE; row++)
        sums[row * GATE_TILE + expert] = add_products(inputs[row], weights, sums[row * GATE_TILE + expert]);
    }
  }
  spread_sums<GATE_TILE * GATE_TILE>(sums);
  if (Norms) spread_sums<GATE_TILE>(squares);
  const float factor = Norms ? rsqrtf(squares[0] / WIDTH + args.epsilon) : 1.0f;
#pragma unroll
  for (int i = 0; i < (GATE_TILE * GATE_TILE + 31) / 32; i++) {
    const int own = GATE_TILE * GATE_TILE * lane_index() / 32 + i, row = first_row + own / GATE_TILE,
              expert = first_expert + own % GATE_TILE;
    if (row >= rows || expert >= EXPERTS) continue;
    const float logit = sums[i] * factor;
    router.logits[row * EXPERTS + expert] = router.bias ? logit + router.bias[expert] : logit;
  }
}

// Grid: [experts][rows][routers].
KERNEL(32 * GATE_WARPS) gate_gemm(const GateArgs args, const Batch* batch) {
  await_previous_kernel();
  const Router router = blockIdx.z ? args.router[1] : args.router[0];
  router.gain ? gate_logits<true>(args, router, batch->rows) : gate_logits<false>(args, router, batch->rows);
}
