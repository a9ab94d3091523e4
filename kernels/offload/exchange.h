// The shared memory through which the primary, the planner, the CPU experts and the helpers work on one
// layer. With a layer split each stage has one, and is its primary. An entry is a (row, rank) pair with the
// index row * top_k + rank. A group is one expert's entries.
// Python reads this header.
#pragma once

#include "kernels/offload/helper_queue.h"
#include "kernels/profiler/recording.h"

enum Tier : int { PRIMARY, OTHER_GPU, PCIE, CPU, TIERS };
enum Fault : u32 {
  NO_FAULT,
  PLANNER_SILENT,
  CPU_SILENT,
  PRIMARY_SILENT,
  BAD_EXPERT_ID,
  CACHES_DIFFER,
  HELPER_SILENT,  // plus the helper's index
};

// Where the rows of an expert that the primary lacks arrive. These stand in place of its offset.
constexpr i64 ON_HOST = -1, BY_PEER = -2;

struct Group {
  int expert;
  Tier tier;
  int first;  // in the list of entries
  int count;
};

// A copy from the arena to the primary. Keys are layer * experts + expert.
struct alignas(32) Fetch {
  i64 source;
  i64 target;  // in the cache
  int bytes;
  int key;
  int victim;  // the key to unmap, or -1
  int stays;   // 0 if the target is a staging slot, which is not mapped
};

struct Plan {
  int fetches;     // of experts that the primary computes in this layer
  int prefetches;  // these follow in the list, and are copied while the primary goes on
  int cpu_groups;
  int helpers;  // a bit for each that has work
  int groups;
  int layer;
  Fetch fetch[2 * MAX_EXPERTS];
  Group group[MAX_EXPERTS];       // in order of first occurrence
  u32 by_peer[MAX_EXPERTS / 32];  // a bit for each expert whose rows are written into the primary's memory
};

// An expert that the next layer's router would choose for this layer's rows.
struct Prediction {
  u16 expert;
  u16 rows;
};

// Each layer has its own, so the primary need not wait for the planner when it holds every expert.
struct Mailbox {
  Doorbell posted;  // stamped with the step
  int rows;
  int misses;  // experts that the primary lacks; the planner checks it against its own table
  int predictions;
  int waits;                    // for a plan, as it lacks an expert or a prediction
  int experts_ns;               // what the primary took for the last layer's experts, once it had them
  int trunk_ns;                 // and from the end of that layer to this post
  int later_ns;                 // from the start of the last layer's later fetches to this post
  int operand_bytes;            // of a row, for helpers
  i64 posted_ns;                // by a CPU, if the run is recorded
  i64 operand_at, products_at;  // for peers: the primary's buffers, from the start of its cache
  Prediction prediction[MAX_EXPERTS];
  short ids[1];  // [rows * top_k]
};

// The first few predictions that are left to the CPU, which pulls them into its caches while it is idle.
struct alignas(8) Hint {
  static constexpr int MOST = 3;
  short layer;
  short expert[MOST];  // -1 where there is none
};

// Running totals, each with one writer.
struct Counters {
  alignas(64) i64 plan_ns;
  i64 predictions_fetched, predictions_used;
  alignas(64) i64 quantize_ns;
  i64 jobs_ns;
  i64 thin_ns, thin_bytes;                     // CPU jobs of about one row per expert
  i64 thick_ns, thick_bytes, thick_row_bytes;  // the other CPU jobs; row bytes count a blob once per row
  alignas(64) i64 fetch_ns;
  i64 fetch_bytes;
  i64 wait_ns;
};

struct ExchangeHeader {
  Counters counters;
  alignas(64) u32 fault;  // ends every wait
  int advance;            // positions by which the step moves its longest sequence
  int first_layer;        // of those that the step posts
  int end_layer;
  i64 loan_bytes;               // the start of the cache, which the step uses for its buffers
  alignas(64) i64 assigned_ns;  // if the run is recorded
  alignas(64) u64 hint;         // a Hint, written in one piece
  Doorbell started;             // primary to planner, with the step
  Doorbell drained;             // planner to primary, with the step
  Doorbell planned;             // planner to primary, with the layer's stamp
  Doorbell assigned;            // planner to CPU experts, likewise
  Doorbell computed;            // CPU experts to primary, likewise
  Doorbell planner_news;        // these two sleep here, in the hub, whichever stage they wait for
  Doorbell cpu_news;
  Plan plan;
};

INLINE u32 layer_stamp(u32 step, int layers, int layer) { return step * layers + layer; }

// Where the parts of the segment lie in one address space. exchange.py lays them out.
struct Exchange {
  ExchangeHeader* header;
  u8* mailboxes;   // [layers][mailbox_bytes]
  u8* tiers;       // [layers][experts]: who computed each routed expert in the last step
  int* entries;    // the plan's, group by group
  u8* operands;    // [rows][operand bytes]: the experts' input
  float* results;  // [entries][hidden], unweighted; only the CPU's and the helpers' entries are written
  HelperQueue* helper_queues;  // [helpers]
  ExchangeHeader* hub;         // the last stage's header, in the host's address space
  Recording* recording;        // or null
  i64 mailbox_bytes;
  i64 spin_ns;
  i64 patience_ns;
  int layers;
  int experts;
  int top_k;
  short helpers;
  short peers;  // those of the helpers that may be direct

  INLINE Mailbox& mailbox(int layer) const {
    return *reinterpret_cast<Mailbox*>(mailboxes + layer * mailbox_bytes);
  }

#ifndef __CUDACC__
  // Waits inside a step. On failure the header's fault says why.
  bool await(Doorbell& bell, u32 stamp, Fault if_silent, i64 nap_ns = 20'000'000) const {
    const auto over = [&](u32 seen) { return seen == stamp || failed(); };
    if (!wait_until(bell, {spin_ns, nap_ns, patience_ns}, over)) fail(if_silent);
    return !failed();
  }

  // Both cost next to nothing unless the run is recorded.
  i64 span_clock() const { return recording ? now_ns() : 0; }
  void record(int lane, const Span& span) const {
    if (recording) (recording->lanes + lane)->add(span);
  }

  bool failed() const { return __atomic_load_n(&header->fault, __ATOMIC_RELAXED) != NO_FAULT; }
  void fail(Fault fault) const { __atomic_store_n(&header->fault, fault, __ATOMIC_RELAXED); }
#endif
};
