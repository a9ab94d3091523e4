// A layer's experts on a CUDA primary, around the matmuls:
//   post, fetch_experts, gate and up, activate, down, await_tiers, combine
// The plan's prefetches run in a second stream, from the end of fetch_experts to the next layer's
// fetch_experts. cpu/experts.cpp takes the same steps.
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/work.cuh"

// One thread calls it, as the activity ends.
INLINE void record(const ExpertsArgs& args, u32 step, Activity activity, i64 ready_ns, i64 start_ns,
                   i64 end_ns, i64 bytes = 0) {
  if (!args.exchange.recording) return;
  args.exchange.recording->lanes[PRIMARY_LANE].put(
      atomicAdd(&work_of(args).spans, u64(1)),
      {activity, short(args.layer), step, ready_ns, start_ns, end_ns, bytes});
}

template <class Word>
INLINE Word read_volatile(const Word& word) {
  return *static_cast<const volatile Word*>(&word);
}

// One thread spins. It gives up at the deadline or when anyone has set the fault, and so do all later waits.
// The deadline goes by the worker's clock, as the GPU's own runs on while every process is paused.
template <class IsOver>
INLINE bool spin_until(const ExpertsArgs& args, Fault if_silent, IsOver is_over) {
  ExchangeHeader& header = *args.exchange.header;
  Work& work = work_of(args);
  if (work.has_failed) return false;
  i64 start_ns = -1;
  for (u32 polls = 1; !is_over(); polls++) {
    if (polls % 256) continue;
    const i64 awake_ns = read_volatile(header.awake_ns);
    if (start_ns < 0) start_ns = awake_ns;
    if (read_volatile(header.fault) == NO_FAULT) {
      if (awake_ns - start_ns <= args.exchange.patience_ns) continue;
      *static_cast<volatile u32*>(&header.fault) = if_silent;
    }
    work.has_failed = true;
    return false;
  }
  return true;
}

INLINE bool await(const ExpertsArgs& args, const Batch* batch, Doorbell& bell, Fault if_silent) {
  const u32 stamp = layer_stamp(batch->step, args.exchange.layers, args.layer);
  const i64 start = clock_ns();
  const bool rang = spin_until(args, if_silent, [&] { return read_volatile(bell.stamp) == stamp; });
  const i64 end = clock_ns();
  args.exchange.header->counters.wait_ns = work_of(args).wait_ns += end - start;
  record(args, batch->step, if_silent == PLANNER_SILENT ? AWAIT_PLAN : AWAIT_ROWS, 0, start, end);
  return rang;
}

INLINE void copy_operands(const ExpertsArgs& args, int rows, int operand_bytes, int first, int stride) {
  if (args.exchange.helpers && first == 0 && operand_bytes)
    args.exchange.mailbox(args.layer).operand_bytes = operand_bytes;
  if (args.exchange.recording && first == 0 && !work_of(args).sent_bytes) {
    work_of(args).send_start_ns = clock_ns();
    work_of(args).sent_bytes = i64(rows) * operand_bytes;
  }
  const uint4* source = reinterpret_cast<const uint4*>(args.operand);
  uint4* target = reinterpret_cast<uint4*>(args.exchange.operands);
  for (int i = first; i < rows * (operand_bytes / 16); i += stride) target[i] = source[i];
}

// A large batch's operands, ahead of post().
KERNEL(256) send_operands(const ExpertsArgs args, const Batch* batch, int operand_bytes) {
  await_previous_kernel();
  copy_operands(args, batch->rows, operand_bytes, blockIdx.x * blockDim.x + threadIdx.x,
                gridDim.x * blockDim.x);
}

// One warp. Waits for the plan, copies its fetches, and applies its edits. blobs: [EXPERTS], this layer's
// offsets.
INLINE void receive_plan(const ExpertsArgs& args, const Batch* batch, i64* blobs) {
  const bool arrived = threadIdx.x == 0 && await(args, batch, args.exchange.header->planned, PLANNER_SILENT);
  if (!__any_sync(WHOLE_WARP, arrived)) return;

  const Plan& plan = args.exchange.header->plan;
  const auto read_fetch = [&](int index) {
    union {
      uint4 quarters[4];
      Fetch fetch;
    } copy;
    static_assert(sizeof(Fetch) == sizeof copy.quarters);
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++)
      copy.quarters[quarter] = __ldcv(reinterpret_cast<const uint4*>(plan.fetch + index) + quarter);
    return copy.fetch;
  };
  // The first fetches are read before their number is known: one round trip, not two.
  constexpr int early_fetches = 7;
  const int4 totals = __ldcv(reinterpret_cast<const int4*>(&plan.fetches));
  const Fetch early = read_fetch(min(lane_index(), early_fetches - 1));
  const u32 by_peer =
      args.exchange.peers && 32 * lane_index() < EXPERTS ? __ldcv(plan.by_peer + lane_index()) : 0;
  for (u32 bits = by_peer; bits; bits &= bits - 1) blobs[32 * lane_index() + __ffs(bits) - 1] = BY_PEER;
  Copies& copies = work_of(args).copies[args.layer % 2];
  for (int index = threadIdx.x; index < totals.x + totals.y; index += 32) {
    const Fetch fetch = copies.fetch[index] = index < early_fetches ? early : read_fetch(index);
    if (fetch.victim >= 0) args.offsets[fetch.victim] = -1;
    if (fetch.stays) args.offsets[fetch.key] = fetch.target;
    if (index < totals.x) blobs[fetch.key % EXPERTS] = fetch.target;
  }
  if (threadIdx.x == 0) {
    copies.fetches = totals.x;
    copies.prefetches = totals.y;
    work_of(args).cpu_groups = totals.z;
    work_of(args).helpers = totals.w;
  }
}

INLINE int elapsed_ns(i64 from, i64 to) { return max(min(to - from, 1'000'000'000LL), 0LL); }

// One block. Rings the planner, takes its plan if an expert is lacking, and lists the primary's work.
// For a small batch it also sends the operands (operand_bytes > 0) and chooses the experts
// (gate.routers > 0), which saves two launches.
KERNEL(1024)
post(const ExpertsArgs args, const GateArgs gate, const Batch* batch, int operand_bytes, int item_rows) {
  await_previous_kernel();
  __shared__ int counts[EXPERTS], predicted[EXPERTS], cursors[EXPERTS], placed, items, misses, predictions,
      waits;
  __shared__ i64 blobs[EXPERTS];
  const int rows = batch->rows, entries = rows * args.exchange.top_k, expert = threadIdx.x;
  const i64* offsets = args.offsets + args.layer * EXPERTS;
  const i64 offset = expert < EXPERTS ? offsets[expert] : 0;
  const i64 next_offset = expert < EXPERTS && args.predictions ? offsets[EXPERTS + expert] : 0;
  Mailbox& mailbox = args.exchange.mailbox(args.layer);
  Work& work = work_of(args);

  if (threadIdx.x == blockDim.x - 1) {
    mailbox.experts_ns = elapsed_ns(work.experts_start_ns, work.experts_end_ns);
    mailbox.trunk_ns = elapsed_ns(work.layer_end_ns, clock_ns());
    mailbox.prefetch_ns = elapsed_ns(work.experts_start_ns, clock_ns());
    work.copies[args.layer % 2].fetches = work.copies[args.layer % 2].prefetches = 0;
    work.cpu_groups = work.helpers = 0;
    if (args.exchange.peers) {
      mailbox.operand_at = args.operand - args.cache;
      mailbox.products_at = reinterpret_cast<u8*>(args.products) - args.cache;
    }
    placed = items = misses = predictions = waits = 0;
  }
  copy_operands(args, rows, operand_bytes, blockDim.x - 1 - threadIdx.x, blockDim.x);
  if (warp_index() < gate.routers * rows)
    choose_experts(gate, batch, warp_index() >= rows, warp_index() % rows);
  if (expert < EXPERTS) {
    counts[expert] = predicted[expert] = 0;
    blobs[expert] = offset;
  }
  __syncthreads();
  for (int entry = threadIdx.x; entry < entries; entry += blockDim.x) {
    const short id = args.ids[entry];
    if (args.predictions) atomicAdd(&predicted[args.predictions[entry]], 1);
    mailbox.ids[entry] = id;
    atomicAdd(&counts[id], 1);
  }
  __syncthreads();
  // Atomics shuffle the order of groups and of their entries, which no result depends on.
  const int count = expert < EXPERTS ? counts[expert] : 0,
            prediction = expert < EXPERTS ? predicted[expert] : 0;
  const int first = count ? cursors[expert] = atomicAdd(&placed, count) : 0;
  if (count && offset < 0) atomicAdd(&misses, 1);
  if (prediction)
    mailbox.prediction[atomicAdd(&predictions, 1)] = {u16(expert), u16(min(prediction, 0xFFFF))};
  if ((count && offset < 0) || (prediction && next_offset < 0)) waits = 1;
  __syncthreads();
  if (threadIdx.x == 0) {
    *reinterpret_cast<int4*>(&mailbox.rows) = {rows, misses, predictions, waits};
    __threadfence_system();  // after the barrier, so it covers the whole block's writes
    *static_cast<volatile u32*>(&mailbox.posted.stamp) = batch->step;
    if (args.exchange.recording) {
      work.step = batch->step;
      record(args, work.step, ROWS_OUT, 0, work.send_start_ns, clock_ns(), work.sent_bytes);
      work.sent_bytes = 0;
    }
  }
  for (int entry = blockDim.x - 1 - threadIdx.x; entry < entries; entry += blockDim.x) {
    order_of(args)[atomicAdd(&cursors[args.ids[entry]], 1)] = entry;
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

// Every block calls it once it has done its part of the fetches up to `index`. The last one tells the store,
// which may then reuse their slots of the arena. No block waits for another.
INLINE void report_fetched(const ExpertsArgs& args, Copies& copies, int index) {
  const i64 number = copies.fetch[index].number;
  if (number == 0) return;
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence_system();  // after the barrier, so it covers the whole block's writes
  if (atomicInc(&copies.blocks_past[index], gridDim.x - 1) != gridDim.x - 1) return;
  __threadfence_system();
  *static_cast<volatile i64*>(&args.exchange.header->fetches_done) = number;
}

// The whole block waits until the blob has come from the disk, or into the bounce buffer.
INLINE void await_blob(const ExpertsArgs& args, const Blob& blob) {
  if (threadIdx.x == 0) {
    const ArenaSlot& slot = args.exchange.arena_slots[blob.slot];
    spin_until(args, DISK_SILENT, [&] { return has_reached(read_volatile(slot.written), blob.version); });
    __threadfence_system();
  }
  __syncthreads();
}

// A thread has the same 16-byte pieces of every blob of one size. So a write-back may go to the source.
INLINE void copy_blob(const ExpertsArgs& args, const Fetch& fetch) {
  constexpr int in_flight = 4;
  const int threads = gridDim.x * blockDim.x, pieces = fetch.bytes / 16;
  const uint4* source = reinterpret_cast<const uint4*>(args.arena + fetch.source.offset);
  uint4* target = reinterpret_cast<uint4*>(args.cache + fetch.target);
  uint4* write_back = reinterpret_cast<uint4*>(args.arena + fetch.write_back);
  const bool writes_back = fetch.write_back >= 0;
  for (int first = blockIdx.x * blockDim.x + threadIdx.x; first < pieces; first += in_flight * threads) {
    uint4 values[in_flight], evicted[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      const int piece = first + i * threads;
      if (piece < pieces)
        values[i] = __ldcv(source + piece);  // the arena changes, so no cache may serve this
      if (piece < pieces && writes_back) evicted[i] = target[piece];
    }
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      if (first + i * threads < pieces) target[first + i * threads] = values[i];
    }
    if (!writes_back) continue;
    asm volatile("" ::: "memory");  // the compiler does not know that __ldcv reads what is overwritten here
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      if (first + i * threads < pieces) write_back[first + i * threads] = evicted[i];
    }
  }
}

// Copies experts over PCIe. A kernel can do so inside the graph, where a DMA would need a call from the host.
KERNEL(128) fetch_experts(const ExpertsArgs args, int prefetches) {
  await_previous_kernel();
  Work& work = work_of(args);
  Copies& copies = work.copies[args.layer % 2];
  const int begin = prefetches ? copies.fetches : 0,
            end = copies.fetches + (prefetches ? copies.prefetches : 0);
  const i64 start = clock_ns();
  i64 bytes = 0, waited_ns = 0;
  for (int index = begin; index < end; index++) {
    const Fetch fetch = copies.fetch[index];
    if (fetch.source.slot >= 0) {
      const i64 wait_start = clock_ns();
      if (index > begin) report_fetched(args, copies, index - 1);  // the blob may be waiting for their slots
      await_blob(args, fetch.source);
      waited_ns += clock_ns() - wait_start;
    }
    copy_blob(args, fetch);
    bytes += fetch.bytes;
  }
  if (end > begin) report_fetched(args, copies, end - 1);
  if (blockIdx.x > 0 || threadIdx.x > 0) return;
  if (!prefetches) work.experts_start_ns = clock_ns();
  if (bytes == 0) return;
  args.exchange.header->counters.fetch_ns = work.fetch_ns += clock_ns() - start - waited_ns;
  args.exchange.header->counters.fetch_bytes = work.fetch_bytes += bytes;
  record(args, work.step, prefetches ? FILLING : FETCHING, prefetches ? 0 : work.listed_ns, start, clock_ns(),
         bytes);
}

// The activation, in the form that the down matrix takes. Grid: [items, strided].
KERNEL(256) activate(const ExpertsArgs args, int quantized) {
  await_previous_kernel();
  const int width = args.shape.width, items = work_of(args).items;
  const bool apart = args.shape.gate_type != args.shape.up_type;  // see ExpertsArgs::gate_up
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
      const float* source = args.gate_up + (apart ? entry * width + column
                                                  : 2 * entry * width + column / 32 * 64 + column % 32);
      const float4 gate = load4(source), up = load4(source + (apart ? i64(args.max_entries) * width : 32));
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

INLINE void finish_tiers(const ExpertsArgs& args, const Batch* batch) {
  Work& work = work_of(args);
  work.experts_end_ns = clock_ns();
  if (work.cpu_groups) await(args, batch, args.exchange.header->computed, CPU_SILENT);
  for (int helper = 0; helper < args.exchange.helpers; helper++) {
    if (work.helpers >> helper & 1)
      await(args, batch, args.exchange.helper_queues[helper].computed, Fault(HELPER_SILENT + helper));
  }
  work.layer_end_ns = clock_ns();
}

KERNEL(1) await_tiers(const ExpertsArgs args, const Batch* batch) {
  await_previous_kernel();
  finish_tiers(args, batch);
}

// Without misses no kernel has noted when the experts began or ended.
INLINE void record_layer_end(const ExpertsArgs& args, i64 entered_ns) {
  const Work& work = work_of(args);
  const i64 start = max(work.listed_ns, work.experts_start_ns);
  record(args, work.step, COMPUTING, 0, start,
         work.experts_end_ns >= start ? work.experts_end_ns : entered_ns);
  record(args, work.step, COMBINING, 0, max(entered_ns, work.layer_end_ns), clock_ns());
}

// Adds each row's experts in rank order. Grid: [rows]. A grid of one block does its own waiting.
// If norm.x is set, the norm that follows is done here too.
KERNEL(ROW_THREADS) combine(const ExpertsArgs args, const NormArgs norm, const Batch* batch) {
  if (norm.x) prefetch(norm.gain, norm.width * sizeof(float));
  await_previous_kernel();
  __shared__ float weights[MAX_TOP_K];
  __shared__ const float* products[MAX_TOP_K];
  const i64 row = blockIdx.x;
  const int hidden = args.shape.hidden, top_k = args.exchange.top_k;
  if (row >= batch->rows) return;
  const bool records = args.exchange.recording && threadIdx.x == 0 && row == batch->rows - 1;
  const i64 entered_ns = records ? clock_ns() : 0;
  if (threadIdx.x < top_k) {
    const i64 entry = row * top_k + threadIdx.x;
    weights[threadIdx.x] = args.weights[entry];
    products[threadIdx.x] =
        (work_of(args).on_host[args.ids[entry]] ? args.exchange.results : args.products) + entry * hidden;
  }
  if (gridDim.x == 1 && threadIdx.x == 32) finish_tiers(args, batch);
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
    store4(x, fused(sum, args.scale, args.replaces ? float4{} : load4(x)));
  }
  if (records) record_layer_end(args, entered_ns);
  if (norm.x) normalize_row(norm, row, row);  // each thread reads back only what it wrote
}
