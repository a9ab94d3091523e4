// The planner's picture of one device's cache: which slot holds which expert, and how hot each expert is.
// Python reads this header.
#pragma once

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "kernels/offload/exchange.h"

// Arrays that Python owns, indexed by key = layer * experts + expert.
struct CacheTables {
  const ExpertLayer* layer;    // [layers]
  i64* offset;                 // in the primary's cache, or -1. The first values say where the slots are.
  i64* helper_offset;          // [helpers][keys], likewise
  u8* elsewhere;               // 1 + the helper that holds it, or 0
  HelperQueue* helper_queues;  // [helpers]
  double* heat;                // log2 of the uses, each weighted by 2^(its time in half-lives)
  double* uses;                // undecayed, for the profile
  i64 staging_offset;
  i64 staging_stride;
  int staging_slots;
  int layers;
  int experts;
  int top_k;
  int helpers;
};

class ExpertCache {
 public:
  using Pool = std::set<std::pair<double, int>>;  // (heat, slot) for one blob size, coldest first

  struct Slot {
    i64 offset;
    int key;  // -1 if it is empty
    int pool;
    Pool::iterator node;
  };

  explicit ExpertCache(const CacheTables& tables)
      : tables_(tables), pools_(tables.layers), slot_of_(tables.layers * tables.experts) {
    for (int layer = 0; layer < tables.layers; layer++) {
      int pool = 0;
      while (tables.layer[pool].blob_bytes != tables.layer[layer].blob_bytes) pool++;
      pool_of_layer_.push_back(pool);
    }
    for (int key = 0; key < tables.layers * tables.experts; key++) {
      if (tables.offset[key] >= 0)
        slots_.push_back({tables.offset[key], key, pool_of_layer_[key / tables.experts], {}});
    }
    std::sort(slots_.begin(), slots_.end(), [](const Slot& a, const Slot& b) { return a.offset < b.offset; });
    for (int index = 0; index < int(slots_.size()); index++) {
      Slot& slot = slots_[index];
      slot_of_[slot.key] = index;
      slot.node = pools_[slot.pool].insert({tables.heat[slot.key], index}).first;
    }
  }

  const Pool& pool(int layer) const { return pools_[pool_of_layer_[layer]]; }
  const Slot& slot(int index) const { return slots_[index]; }

  // Empties and withholds the slots that start below `bytes`, and gives back any others that were lent.
  void lend(i64 bytes) {
    while (lent_ < int(slots_.size()) && slots_[lent_].offset < bytes) withhold(lent_++);
    while (lent_ > 0 && slots_[lent_ - 1].offset >= bytes) restore(--lent_);
  }

  // Empties a slot and keeps it from the pool, until `restore`.
  void withhold(int index) {
    Slot& slot = slots_[index];
    if (slot.key >= 0) tables_.offset[slot.key] = -1;
    slot.key = -1;
    pools_[slot.pool].erase(slot.node);
  }

  void restore(int index) {
    slots_[index].node = pools_[slots_[index].pool].insert({-INFINITY, index}).first;
  }

  void place(int key, int index) {
    Slot& slot = slots_[index];
    if (slot.key >= 0) tables_.offset[slot.key] = -1;
    slot.key = key;
    slot_of_[key] = index;
    tables_.offset[key] = slot.offset;
    set_heat(key, tables_.heat[key]);
  }

  void set_heat(int key, double heat) {
    tables_.heat[key] = heat;
    if (tables_.offset[key] < 0) return;
    Slot& slot = slots_[slot_of_[key]];
    auto node = pools_[slot.pool].extract(slot.node);
    node.value().first = heat;
    slot.node = pools_[slot.pool].insert(std::move(node)).position;
  }

 private:
  const CacheTables tables_;
  std::vector<Slot> slots_;  // by offset
  std::vector<Pool> pools_;
  std::vector<int> pool_of_layer_;
  std::vector<int> slot_of_;  // [key], of residents
  int lent_ = 0;              // slots
};
