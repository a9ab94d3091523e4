// The shared memory through which the primary, the planner, the CPU tier and the helpers work on one layer.
// With a layer split, each stage has an exchange of its own and acts as its primary.
//
// An entry is a (row, rank) pair, with the index row * top_k + rank. A group is one expert's entries.
// An expert's key is layer * experts + expert.
// Python reads this header.
#pragma once

#include "kernels/offload/arena.h"
#include "kernels/offload/helper_queue.h"
#include "kernels/offload/task_shares.h"
#include "kernels/profiler/recording.h"

// Who computes an expert. PCIE is the primary, after it has fetched the expert.
enum Tier : int { PRIMARY, OTHER_GPU, PCIE, CPU, TIERS };

enum Fault : u32 {
  NO_FAULT,
  PLANNER_SILENT,
  CPU_SILENT,
  PRIMARY_SILENT,
  DISK_SILENT,
  READ_FAILED,
  BAD_EXPERT_ID,
  CACHES_DIFFER,
  HELPER_SILENT,  // plus the helper's index
};

// In place of the offset of an expert that the primary lacks: where its results arrive.
constexpr i64 ON_HOST = -1, BY_PEER = -2;

struct Group {
  int expert;
  Tier tier;
  int first;  // in the list of entries
  int count;
};

// A large batch whose cache has little room runs each layer's experts in several waves. They pass through a
// ring of buffers just before the cache, which the link fills while earlier waves are computed.
struct Waves {
  int count;    // in a layer; without a ring there is one
  int buffers;  // each for one wave; at most count + 1
};

constexpr int BEFORE_WAVES = -1;

// A copy from the arena to the primary.
struct alignas(64) Fetch {
  Blob source;
  i64 target;      // in the cache
  i64 write_back;  // where in the arena to save what the target holds, or -1; it may be the source
  i64 number;      // for ExchangeHeader::fetches_done, or 0 if nobody will wait for it
  int bytes;       // 0 if the layer before has brought it to the ring
  int key;
  int victim;     // the key to unmap, or -1
  int stays;      // 0 if the target is a staging slot, which is not mapped
  int copied_in;  // the wave during which the copy runs, or BEFORE_WAVES; a plan lists them in this order
  int used_in;    // the wave that computes the expert, if this layer does
};

struct CpuTask {
  Blob blob;
  int group;
  int warm_bytes;  // of the blob, that the hint has brought into the processor's caches
};

struct Plan {
  int fetches;     // of experts that the primary computes in this layer
  int prefetches;  // these follow in the list, and are copied while the primary goes on
  int cpu_groups;
  int helpers;  // a bit for each that has work
  int groups;
  int layer;
  i64 earlier_cpu_tasks;  // of all plans before this one
  i64 background_bytes;   // of the copies that run during the waves
  // A bit for each of this layer's experts whose unfinished prefetch is given up. Its slot counts as empty.
  u32 cancelled[MAX_EXPERTS / 32];
  Fetch fetch[2 * MAX_EXPERTS];
  Group group[MAX_EXPERTS];       // in order of first occurrence
  CpuTask cpu_task[MAX_EXPERTS];  // [cpu_groups], in the order in which their blobs arrive
  u32 by_peer[MAX_EXPERTS / 32];  // a bit for each expert whose results go to the primary's own memory
};

// An expert that the next layer's router would choose for this layer's rows.
struct alignas(8) Prediction {
  u16 expert;
  u16 rows;
  int rank;  // if only one row would choose it
};

// The primary sums an expert's votes in one word. The ranks of several rows overflow, which does no harm.
INLINE u32 prediction_vote(int rank) { return 1 + (u32(rank) << 24); }

INLINE Prediction prediction_of(int expert, u32 votes) {
  const u32 rows = votes & 0xFFFFFF;
  return {u16(expert), u16(rows < 0xFFFF ? rows : 0xFFFF), rows == 1 ? int(votes >> 24) : 0};
}

// What the primary tells the planner about a layer. Each layer has its own, so a primary that holds all of a
// layer's experts can go on before the planner has read it.
struct Mailbox {
  Doorbell posted;  // stamped with the step
  int rows;
  int misses;  // experts that the primary lacks; the planner checks it against its own table
  int predictions;
  int waits;          // for a plan: it lacks a routed or predicted expert, or prefetches are running
  int experts_ns;     // what the primary took for the last layer's experts, once it had them
  int trunk_ns;       // from the end of the last layer to this post
  int operand_bytes;  // of a row, for helpers
  i64 pending_bytes;  // of the last layer's prefetches, that are still to be copied
  i64 posted_ns;      // by a CPU, if the run is recorded
  i64 operand_at, products_at;  // for peers: the primary's buffers, from the start of its cache
  Prediction prediction[MAX_EXPERTS];
  short ids[1];  // [rows * top_k]
};

// Predicted experts that are left to the CPU tier, which pulls them into the processor's caches while it is
// idle. It uses nothing that it reads there, so a stale hint does no harm.
struct alignas(64) Hint {
  static constexpr int MOST = 4;
  u32 number;  // odd while the hint is being written
  int layer;
  int count;
  int expert[MOST];
  i64 offset[MOST];  // in the arena
};

// What the CPU tier's pool works on, for its guests: the threads of the planner and of a GPU's worker, which
// would otherwise only poll.
struct CpuRound {
  Hint hint;       // while it warms
  i64 first_task;  // else these of the plan, counted as in ExchangeHeader::cpu_tasks_done
  int tasks;
  TaskShares shares;
};

// Running totals. Each cache line has one writer.
struct Counters {
  // The planner's
  alignas(64) i64 plan_ns;
  i64 predictions_fetched, predictions_used;
  i64 disk_lookups;        // whose expert was read from the disk for them
  i64 bounced_bytes;       // fetched through the bounce buffer
  i64 written_back_bytes;  // from the primary's cache to the arena
  // The CPU tier's
  alignas(64) i64 quantize_ns;
  i64 jobs_ns;
  i64 thin_ns, thin_bytes;                               // jobs of about one row per expert
  i64 thin_warm_bytes;                                   // of those, that hints had warmed
  i64 warm_job_ns, warm_job_bytes, warm_job_warm_bytes;  // the same, of the thin jobs that were mostly warm
  i64 thick_ns, thick_bytes, thick_row_bytes;  // the other jobs; row bytes count a blob once per row
  // The primary's
  alignas(64) i64 fetch_ns;
  i64 fetch_bytes;
  i64 wait_ns;
  // The reading threads'
  alignas(64) i64 disk_bytes;  // read for steps, on demand or on a prediction
  i64 background_bytes;        // read to fill the arena
  i64 disk_wait_ns;            // while a planned layer lacked an expert
  i64 disk_wait_bytes;         // that arrived in that time
};

enum ReadMode : int { BUFFERED_READS, DIRECT_READS, DROPPED_READS };  // see expert_files.py

struct ExchangeHeader {
  Counters counters;
  alignas(64) u32 fault;  // ends every wait
  int advance;            // positions by which the step moves its longest sequence
  int first_layer;        // of those that the step posts
  int end_layer;
  i64 cache_begin, cache_end;  // the part of the cache that experts may use; buffers and KV have the rest
  Waves waves;
  Hint hint;
  alignas(64) u64 warmed;  // a hint's number in the upper half, and how many of its bytes have been pulled
  alignas(64) i64 assigned_ns;     // if the run is recorded
  alignas(64) i64 fetches_done;    // so that the store can reuse their slots
  alignas(64) i64 cpu_tasks_done;  // likewise
  alignas(64) u32 needed_jobs;     // in the hub: reads and copies that a plan waits for
  alignas(64) i64 awake_ns;        // a clock for a GPU's waits, which stands still while its worker is paused
  Doorbell started;                // primary to planner, with the step
  Doorbell drained;                // planner to primary, with the step
  Doorbell planned;                // planner to primary, with the layer's stamp
  Doorbell assigned;               // planner to CPU tier, likewise
  Doorbell computed;               // CPU tier to primary, likewise
  Doorbell blob_arrived;           // nudged after each write to the arena
  Doorbell planner_news;           // these two sleep here, in the hub, whichever stage they wait for
  Doorbell cpu_news;
  Plan plan;
  CpuRound cpu_round;

  // For statistics and messages.
  i64 arena_bytes, pinned_bytes;
  ReadMode read_mode;
  int reads_in_flight;  // if a wait ends while there are some, the disk is to blame
  bool has_read_error;
  u8 read_error[READ_ERROR_BYTES];
};

INLINE u32 layer_stamp(u32 step, int layers, int layer) { return step * layers + layer; }

class Planner;

// Where the parts of the segment lie in one address space. exchange.py lays them out.
struct Exchange {
  ExchangeHeader* header;
  u8* mailboxes;               // [layers][mailbox_bytes]
  u8* tiers;                   // [keys]: who computed each routed expert in the last step
  u8* holders;                 // [keys] of Holder
  i64* disk_lookups;           // [keys]
  ArenaSlot* arena_slots;      // as many as the arena has
  int* entries;                // the plan's, group by group
  u8* operands;                // [rows][operand bytes]: the experts' input
  u8* activated;               // [entries][operand bytes of down]: the CPU tier's, between its two matmuls
  float* results;              // [entries][hidden], unweighted; only the CPU tier and the helpers write them
  HelperQueue* helper_queues;  // [helpers]
  ExchangeHeader* hub;         // the last stage's header, in the host's address space
  Recording* recording;        // or null
  // Without a device there is no planner process. The primary then has a planner of its own.
  Planner* own_planner;
  bool (*plan_layer)(Planner* planner, const Exchange* exchange, int layer);
  i64 mailbox_bytes;
  i64 spin_ns;
  i64 patience_ns;
  int layers;
  int experts;
  int top_k;
  int cpu_rows;  // `operands` and `results` have room for so many; a larger batch is all the primary's
  short helpers;
  short peers;  // those of the helpers that may be direct

  INLINE Mailbox& mailbox(int layer) const {
    return *reinterpret_cast<Mailbox*>(mailboxes + layer * mailbox_bytes);
  }

#ifndef __CUDACC__
  // Waits inside a step. On failure the header's fault says why.
  bool await(Doorbell& bell, u32 stamp, Fault if_silent) const {
    const auto over = [&](u32 seen) { return seen == stamp || failed(); };
    if (!wait_until(bell, patience(), over)) fail(if_silent);
    return !failed();
  }

  bool has_arrived(const Blob& blob) const {
    return blob.slot < 0 || is_written(arena_slots[blob.slot], blob.version);
  }

  bool await(const Blob& blob) const {
    const auto over = [&](u32) { return has_arrived(blob) || failed(); };
    if (!wait_until(header->blob_arrived, patience(), over)) fail(DISK_SILENT);
    return !failed();
  }

  Patience patience() const { return {spin_ns, 20'000'000, patience_ns, &hub->needed_jobs}; }

  // Both cost next to nothing unless the run is recorded.
  i64 span_clock() const { return recording ? now_ns() : 0; }
  void record(int lane, const Span& span) const {
    if (recording) (recording->lanes + lane)->add(span);
  }

  bool failed() const { return __atomic_load_n(&header->fault, __ATOMIC_ACQUIRE) != NO_FAULT; }
  void fail(Fault fault) const {  // the first fault stays
    u32 none = NO_FAULT;
    __atomic_compare_exchange_n(&header->fault, &none, fault, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
  }
#endif
};
