// The arena is the RAM that holds experts. It is cut into slots, each for one expert's blob.
// expert_store.h decides what they hold. This header has what the readers of a blob need.
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"

constexpr int MAX_BOUNCE_SLOTS = 64;
constexpr int READ_ERROR_BYTES = 1024;

// Writes to a slot finish in the order in which they were requested, so two counts tell its state.
struct ArenaSlot {
  i64 offset;     // in the arena
  int key;        // the expert that it holds or is about to hold, or -1
  u32 requested;  // writes so far
  u32 written;    // those of them that have finished
};

// Where a plan's expert lies in the arena. It may still be on its way from the disk.
struct Blob {
  i64 offset;
  int slot;     // -1 if the blob is already there
  u32 version;  // else it is there once the slot has had so many writes
};

// Which device has an expert in its cache.
enum Holder : u8 {
  NO_DEVICE,
  PRIMARY_DEVICE,
  FIRST_HELPER_DEVICE,  // plus the helper's index
};

// Works across the wrap-around of the counts.
INLINE bool has_reached(u32 written, u32 version) { return int(written - version) >= 0; }

#ifndef __CUDACC__
inline bool is_written(const ArenaSlot& slot, u32 version) {
  return has_reached(__atomic_load_n(&slot.written, __ATOMIC_ACQUIRE), version);
}
#endif
