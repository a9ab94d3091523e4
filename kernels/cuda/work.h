// The lists that one layer's expert kernels hand to each other.
// Python reads this header.
#pragma once

#include "kernels/offload/exchange.h"

// Some entries of one expert: as many as one block of the matmul kernel takes.
struct alignas(16) Item {
  i64 blob;   // offset in the cache
  int first;  // in order()
  int count;
};

struct Copies {
  int fetches;
  int prefetches;
  i64 pending_bytes;                // of the copies that run during the waves; they count it down
  u32 cancelled[MAX_EXPERTS / 32];  // by the next layer's plan
  Fetch fetch[2 * MAX_EXPERTS];
  u32 blocks_past[2 * MAX_EXPERTS];  // of the copy kernel, for each fetch
};

// This outlives a layer.
struct Work {
  int items;
  int layer_items;  // of all waves
  int cpu_groups;
  int helpers;  // as in the plan
  i64 experts_start_ns, experts_end_ns, layer_end_ns;
  // Totals are kept here and copied out, since reading host memory would cost a round trip.
  i64 fetch_ns, fetch_bytes, wait_ns;
  // For a recording.
  u64 spans;
  u32 step;
  i64 send_start_ns, sent_bytes, listed_ns;
  bool has_failed;
  bool on_host[MAX_EXPERTS];  // the CPU or a helper writes this expert's rows
  Copies copies[2];           // by the layer's parity: the last layer's may still be running
};

constexpr int WORK_BYTES = sizeof(Work);
constexpr int LIST_ENTRY_BYTES = sizeof(Item) + sizeof(int);  // an item, and a place in order()
