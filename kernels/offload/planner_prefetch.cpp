// What the link and the CPU do ahead of a layer, on a prediction, and what becomes of that at its post.
// Times are in nanoseconds after the current layer's post.
#include <span>

#include "kernels/offload/planner.h"

namespace {

constexpr double CHANCE_MEMORY = 32;  // predictions of one layer and class

}  // namespace

// The last layer's prefetches

// Unfinished ones are cancelled if the layer has not chosen their experts. The others become misses again,
// since the CPU may now be the quicker.
void Planner::review_prefetches(const Mailbox& mailbox, Plan& plan) {
  std::fill_n(plan.cancelled, (tables_.experts + 31) / 32, 0);
  link_free_ns_ = 0;
  i64 pending = mailbox.pending_bytes - i64(policy_.plan_latency_ns / policy_.link_ns_per_byte);
  for (int index = int(prefetches_.size()) - 1; index >= 0 && pending > 0; index--) {
    const auto [key, can_cancel, is_fill] = prefetches_[index];
    const int expert = key % tables_.experts, left = std::min(pending, blob_bytes(key));
    pending -= left;
    if (!can_cancel) {
      link_free_ns_ += left * policy_.link_ns_per_byte;
    } else if (grouper_.routed(expert)) {
      const int group = group_of_[expert], copied = blob_bytes(key) - left;
      unranked_[misses_++] = {.key = key,
                              .rows = plan.group[group].count,
                              .group = group,
                              .copied_bytes = copied,
                              .is_pending = true};
    } else {
      cancel(key, plan);
    }
  }
  i64 warmed = warmed_bytes_;
  for (const int key : hinted_) {
    const int bytes = std::min(warmed, blob_bytes(key));
    warmed -= bytes;
    if (bytes == 0 || !grouper_.routed(key % tables_.experts)) continue;
    for (Miss& miss : std::span(unranked_, misses_)) {
      if (miss.key == key) miss.warm_bytes = bytes;
    }
  }
}

// The link is to get the first `wanted` misses. Those that it is already copying need no fetch.
void Planner::resolve_pending(int wanted, Plan& plan) {
  int kept = 0;
  fetched_ = wanted;
  for (int rank = 0; rank < misses_; rank++) {
    const Miss& miss = ranked_[rank];
    if (miss.is_pending && rank < wanted) {
      link_free_ns_ += link_ns(miss);
      fetched_--;
      continue;
    }
    if (miss.is_pending) {
      cancel(miss.key, plan);
      plan.group[miss.group].tier = CPU;
    }
    ranked_[kept++] = miss;
  }
  misses_ = kept;
}

void Planner::cancel(int key, Plan& plan) {
  const int expert = key % tables_.experts;
  plan.cancelled[expert / 32] |= 1u << expert % 32;
  cache_.remove(key);
}

void Planner::learn_predictions(u8* tiers, Counters& counters) {
  for (const Miss& miss : predicted_) {
    double& chance = chances_[class_of(miss)];
    chance += (grouper_.routed(miss.key % tables_.experts) - chance) / CHANCE_MEMORY;
  }
  for (const Prefetch& prefetch : prefetches_) {
    if (prefetch.is_fill) continue;
    const int expert = prefetch.key % tables_.experts;
    const bool is_routed = grouper_.routed(expert);
    if (is_routed && tiers[expert] == CPU) continue;
    if (is_routed) tiers[expert] = PCIE;  // it came over the link, so it is no hit
    counters.predictions_fetched++;
    counters.predictions_used += is_routed;
  }
  predicted_.assign(ranked_, ranked_ + misses_);
  prefetches_.swap(next_prefetches_);
}

// The next layer's

void Planner::look_ahead(const Mailbox& mailbox, Plan& plan) {
  double cpu_free_ns = 0;
  for (int rank = fetched_; rank < misses_; rank++) cpu_free_ns += cpu_ns(ranked_[rank]);
  const double post_ns = std::max(link_free_ns_ + experts_ns_, cpu_free_ns) + trunk_ns_;
  misses_ = fetched_ = 0;
  for (const Prediction& prediction : std::span(mailbox.prediction, mailbox.predictions)) {
    const Miss& miss = unranked_[misses_] = predicted_miss(prediction);
    misses_ += store_.holder(miss.key) == NO_DEVICE;
  }
  rank_misses(true);
  next_prefetches_.clear();
  if (!mailbox.waits) return;  // the primary will not read this plan

  if (follows_costs() && fetchable_ > 0) {
    // Before the post, the CPU can only warm the experts of a hint.
    const double saved_ns_per_byte = std::max(policy_.cpu_ns_per_byte - policy_.cpu_warm_ns_per_byte, 0.0);
    const double hint_ns = Hint::MOST * blob_bytes(ranked_[0].key) * saved_ns_per_byte;
    const double cpu_start_ns = std::max(cpu_free_ns, post_ns - hint_ns);
    const int wanted = has_cpu_ ? balanced_fetches(link_free_ns_, cpu_start_ns, post_ns, true) : fetchable_;
    if (ring_.is_used()) {
      prefetch_into_ring(wanted, plan);
    } else {
      prefetch_into_cache(wanted, cpu_free_ns, post_ns, plan);
    }
  }
  if (!ring_.is_used()) add_fills(post_ns, plan);
}

void Planner::add_prefetch(Plan& plan, int key, int slot, const Place& place, bool is_fill) {
  write_fetch(plan, key, 0, slot, place);
  const Fetch& fetch = plan.fetch[plan.fetches + plan.prefetches++];
  // The store counts on the copies that it has numbered.
  next_prefetches_.push_back({key, !is_fill && fetch.number == 0 && !ring_.is_used(), is_fill});
}

// Copies that can be cancelled also take what time the link has left before the post.
void Planner::prefetch_into_cache(int wanted, double cpu_free_ns, double post_ns, Plan& plan) {
  // If RAM limits both, a copy takes this share of the bandwidth from the CPU, which this layer waits for.
  const double ram_share = policy_.cpu_ns_per_byte / (policy_.cpu_ns_per_byte + policy_.link_ns_per_byte);
  for (; fetched_ < fetchable_; fetched_++) {
    const Miss& miss = ranked_[fetched_];
    const bool can_cancel = store_.is_loaded() && store_.is_pinned(miss.key);
    if (fetched_ >= wanted && !(can_cancel && link_free_ns_ < post_ns)) break;
    const double delay_ns = ram_share * std::clamp(cpu_free_ns - link_free_ns_, 0.0, link_ns(miss));
    const int slot = chance(miss) * link_ns(miss) > (1 - chance(miss)) * delay_ns ? next_victim(1) : -1;
    if (slot < 0) break;
    add_prefetch(plan, miss.key, slot, {}, false);
  }
}

// The early waves take the experts in turn, so that they have about as many rows each.
void Planner::prefetch_into_ring(int wanted, Plan& plan) {
  fetched_ = std::min(wanted, ring_.early_slots());
  for (int wave = 0; wave < ring_.early_waves(); wave++) {
    for (int rank = wave, number = 0; rank < fetched_; rank += ring_.early_waves(), number++) {
      const Miss& miss = ranked_[rank];
      const int slot = slot_in_waves(miss, 1);
      add_prefetch(plan, miss.key, slot, ring_.prefetch_place(layer_, wave, number, slot < 0 ? miss.key : -1),
                   false);
    }
  }
}

// A fill copies a much used expert that the CPU has computed. Without fills, the cache would not adapt while
// the CPU takes every miss. An unpinned expert is first copied to the bounce buffer, and fetched some layers
// later.
void Planner::add_fills(double post_ns, Plan& plan) {
  const auto fill = [&](int key) {
    const int slot = next_victim(0);
    if (slot >= 0 && deserves_slot(recent_uses(key), slot)) add_prefetch(plan, key, slot, {}, true);
  };
  const bool has_time =
      plan.prefetches == 0 ||
      link_free_ns_ + tables_.layer[layer_].blob_bytes * policy_.link_ns_per_byte <= post_ns;
  if (best_cpu_miss_ >= 0 && has_time && store_.is_pinned(best_cpu_miss_) &&
      store_.presence(best_cpu_miss_) == ExpertStore::READY) {
    fill(best_cpu_miss_);
  }
  if (store_.is_all_pinned() || is_prefill_) return;

  if (const int copied = store_.finished_idle_copy(layer_); copied >= 0) {
    if (can_fill(copied, plan)) fill(copied);
    store_.drop_idle_copy(copied);
  }
  const ExpertCache::Pool& pool = cache_.pool(layer_);
  const int key = best_unpinned_miss_;  // its use in this layer has not been counted yet
  if (key >= 0 && !pool.empty() && store_.is_in_unpinned_ram(key) &&
      deserves_slot(recent_uses(key) + policy_.unpinned_weight, pool.begin()->second)) {
    store_.add_idle_copy(key);
  }
}

// Whether no device has the expert, and the plan does not fetch it either.
bool Planner::can_fill(int key, const Plan& plan) const {
  const std::span fetches(plan.fetch, plan.fetches + plan.prefetches);
  return store_.holder(key) == NO_DEVICE && std::ranges::count(fetches, key, &Fetch::key) == 0;
}

bool Planner::deserves_slot(double uses, int slot) const {
  const int victim = cache_.slot(slot).key;
  return uses > (victim < 0 ? 0 : recent_uses(victim)) + policy_.fill_margin;
}

// An empty hint stops the CPU tier's work on the one before.
void Planner::write_hint(Hint& hint) {
  hinted_.clear();
  for (int rank = fetched_; has_cpu_ && rank < misses_ && hinted_.size() < Hint::MOST; rank++) {
    if (store_.presence(ranked_[rank].key) == ExpertStore::READY) hinted_.push_back(ranked_[rank].key);
  }
  if (hinted_.empty() && hint.count == 0) return;
  __atomic_store_n(&hint.number, hint.number + 1, __ATOMIC_RELAXED);
  __atomic_thread_fence(__ATOMIC_RELEASE);
  hint.count = 0;
  for (const int key : hinted_) {
    hint.layer = key / tables_.experts;
    hint.expert[hint.count] = key % tables_.experts;
    hint.offset[hint.count++] = store_.offset(key);
  }
  __atomic_store_n(&hint.number, hint.number + 1, __ATOMIC_RELEASE);
}

// Has the next layer's predicted experts read from the disk.
void Planner::read_ahead() {
  store_.release_slots();
  const std::span predicted(ranked_ + fetched_, misses_ - fetched_);
  const auto is_ready = [&](const Miss& miss) { return store_.presence(miss.key) == ExpertStore::READY; };
  if (std::ranges::all_of(predicted, is_ready)) return;
  for (const Miss& miss : predicted) store_.keep(miss.key);
  for (const Miss& miss : predicted) store_.read_ahead(miss.key);
  store_.start_io();
}
