// Where the experts of each wave lie in the ring of a large batch, and when they are copied; see Waves.
//
// A layer's waves take the buffers in turn, and the next layer's go on from there. When a wave starts, the
// buffer of the one before is free, and the link fills it for a later wave. So a layer's first waves are
// copied during the layer before, on a prediction. They are called early here.
#pragma once

#include "kernels/offload/expert_cache.h"

// Where a fetch goes unless it has a cache slot, and its waves; see Fetch.
struct Place {
  i64 target;
  int copied_in;
  int used_in;
};

class WaveRing {
 public:
  explicit WaveRing(const CacheTables& tables) : experts_(tables.experts), stride_(tables.staging_stride) {}

  void begin_step(Waves waves, i64 end_offset) {
    waves_ = waves;
    slots_ = (experts_ + waves.count - 1) / waves.count;
    offset_ = end_offset - waves.buffers * slots_ * stride_;
    early_keys_.assign(is_used() ? early_waves() * slots_ : 0, -1);
  }

  bool is_used() const { return waves_.buffers > 0; }
  int early_waves() const { return waves_.buffers - 1; }
  int early_slots() const { return early_keys_.size(); }

  // Calls is_needed(key, place) for each expert that was prefetched for this layer. The others give way.
  template <class IsNeeded>
  void keep_early(int layer, IsNeeded is_needed) {
    for (int index = 0; index < early_slots(); index++) {
      int& key = early_keys_[index];
      if (key >= 0 && !is_needed(key, place(layer, index, BEFORE_WAVES))) key = -1;
    }
    hole_ = 0;
  }

  // For one of the layer's `count` fetches, which must be asked for in order. Those that the later waves have
  // no room for come first, and fill the early waves' empty slots.
  Place fetch_place(int layer, int number, int count) {
    const int overflow = std::max(count - (waves_.count * slots_ - early_slots()), 0);
    if (number >= overflow) {
      const int index = number - overflow;
      return place(layer, early_slots() + index, index / slots_);
    }
    while (early_keys_[hole_] >= 0) hole_++;
    return place(layer, hole_++, BEFORE_WAVES);
  }

  void end_layer() { std::ranges::fill(early_keys_, -1); }

  // For the next layer's `number`th expert of an early wave. `key` is -1 if that goes to a cache slot.
  Place prefetch_place(int layer, int wave, int number, int key) {
    early_keys_[wave * slots_ + number] = key;
    return place(layer + 1, wave * slots_ + number, waves_.count - early_waves() + wave);
  }

 private:
  Place place(int layer, int index, int copied_in) const {
    const int wave = index / slots_, buffer = (layer * waves_.count + wave) % waves_.buffers;
    return {offset_ + (buffer * slots_ + index % slots_) * stride_, copied_in, wave};
  }

  const int experts_;
  const i64 stride_;
  Waves waves_ = {1, 0};
  int slots_ = 0;  // in a buffer
  i64 offset_ = 0;
  std::vector<int> early_keys_;  // or -1
  int hole_ = 0;                 // the early slots before it are taken
};
