// The copies of a plan, from the arena to the expert cache. FETCH_THREADS is set at compile time.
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

// Copies InFlight pieces of 16 bytes for each thread, from this thread's `first` on.
// A thread has the same pieces of every blob of one size. So a write-back may go to the source.
template <int InFlight, bool WritesBack>
INLINE void copy_pieces(const ExpertsArgs& args, const Fetch& fetch, int first) {
  const int threads = gridDim.x * blockDim.x, pieces = fetch.bytes / 16;
  const uint4* source = reinterpret_cast<const uint4*>(args.arena + fetch.source.offset);
  uint4* target = reinterpret_cast<uint4*>(args.cache + fetch.target);
  uint4 values[InFlight];
#pragma unroll
  for (int i = 0; i < InFlight; i++) {  // the arena changes, so no cache may serve these
    if (first + i * threads < pieces) values[i] = __ldcv(source + first + i * threads);
  }
#pragma unroll
  for (int i = 0; i < InFlight; i++) {
    const int piece = first + i * threads;
    if (piece >= pieces) break;
    uint4 evicted;
    if (WritesBack) evicted = __ldcg(target + piece);
    target[piece] = values[i];
    asm volatile(
        "" ::
            : "memory");  // the compiler does not know that __ldcv reads what may be overwritten here
    if (WritesBack) reinterpret_cast<uint4*>(args.arena + fetch.write_back)[piece] = evicted;
  }
}

// Returns about the bytes that it copied before the next plan cancelled it, or else all.
INLINE int copy_blob(const ExpertsArgs& args, Copies& copies, const Fetch& fetch, i64 pending_bytes) {
  constexpr int in_flight = 4;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, stride = in_flight * gridDim.x * blockDim.x;
  const u32 expert = fetch.key - (args.layer + 1) * args.exchange.experts;
  const bool is_prefetch = expert < args.exchange.experts;
  for (int first = thread; first < fetch.bytes / 16; first += stride) {
    if (is_prefetch && read_volatile(copies.cancelled[expert / 32]) >> expert % 32 & 1) return 16 * first;
    if (thread == 0 && pending_bytes) write_volatile(copies.pending_bytes, pending_bytes - 16 * first);
    if (fetch.write_back < 0) {
      copy_pieces<in_flight, false>(args, fetch, first);
    } else {
      copy_pieces<in_flight, true>(args, fetch, first);
    }
  }
  return fetch.bytes;
}

// Of those that run during this wave or a later one.
INLINE int first_copy(const Copies& copies, int wave) {
  int low = 0;
  for (int high = copies.fetches + copies.prefetches; low < high;) {
    const int middle = (low + high) / 2;
    if (copies.fetch[middle].copied_in < wave) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Makes the copies of one wave, or of BEFORE_WAVES, over PCIe. A kernel can do so inside the graph, where a
// DMA would need a call from the host.
KERNEL(FETCH_THREADS) fetch_experts(const ExpertsArgs args, int wave, int waves) {
  await_previous_kernel();
  Work& work = work_of(args);
  Copies& copies = work.copies[args.layer % 2];
  const bool is_needed = wave == BEFORE_WAVES;
  int begin = is_needed ? 0 : copies.fetches, end = copies.fetches + (is_needed ? 0 : copies.prefetches);
  if (waves > 1) {
    begin = first_copy(copies, wave);
    end = first_copy(copies, wave + 1);
  }
  const bool leads = blockIdx.x == 0 && threadIdx.x == 0;
  i64 pending_bytes = leads && !is_needed ? copies.pending_bytes : 0, bytes = 0;
  i64 start = clock_ns();  // moves on by the time spent waiting for blobs
  const i64 entered = start;
  for (int index = begin; index < end; index++) {
    const Fetch fetch = copies.fetch[index];
    if (fetch.source.slot >= 0) {
      start -= clock_ns();
      if (index > begin) report_fetched(args, copies, index - 1);  // the blob may be waiting for their slots
      await_blob(args, fetch.source);
      start += clock_ns();
    }
    bytes += copy_blob(args, copies, fetch, pending_bytes);
    if (pending_bytes) write_volatile(copies.pending_bytes, pending_bytes -= fetch.bytes);
  }
  if (end > begin) report_fetched(args, copies, end - 1);
  if (!leads) return;
  if (is_needed) work.experts_start_ns = clock_ns();
  if (bytes == 0) return;
  args.exchange.header->counters.fetch_ns = work.fetch_ns += clock_ns() - start;
  args.exchange.header->counters.fetch_bytes = work.fetch_bytes += bytes;
  record(args, work.step, is_needed ? FETCHING : FILLING, is_needed ? work.listed_ns : 0, entered, clock_ns(),
         bytes);
}

// One block. Leaves in the list only the items of one wave; cached experts run in the last.
// The list is far from full in a batch with waves, so the layer's items are kept in its second half.
KERNEL(1024) list_wave(const ExpertsArgs args, int wave, int waves) {
  await_previous_kernel();
  __shared__ int wave_of[MAX_EXPERTS], listed;
  Work& work = work_of(args);
  const Copies& copies = work.copies[args.layer % 2];
  Item *items = items_of(args), *all_items = items + args.max_entries / 2;
  const int count = wave == 0 ? work.items : work.layer_items;
  for (int index = threadIdx.x; wave == 0 && index < count; index += blockDim.x)
    all_items[index] = items[index];
  for (int expert = threadIdx.x; expert < args.exchange.experts; expert += blockDim.x)
    wave_of[expert] = waves - 1;
  if (threadIdx.x == 0) listed = 0;
  __syncthreads();
  for (int index = threadIdx.x; index < copies.fetches; index += blockDim.x)
    wave_of[copies.fetch[index].key % args.exchange.experts] = copies.fetch[index].used_in;
  __syncthreads();
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const Item item = all_items[index];
    if (wave_of[args.ids[order_of(args)[item.first]]] == wave) items[atomicAdd(&listed, 1)] = item;
  }
  __syncthreads();
  if (threadIdx.x == 0) work.items = listed, work.layer_items = count;
}
