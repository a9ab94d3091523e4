// The planner's tables for one device's cache: which slot holds which expert, and which to evict first.
// Python reads this header.
#pragma once

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "kernels/offload/expert_store.h"

// Arrays that Python owns. Those without a shape are indexed by key.
struct CacheTables {
  const ExpertLayer* layer;    // [layers]
  ExpertStore* store;          // is told of every change
  i64* offset;                 // in the primary's cache, or -1. The first values say where the slots are.
  i64* helper_offset;          // [helpers][keys], likewise
  HelperQueue* helper_queues;  // [helpers]
  double* frequency;           // log2 of the uses, each weighted by 2^(its time in half-lives)
  double* uses;                // undecayed, for the profile
  i64 staging_offset;
  i64 staging_stride;
  int staging_slots;
  int cpu_rows;  // the exchange has no room for the CPU tier's part in a larger batch
  int layers;
  int experts;
  int top_k;
  int helpers;
};

class ExpertCache {
 public:
  using Pool = std::set<std::pair<double, int>>;  // (frequency, slot) for one blob size, least used first

  struct Slot {
    i64 offset, end;
    int key;  // -1 if it is empty
    int pool;
    Pool::iterator node;
  };

  // offsets: [keys]
  ExpertCache(const CacheTables& tables, i64* offsets, int holder)
      : tables_(tables),
        offsets_(offsets),
        holder_(holder),
        pools_(tables.layers),
        slot_of_(tables.layers * tables.experts) {
    for (int layer = 0; layer < tables.layers; layer++) {
      int pool = 0;
      while (tables.layer[pool].blob_bytes != tables.layer[layer].blob_bytes) pool++;
      pool_of_layer_.push_back(pool);
    }
    for (int key = 0; key < tables.layers * tables.experts; key++) {
      if (offsets[key] < 0) continue;
      const int layer = key / tables.experts;
      slots_.push_back(
          {offsets[key], offsets[key] + tables.layer[layer].blob_bytes, key, pool_of_layer_[layer], {}});
      tables.store->set_holder(key, holder, offsets[key]);
    }
    std::ranges::sort(slots_, {}, &Slot::offset);
    end_ = slots_.size();
    for (int index = 0; index < end_; index++) {
      Slot& slot = slots_[index];
      slot_of_[slot.key] = index;
      slot.node = pools_[slot.pool].insert({tables.frequency[slot.key], index}).first;
    }
  }

  const Pool& pool(int layer) const { return pools_[pool_of_layer_[layer]]; }
  const Slot& slot(int index) const { return slots_[index]; }

  // Withholds the slots that are not wholly within these bytes, and restores those that are again.
  void limit_to(i64 begin_bytes, i64 end_bytes) {
    const auto slots_before = [&](auto is_before) {
      return int(std::ranges::partition_point(slots_, is_before) - slots_.begin());
    };
    const int begin = slots_before([&](const Slot& slot) { return slot.offset < begin_bytes; });
    const int end = std::max(begin, slots_before([&](const Slot& slot) { return slot.end <= end_bytes; }));
    if (begin == begin_ && end == end_) return;
    for (int index = 0; index < int(slots_.size()); index++) {
      const bool was_usable = begin_ <= index && index < end_, is_usable = begin <= index && index < end;
      if (was_usable && !is_usable) withhold(index);
      if (is_usable && !was_usable) restore(index);
    }
    begin_ = begin, end_ = end;
  }

  // Empties a slot and keeps it out of its pool, until `restore`.
  void withhold(int index) {
    evict(slots_[index]);
    pools_[slots_[index].pool].erase(slots_[index].node);
  }

  void restore(int index) {
    slots_[index].node = pools_[slots_[index].pool].insert({-INFINITY, index}).first;
  }

  // The expert has not arrived after all. Its slot is the next to be taken.
  void remove(int key) {
    const int index = slot_of_[key];
    withhold(index);
    restore(index);
  }

  void place(int key, int index) {
    Slot& slot = slots_[index];
    evict(slot);
    slot.key = key;
    slot_of_[key] = index;
    offsets_[key] = slot.offset;
    tables_.store->set_holder(key, holder_, slot.offset);
    reorder(key);
  }

  // After the frequency of an expert in this cache has changed.
  void reorder(int key) {
    Slot& slot = slots_[slot_of_[key]];
    auto node = pools_[slot.pool].extract(slot.node);
    node.value().first = tables_.frequency[key];
    slot.node = pools_[slot.pool].insert(std::move(node)).position;
  }

 private:
  void evict(Slot& slot) {
    if (slot.key < 0) return;
    offsets_[slot.key] = -1;
    tables_.store->set_holder(slot.key, NO_DEVICE);
    slot.key = -1;
  }

  const CacheTables tables_;
  i64* const offsets_;
  const int holder_;
  std::vector<Slot> slots_;  // by offset
  std::vector<Pool> pools_;
  std::vector<int> pool_of_layer_;
  std::vector<int> slot_of_;  // [key], of the experts that it holds
  int begin_ = 0, end_ = 0;   // the slots that are not withheld for buffers or KV
};
