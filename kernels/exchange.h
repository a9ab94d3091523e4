// The shared memory through which the primary, the planner and the CPU experts work on one layer.
// An entry is a (row, rank) pair with the index row * top_k + rank. A group is one expert's entries.
#pragma once

#include "kernels/types.h"
#include "shm/doorbell.h"

enum Tier : int { PRIMARY, OTHER_GPU, PCIE, CPU, TIERS };
enum Fault : u32 { NO_FAULT, PLANNER_SILENT, CPU_SILENT, PRIMARY_SILENT, BAD_EXPERT_ID, CACHES_DIFFER };

struct Group {
  int expert;
  Tier tier;
  int first;  // in the list of entries
  int count;
};

// A copy from the arena to the primary. Keys are layer * experts + expert.
struct alignas(32) Fetch {
  i64 source;
  i64 target;    // in the cache
  int expert;
  int victim;    // the key to unmap; -1 if the target is a staging slot, which is not mapped
  int computes;  // 0 if the CPU has this expert's entries, and the copy only fills the cache
  int unused;
};

struct Plan {
  int fetches;
  int cpu_groups;
  int groups;
  int layer;
  Fetch fetch[MAX_EXPERTS];
  Group group[MAX_EXPERTS];  // in order of first occurrence
};

// Each layer has its own, so the primary need not wait for the planner when it holds every expert.
struct Mailbox {
  Doorbell posted;  // stamped with the step
  int rows;
  int misses;    // experts that the primary lacks; the planner checks it against its own table
  short ids[1];  // [rows * top_k]
};

// Running totals, each with one writer. exchange.py names them in the same order.
struct Counters {
  alignas(64) i64 plan_ns;
  alignas(64) i64 quantize_ns;
  i64 jobs_ns;
  i64 thin_ns, thin_bytes;                      // CPU jobs of about one row per expert
  i64 thick_ns, thick_bytes, thick_row_bytes;   // the other CPU jobs; row bytes count a blob once per row
  alignas(64) i64 fetch_ns;
  i64 fetch_bytes;
  i64 wait_ns;
};

struct ExchangeHeader {
  Counters counters;
  alignas(64) u32 fault;  // ends every wait
  int advance;            // positions by which the step moves its longest sequence
  Doorbell started;       // primary to planner, with the step
  Doorbell drained;       // planner to primary, with the step
  Doorbell planned;       // planner to primary, with the layer's stamp
  Doorbell assigned;      // planner to CPU experts, likewise
  Doorbell computed;      // CPU experts to primary, likewise
  Plan plan;
};

INLINE u32 layer_stamp(u32 step, int layers, int layer) { return step * layers + layer; }

// Where the parts of the segment lie in one address space. exchange.py lays them out.
struct Exchange {
  ExchangeHeader* header;
  u8* mailboxes;    // [layers][mailbox_bytes]
  u8* tiers;        // [layers][experts]: who computed each routed expert in the last step
  int* entries;     // the plan's, group by group
  u8* operands;     // [rows][operand bytes]: the experts' input
  float* results;   // [entries][hidden], unweighted; only the CPU's entries are written
  i64 mailbox_bytes;
  i64 spin_ns;
  i64 patience_ns;
  int layers;
  int experts;
  int top_k;
  int unused;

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
  bool failed() const { return __atomic_load_n(&header->fault, __ATOMIC_RELAXED) != NO_FAULT; }
  void fail(Fault fault) const { __atomic_store_n(&header->fault, fault, __ATOMIC_RELAXED); }
#endif
};
