// One row's experts when the cache holds them all. Nobody needs to plan for them, so two kernels do
// the whole layer. EXPERTS and TOP_K are set at compile time, and so is each kernel's format and the threads
// that a processor must have registers for.
#include "kernels/cuda/exchange.cuh"
#include "kernels/cuda/expert_gemv.cuh"
#include "kernels/cuda/rows.cuh"

// One warp lists each entry's blob for add_down, and tells the planner, which only counts.
INLINE void post_routing(const ExpertsArgs& args, const GateArgs& gate, const Batch* batch) {
  const u32 step = batch->step;
  wait_for_previous_kernel();
  const int rank = lane_index(), expert = choose_experts(gate, batch, false, 0);
  if (rank < TOP_K) items_of(args)[rank].blob = args.offsets[args.layer * EXPERTS + expert];
  weigh_experts(gate, 0, expert);
  __threadfence();  // add_down reads the list and the weights before it waits for this kernel
  __syncwarp();
  release_next_kernel();
  Mailbox& mailbox = args.exchange.mailbox(args.layer);
  if (rank < TOP_K) mailbox.ids[rank] = expert;
  __syncwarp();
  if (rank > 0) return;
  *reinterpret_cast<int4*>(&mailbox.rows) = {1, 0, 0, 0};
  __threadfence_system();  // after the barrier, so it covers the whole warp's writes
  *static_cast<volatile u32*>(&mailbox.posted.stamp) = step;
  if (!args.exchange.recording) return;
  const i64 now = work_of(args).listed_ns = clock_ns();
  record(args, step, ROWS_OUT, 0, now, now);
}

// Gate, up and the activation. Each block finds its own expert. Grid: [width / 32][1 + TOP_K].
KERNEL(GATE_THREADS)
route_gate_up(const ExpertsArgs args, const Batch* batch, const GateArgs gate) {
  __shared__ i64 offsets[EXPERTS];
  __shared__ int expert;
  if (blockIdx.y == 0) {
    if (blockIdx.x == 0 && warp_index() == 0) post_routing(args, gate, batch);
    return;
  }
  const int rank = blockIdx.y - 1;
  // The first warp waits for the logits alone.
  for (int i = blockDim.x - 1 - threadIdx.x; i < EXPERTS; i += blockDim.x)
    offsets[i] = __ldcg(args.offsets + args.layer * EXPERTS + i);
  const GateAndUp<GATE_FORMAT> product(args);
  await_previous_kernel();
  product.start_input(0);
  if (warp_index() == 0) {  // for every rank, or an earlier block's weights would hold up this one's search
    const Router& router = gate.router[0];
    const int ranked = ranked_experts(gate, router, RowRouting(gate, router, false, 0), batch, 0);
    if (lane_index() == rank) expert = ranked;
  }
  finish_copies();
  __syncthreads();
  product.run(args.cache + offsets[expert], rank, DOWN_FORMAT::quantized, [] {});
}

// A block multiplies the same tiles of all the down matrices, and adds them to x in rank order.
// Grid: [parts of `tiles` tiles].
KERNEL(DOWN_THREADS)
add_down(const ExpertsArgs args, const Batch* batch, int down_offset, int tiles) {
  using Format = DOWN_FORMAT;
  __shared__ const u8* blobs[TOP_K];
  __shared__ float weights[TOP_K], old[DOWN_THREADS];
  const ExpertLayer& shape = args.shape;
  const int first = blockIdx.x * tiles, count = min(tiles, shape.hidden / TILE_ROWS - first);
  const Gemv gemv(shape.width, count * TOP_K);  // its tiles are [count][TOP_K]
  const int input_bytes = operand_bytes<Format>(shape.width);
  const auto start_loads = [&] { start_copies(gemv.staged(1), args.activated, TOP_K * input_bytes); };
  if (INPUTS_FIRST) start_loads();
  if (threadIdx.x < TOP_K) {
    blobs[threadIdx.x] = args.cache + __ldcg(&items_of(args)[threadIdx.x].blob);
    weights[threadIdx.x] = __ldcg(args.weights + threadIdx.x);
  }
  __syncthreads();

  const int column = first * TILE_ROWS + threadIdx.x;  // that this thread finishes
  const bool finishes = threadIdx.x < count * TILE_ROWS;
  float* x = args.x + column;
  gemv.multiply<Format, 1>(
      [&](int tile) {
        return blobs[tile % TOP_K] + down_offset + (first + tile / TOP_K) * tile_bytes<Format>(shape.width);
      },
      [&](int tile) { return gemv.staged(1) + tile % TOP_K * input_bytes; }, 0,
      [&] {
        await_previous_kernel();
        if (!INPUTS_FIRST) start_loads();
        if (finishes && !args.replaces) start_copy(old + threadIdx.x, x);
        finish_copies();
        __syncthreads();
      });
  // Each product replaces the sum of its first span.
  for (int i = threadIdx.x; i < count * TOP_K * TILE_ROWS; i += blockDim.x) {
    const int tile = i / TILE_ROWS, weight_row = (first + tile / TOP_K) * TILE_ROWS + i % TILE_ROWS;
    gemv.sums(0)[i] = finish_expert(args, blobs[tile % TOP_K], DOWN_MATRIX, weight_row, gemv.total(0, i));
  }
  __syncthreads();
  if (!finishes) return;
  const float* products =
      gemv.sums(0) + threadIdx.x / TILE_ROWS * TOP_K * TILE_ROWS + threadIdx.x % TILE_ROWS;
  float sum = 0;
#pragma unroll
  for (int rank = 0; rank < TOP_K; rank++) sum = fused(products[rank * TILE_ROWS], weights[rank], sum);
  *x = fused(sum, args.scale, args.replaces ? 0.0f : old[threadIdx.x]);
  if (args.exchange.recording && column == 0)
    record(args, batch->step, COMPUTING, 0, work_of(args).listed_ns, clock_ns());
}
