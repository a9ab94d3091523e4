// A CUDA primary's side of offload/exchange.h: its waits, and what it takes from a plan.
#pragma once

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

template <class Word>
INLINE void write_volatile(Word& word, Word value) {
  *static_cast<volatile Word*>(&word) = value;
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
  if (rows > args.exchange.cpu_rows) return;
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

// One warp. Waits for the plan, copies its fetches, and applies its edits. blobs: [experts], this layer's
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
  const i64 background_bytes = __ldcv(&plan.background_bytes);
  const bool has_word = 32 * lane_index() < args.exchange.experts;
  const u32 cancelled = has_word ? __ldcv(plan.cancelled + lane_index()) : 0;
  const u32 by_peer = has_word && args.exchange.peers ? __ldcv(plan.by_peer + lane_index()) : 0;
  for (u32 bits = by_peer; bits; bits &= bits - 1) blobs[32 * lane_index() + __ffs(bits) - 1] = BY_PEER;
  Copies &copies = work_of(args).copies[args.layer % 2], &running = work_of(args).copies[1 - args.layer % 2];
  copies.cancelled[lane_index()] = 0;
  if (cancelled) write_volatile(running.cancelled[lane_index()], cancelled);
  for (u32 bits = cancelled; bits; bits &= bits - 1) {
    const int expert = 32 * lane_index() + __ffs(bits) - 1;
    args.offsets[args.layer * args.exchange.experts + expert] = blobs[expert] = ON_HOST;
  }
  __syncwarp();  // a fill may map a cancelled expert again
  for (int index = threadIdx.x; index < totals.x + totals.y; index += 32) {
    const Fetch fetch = copies.fetch[index] = index < early_fetches ? early : read_fetch(index);
    if (fetch.victim >= 0) args.offsets[fetch.victim] = -1;
    if (fetch.stays) args.offsets[fetch.key] = fetch.target;
    if (index < totals.x) blobs[fetch.key - args.layer * args.exchange.experts] = fetch.target;
  }
  if (threadIdx.x == 0) {
    copies.fetches = totals.x;
    copies.prefetches = totals.y;
    copies.pending_bytes = background_bytes;
    work_of(args).cpu_groups = totals.z;
    work_of(args).helpers = totals.w;
  }
}

INLINE int elapsed_ns(i64 from, i64 to) { return max(min(to - from, 1'000'000'000LL), 0LL); }

// One thread calls it before the layer is posted. Returns whether the last layer's prefetches are running.
INLINE bool open_layer(const ExpertsArgs& args) {
  Mailbox& mailbox = args.exchange.mailbox(args.layer);
  Work& work = work_of(args);
  const i64 pending_bytes = read_volatile(work.copies[1 - args.layer % 2].pending_bytes);
  mailbox.experts_ns = elapsed_ns(work.experts_start_ns, work.experts_end_ns);
  mailbox.trunk_ns = elapsed_ns(work.layer_end_ns, clock_ns());
  mailbox.pending_bytes = pending_bytes;
  work.copies[args.layer % 2].fetches = work.copies[args.layer % 2].prefetches = 0;
  work.cpu_groups = work.helpers = 0;
  if (args.exchange.peers) {
    mailbox.operand_at = args.operand - args.cache;
    mailbox.products_at = reinterpret_cast<u8*>(args.products) - args.cache;
  }
  return pending_bytes > 0;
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
