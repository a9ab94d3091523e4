// A layer's experts on a CUDA primary, around the matmuls. After post(), the graph forks:
//   hits:    gate and up, activate, down
//   misses:  receive_plan, fetch_experts, gate and up, activate, down
// and joins for await_cpu and combine. cpu/experts.cpp takes the same steps.
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/work.cuh"

// Totals are kept here and copied out, since reading host memory would cost a round trip.
__device__ i64 fetch_ns, fetch_bytes, wait_ns;
__device__ bool has_failed;

INLINE i64 clock_ns() {
  i64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// One thread spins. It gives up at the deadline or when anyone has set the fault, and so do all later waits.
INLINE bool await(const ExpertsArgs& args, const Window* window, Doorbell& bell, Fault if_silent) {
  const Exchange& exchange = args.exchange;
  const u32 stamp = layer_stamp(window->step, exchange.layers, args.layer);
  volatile u32& fault = exchange.header->fault;
  const i64 start = clock_ns();
  for (u32 polls = 1; !has_failed && *static_cast<volatile u32*>(&bell.stamp) != stamp; polls++) {
    if (polls % 256) continue;
    if (fault == NO_FAULT && clock_ns() - start > exchange.patience_ns) fault = if_silent;
    has_failed = fault != NO_FAULT;
  }
  exchange.header->counters.wait_ns = wait_ns += clock_ns() - start;
  return !has_failed;
}

INLINE void add_items(Item* items, int* total, i64 blob, int first, int count, int item_rows) {
  int index = atomicAdd(total, divide_up(count, item_rows));
  for (int done = 0; done < count; done += item_rows) items[index++] = {blob, first + done, min(item_rows, count - done)};
}

INLINE void copy_operands(const ExpertsArgs& args, int rows, int operand_bytes, int first, int stride) {
  const uint4* source = reinterpret_cast<const uint4*>(args.operand);
  uint4* target = reinterpret_cast<uint4*>(args.exchange.operands);
  for (int i = first; i < rows * (operand_bytes / 16); i += stride) target[i] = source[i];
}

// A wide window's operands, ahead of post().
KERNEL(256) send_operands(const ExpertsArgs args, const Window* window, int operand_bytes) {
  copy_operands(args, window->rows, operand_bytes, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

// One block. Groups the entries, lists the hits, and rings the planner. For a narrow window it also sends the
// operands (operand_bytes > 0) and chooses the experts (gate.ids is set), which saves two launches.
KERNEL(1024) post(const ExpertsArgs args, const GateArgs gate, const Window* window, int operand_bytes, int item_rows) {
  __shared__ int counts[EXPERTS], cursors[EXPERTS], placed, hit_items, misses;
  const int rows = window->rows, entries = rows * args.exchange.top_k, expert = threadIdx.x;
  const i64 offset = expert < EXPERTS ? args.offsets[args.layer * EXPERTS + expert] : 0;
  Mailbox& mailbox = args.exchange.mailbox(args.layer);
  Work& work = work_of(args);

  copy_operands(args, rows, operand_bytes, blockDim.x - 1 - threadIdx.x, blockDim.x);
  if (gate.ids && warp_index() < rows) choose_experts(gate, warp_index());
  if (expert < EXPERTS) counts[expert] = 0;
  if (threadIdx.x == 0) placed = hit_items = misses = 0;
  __syncthreads();
  for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
    const short id = args.ids[entry];
    mailbox.ids[entry] = id;
    atomicAdd(&counts[id], 1);
  }
  __syncthreads();
  // Atomics shuffle the order of groups and of their entries, which no result depends on.
  if (expert < EXPERTS && counts[expert]) {
    const int first = cursors[expert] = atomicAdd(&placed, counts[expert]);
    work.first[expert] = first;
    work.count[expert] = counts[expert];
    work.on_host[expert] = offset < 0;
    if (offset < 0) {
      atomicAdd(&misses, 1);
    } else {
      add_items(items_of(args, HITS), &hit_items, offset, first, counts[expert], item_rows);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    work.items[HITS] = hit_items;
    work.items[FETCHED] = work.cpu_groups = work.fetches = 0;
    work.misses = mailbox.misses = misses;
    mailbox.rows = rows;
    __threadfence_system();  // after the barrier, so it covers the whole block's writes
    *static_cast<volatile u32*>(&mailbox.posted.stamp) = window->step;
  }
  for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
    order_of(args)[atomicAdd(&cursors[args.ids[entry]], 1)] = entry;
  }
}

// One warp. Waits for the plan if an expert is missing, applies its edits, and lists the fetched experts.
KERNEL(32) receive_plan(const ExpertsArgs args, const Window* window, int item_rows) {
  Work& work = work_of(args);
  if (work.misses == 0) return;
  const bool arrived = threadIdx.x == 0 && await(args, window, args.exchange.header->planned, PLANNER_SILENT);
  if (!__any_sync(WHOLE_WARP, arrived)) return;

  const Plan& plan = args.exchange.header->plan;
  const auto read_fetch = [&](int index) {
    union {
      uint4 halves[2];
      Fetch fetch;
    } copy;
    for (int half = 0; half < 2; half++) copy.halves[half] = __ldcv(reinterpret_cast<const uint4*>(plan.fetch + index) + half);
    return copy.fetch;
  };
  // The first fetches are read before their number is known: one round trip, not two.
  const int2 totals = __ldcv(reinterpret_cast<const int2*>(&plan.fetches));
  const Fetch early = read_fetch(threadIdx.x);
  for (int index = threadIdx.x; index < totals.x; index += 32) {
    const Fetch fetch = work.fetch[index] = index < 32 ? early : read_fetch(index);
    if (fetch.victim >= 0) {
      args.offsets[fetch.victim] = -1;
      args.offsets[args.layer * EXPERTS + fetch.expert] = fetch.target;
    }
    if (fetch.computes) {
      work.on_host[fetch.expert] = false;
      add_items(items_of(args, FETCHED), &work.items[FETCHED], fetch.target, work.first[fetch.expert],
                work.count[fetch.expert], item_rows);
    }
  }
  if (threadIdx.x == 0) {
    work.fetches = totals.x;
    work.cpu_groups = totals.y;
    work.fetch_start_ns = clock_ns();
  }
}

// Copies experts over PCIe. A kernel can do so inside the graph, where a DMA would need a call from the host.
KERNEL(256) fetch_experts(const ExpertsArgs args) {
  constexpr int in_flight = 4;
  const Work& work = work_of(args);
  const int pieces = args.shape.blob_bytes / 16, threads = gridDim.x * blockDim.x;
  for (int index = 0; index < work.fetches; index++) {
    const uint4* source = reinterpret_cast<const uint4*>(args.arena + work.fetch[index].source);
    uint4* target = reinterpret_cast<uint4*>(args.cache + work.fetch[index].target);
    for (int first = blockIdx.x * blockDim.x + threadIdx.x; first < pieces; first += in_flight * threads) {
      uint4 values[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; i++) {
        if (first + i * threads < pieces) values[i] = __ldcs(source + first + i * threads);
      }
#pragma unroll
      for (int i = 0; i < in_flight; i++) {
        if (first + i * threads < pieces) target[first + i * threads] = values[i];
      }
    }
  }
}

// SwiGLU, in the form that the down matrix takes. Grid: [items, strided].
KERNEL(256) activate(const ExpertsArgs args, int branch, int quantized) {
  const int width = args.shape.width, items = work_of(args).items[branch];
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item item = items_of(args, branch)[index];
    for (int i = 4 * threadIdx.x; i < item.count * width; i += 4 * blockDim.x) {
      const i64 entry = order_of(args)[item.first + i / width];
      const int column = i % width;
      const float* source = args.gate_up + 2 * entry * width + column / 32 * 64 + column % 32;
      const float4 gate = load4(source), up = load4(source + 32);
      const float4 out = {swiglu(gate.x, up.x), swiglu(gate.y, up.y), swiglu(gate.z, up.z), swiglu(gate.w, up.w)};
      if (quantized) {
        quantize_quarters(out, reinterpret_cast<ActivationBlock*>(args.activated) + (entry * width + column) / 32);
      } else {
        store4(reinterpret_cast<float*>(args.activated) + entry * width + column, out);
      }
    }
  }
}

INLINE void finish_tiers(const ExpertsArgs& args, const Window* window) {
  const Work& work = work_of(args);
  ExchangeHeader& header = *args.exchange.header;
  if (work.fetches) {
    header.counters.fetch_ns = fetch_ns += clock_ns() - work.fetch_start_ns;
    header.counters.fetch_bytes = fetch_bytes += work.fetches * args.shape.blob_bytes;
  }
  if (work.cpu_groups) await(args, window, header.computed, CPU_SILENT);
}

KERNEL(1) await_cpu(const ExpertsArgs args, const Window* window) { finish_tiers(args, window); }

// Adds each row's experts in rank order. Grid: [rows]. A grid of one block does its own waiting.
// If norm.x is set, the norm that follows is done here too.
KERNEL(ROW_THREADS) combine(const ExpertsArgs args, const NormArgs norm, const Window* window) {
  __shared__ float weights[MAX_TOP_K];
  __shared__ const float* products[MAX_TOP_K];
  const i64 row = blockIdx.x;
  const int hidden = args.shape.hidden, top_k = args.exchange.top_k;
  if (row >= window->rows) return;
  if (threadIdx.x < top_k) {
    const i64 entry = row * top_k + threadIdx.x;
    weights[threadIdx.x] = args.weights[entry];
    products[threadIdx.x] = (work_of(args).on_host[args.ids[entry]] ? args.exchange.results : args.products) + entry * hidden;
  }
  if (gridDim.x == 1 && threadIdx.x == 32) finish_tiers(args, window);
  __syncthreads();

  for (int i = 4 * threadIdx.x; i < hidden; i += 4 * ROW_THREADS) {
    float4 values[MAX_TOP_K], sum = {};
#pragma unroll
    for (int rank = 0; rank < MAX_TOP_K; rank++) {
      if (rank < top_k) values[rank] = __ldcv(reinterpret_cast<const float4*>(products[rank] + i));
    }
#pragma unroll
    for (int rank = 0; rank < MAX_TOP_K; rank++) {
      if (rank < top_k) sum = fused(values[rank], weights[rank], sum);
    }
    float* x = args.x + row * hidden + i;
    store4(x, fused(sum, args.scale, load4(x)));
  }
  if (norm.x) normalize_row(norm, row, row);  // each thread reads back only what it wrote
}
