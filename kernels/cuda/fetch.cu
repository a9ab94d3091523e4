// The copies of a plan, from the arena to the expert cache.
#include "kernels/cuda/exchange.cuh"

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
