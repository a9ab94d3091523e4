// A layer's experts on a CUDA primary, around the matmuls:
//   post, fetch_experts, gate and up, activate, down, await_tiers, combine
// The plan's prefetches run in a second stream, from the end of fetch_experts to the next layer's
// fetch_experts. cpu/experts.cpp takes the same steps.
// EXPERTS, TOP_K and COMBINE_THREADS are set at compile time.
#include "kernels/cuda/exchange.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/rows.cuh"

// A large batch's operands, ahead of post().
KERNEL(256) send_operands(const ExpertsArgs args, const Batch* batch, int operand_bytes) {
  await_previous_kernel();
  copy_operands(args, batch->rows, operand_bytes, blockIdx.x * blockDim.x + threadIdx.x,
                gridDim.x * blockDim.x);
}

// The block calls action(entry, its id). A thread loads several at once, as each is a round trip to L2.
template <class Action>
INLINE void each_id(const short* ids, int entries, Action action) {
  constexpr int together = 8;
#pragma unroll 1
  for (int first = threadIdx.x; first < entries; first += together * blockDim.x) {
    short own[together];
#pragma unroll
    for (int i = 0; i < together; i++) own[i] = ids[min(first + i * int(blockDim.x), entries - 1)];
#pragma unroll
    for (int i = 0; i < together; i++) {
      if (first + i * blockDim.x < entries) action(first + i * blockDim.x, own[i]);
    }
  }
}

// One block. Rings the planner, takes its plan if an expert is lacking, and lists the primary's work.
// For a small batch it also sends the operands (operand_bytes > 0) and chooses the experts
// (gate.routers > 0), which saves two launches.
KERNEL(1024)
post(const ExpertsArgs args, const GateArgs gate, const Batch* batch, int operand_bytes, int item_rows) {
  __shared__ int counts[EXPERTS], cursors[EXPERTS], placed, items, misses, predictions, waits;
  __shared__ u32 predicted[EXPERTS];
  __shared__ i64 blobs[EXPERTS];
  const int rows = batch->rows, entries = rows * args.exchange.top_k, expert = threadIdx.x;
  const u32 step = batch->step;
  // The last layer's post edited the offsets, and L1 may be older than that.
  const i64* offsets = args.offsets + args.layer * EXPERTS;
  const i64 offset = expert < EXPERTS ? __ldcg(offsets + expert) : 0;
  const i64 next_offset = expert < EXPERTS && args.predictions ? __ldcg(offsets + EXPERTS + expert) : 0;
  Mailbox& mailbox = args.exchange.mailbox(args.layer);
  Work& work = work_of(args);
  if (expert < EXPERTS) counts[expert] = predicted[expert] = 0;
  if (threadIdx.x == 0) placed = items = misses = predictions = waits = 0;
  __syncthreads();
  await_previous_kernel();

  const auto count_entry = [&](int entry, short id) {
    mailbox.ids[entry] = id;
    atomicAdd(&counts[id], 1);
  };
  const int capacity = args.max_entries / TOP_K, choosers = 32 * gate.routers * capacity;
  int chosen = 0;
  if (threadIdx.x < choosers) {  // for an idle row too, so as not to wait for their count
    const int row = warp_index() % capacity, predicts = warp_index() >= capacity;
    chosen = choose_experts(gate, batch, predicts, row);
    if (row < rows && lane_index() < TOP_K && predicts)
      atomicAdd(&predicted[chosen], prediction_vote(lane_index()));
    if (row < rows && lane_index() < TOP_K && !predicts) count_entry(row * TOP_K + lane_index(), chosen);
  } else if (warp_index() == choosers / 32) {
    if (lane_index() == 0) waits = open_layer(args);
  } else {
    copy_operands(args, rows, operand_bytes, threadIdx.x - choosers - 32, blockDim.x - choosers - 32);
  }
  if (!gate.routers) {
    each_id(args.ids, entries, count_entry);
    each_id(args.predictions, args.predictions ? entries : 0,
            [&](int entry, short id) { atomicAdd(&predicted[id], prediction_vote(entry % TOP_K)); });
  }
  if (expert < EXPERTS) blobs[expert] = offset;
  __syncthreads();
  // Atomics shuffle the order of groups and of their entries, which no result depends on.
  const int count = expert < EXPERTS ? counts[expert] : 0;
  const u32 prediction = expert < EXPERTS ? predicted[expert] : 0;
  const int first = count ? cursors[expert] = atomicAdd(&placed, count) : 0;
  if (count && offset < 0) atomicAdd(&misses, 1);
  if (prediction) mailbox.prediction[atomicAdd(&predictions, 1)] = prediction_of(expert, prediction);
  if ((count && offset < 0) || (prediction && next_offset < 0)) waits = 1;
  __syncthreads();
  if (threadIdx.x == 0) {
    *reinterpret_cast<int4*>(&mailbox.rows) = {rows, misses, predictions, waits};
    __threadfence_system();  // after the barrier, so it covers the whole block's writes
    *static_cast<volatile u32*>(&mailbox.posted.stamp) = step;
    if (args.exchange.recording) {
      work.step = step;
      record(args, work.step, ROWS_OUT, 0, work.send_start_ns, clock_ns(), work.sent_bytes);
      work.sent_bytes = 0;
    }
  }
  // Only now, as the planner needs no weights.
  if (gate.routers && warp_index() < capacity) weigh_experts(gate, warp_index(), chosen);
  const auto place_entry = [&](int entry, short id) { order_of(args)[atomicAdd(&cursors[id], 1)] = entry; };
  if (entries > blockDim.x) {
    each_id(args.ids, entries, place_entry);
  } else if (const int entry = blockDim.x - 1 - threadIdx.x; entry < entries) {  // the first warp is busy
    place_entry(entry, args.ids[entry]);
  }
  if (waits) {
    if (warp_index() == 0) receive_plan(args, batch, blobs);
    __syncthreads();
  }
  if (count) work.on_host[expert] = blobs[expert] == ON_HOST;
  if (count && blobs[expert] >= 0) {
    Item* item = items_of(args) + atomicAdd(&items, divide_up(count, item_rows));
    for (int done = 0; done < count; done += item_rows)
      *item++ = {blobs[expert], first + done, min(item_rows, count - done)};
  }
  __syncthreads();
  if (threadIdx.x == 0) work.items = items;
  if (threadIdx.x == 0 && args.exchange.recording) work.listed_ns = clock_ns();
}

// The activation after gate and up matrices of unlike types, in the form that down takes.
// Grid: [items, strided].
KERNEL(256) activate(const ExpertsArgs args, int quantized) {
  await_previous_kernel();
  const int width = args.shape.width, items = work_of(args).items;
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item item = items_of(args)[index];
    const Epilogue gate_epilogue = expert_epilogue(args.shape, args.cache + item.blob, GATE_MATRIX);
    const Epilogue up_epilogue = expert_epilogue(args.shape, args.cache + item.blob, UP_MATRIX);
    const auto activated = [&](int row, float gate, float up) {
      return activate_gated(args.shape, finish_product(gate_epilogue, row, gate),
                            finish_product(up_epilogue, row, up));
    };
    for (int i = 4 * threadIdx.x; i < item.count * width; i += 4 * blockDim.x) {
      const i64 entry = order_of(args)[item.first + i / width];
      const int column = i % width;
      const float* source = args.gate_up + entry * width + column;
      const float4 gate = load4(source), up = load4(source + i64(args.max_entries) * width);
      const float4 out = {activated(column, gate.x, up.x), activated(column + 1, gate.y, up.y),
                          activated(column + 2, gate.z, up.z), activated(column + 3, gate.w, up.w)};
      if (quantized) {
        quantize_quarters(out,
                          reinterpret_cast<ActivationBlock*>(args.activated) + (entry * width + column) / 32);
      } else {
        store4(reinterpret_cast<float*>(args.activated) + entry * width + column, out);
      }
    }
  }
}

KERNEL(1) await_tiers(const ExpertsArgs args, const Batch* batch) {
  await_previous_kernel();
  finish_tiers(args, batch);
}

// Like finish_tiers, which another thread calls for the accounts.
INLINE void spin_for_tiers(const ExpertsArgs& args, const Batch* batch) {
  const Work& work = work_of(args);
  const int helpers = work.helpers;
  const u32 stamp = layer_stamp(batch->step, args.exchange.layers, args.layer);
  const auto spin = [&](const Doorbell& bell, Fault if_silent) {
    spin_until(args, if_silent, [&] { return read_volatile(bell.stamp) == stamp; });
  };
  if (work.cpu_groups) spin(args.exchange.header->computed, CPU_SILENT);
  for (int helper = 0; helper < args.exchange.helpers; helper++) {
    if (helpers >> helper & 1)
      spin(args.exchange.helper_queues[helper].computed, Fault(HELPER_SILENT + helper));
  }
}

// Without misses no kernel has noted when the experts began or ended.
INLINE void record_layer_end(const ExpertsArgs& args, i64 entered_ns, i64 arrived_ns) {
  const Work& work = work_of(args);
  const i64 start = max(work.listed_ns, work.experts_start_ns);
  record(args, work.step, COMPUTING, 0, start,
         work.experts_end_ns >= start ? work.experts_end_ns : entered_ns);
  record(args, work.step, COMBINING, 0, arrived_ns, clock_ns());
}

// Adds each row's experts in rank order. If norm.x is set, the norm that follows is done here too, with the
// row and the gain in shared memory. With `waits`, each block waits for the other tiers itself.
// Grid: [rows, and with `waits` a block that keeps the accounts].
// The 1 gives it the registers to read all ranks at once, each of which may cross the link.
KERNEL(COMBINE_THREADS, 1)
combine(const ExpertsArgs args, const NormArgs norm, const Batch* batch, int waits) {
  __shared__ float weights[TOP_K];
  __shared__ const float* products[TOP_K];
  const i64 row = blockIdx.x;
  const int hidden = args.shape.hidden, capacity = args.max_entries / TOP_K, rows = batch->rows;
  float *new_x = reinterpret_cast<float*>(shared_memory), *gain = new_x + hidden;
  if (norm.x && row < capacity) start_copies(gain, norm.gain, hidden * sizeof(float));
  if (row < rows && threadIdx.x < TOP_K) {  // post has ended, but L1 may be older than that
    const i64 entry = row * TOP_K + threadIdx.x;
    const bool on_host = read_volatile(work_of(args).on_host[__ldcg(args.ids + entry)]);
    weights[threadIdx.x] = __ldcg(args.weights + entry);
    products[threadIdx.x] = (on_host ? args.exchange.results : args.products) + entry * hidden;
  }
  await_previous_kernel();
  if (row >= capacity) {
    if (threadIdx.x == 0) finish_tiers(args, batch);
    return;
  }
  if (row >= rows) return finish_copies();
  const bool records = args.exchange.recording && threadIdx.x == 0 && row == rows - 1;
  const i64 entered_ns = records ? clock_ns() : 0;
  if (waits && threadIdx.x == 32) spin_for_tiers(args, batch);
  __syncthreads();
  const i64 arrived_ns = records ? clock_ns() : 0;

  for (int i = 4 * threadIdx.x; i < hidden; i += 4 * blockDim.x) {
    float* x = args.x + row * hidden + i;
    const float4 old = args.replaces ? float4{} : load4(x);
    float4 values[TOP_K], sum = {};
#pragma unroll
    for (int rank = 0; rank < TOP_K; rank++)
      values[rank] = __ldcv(reinterpret_cast<const float4*>(products[rank] + i));
    __threadfence_block();  // or the compiler would put off some loads until others have returned
#pragma unroll
    for (int rank = 0; rank < TOP_K; rank++) sum = fused(values[rank], weights[rank], sum);
    sum = fused(sum, args.scale, old);
    store4(x, sum);
    if (norm.x) store4(new_x + i, sum);
  }
  if (records) record_layer_end(args, entered_ns, arrived_ns);
  if (!norm.x) return;
  finish_copies();
  __syncthreads();
  write_norm(norm, new_x, gain, row);
}
