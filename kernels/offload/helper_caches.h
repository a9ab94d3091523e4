// The planner's side of the helpers: it hands them their experts' entries, and keeps their caches filled with
// the most used experts that the primary lacks. No expert is in two devices' caches.
#pragma once

#include <deque>

#include "kernels/offload/expert_cache.h"

class HelperCaches {
 public:
  explicit HelperCaches(const CacheTables& tables)
      : tables_(tables), store_(*tables.store), keys_(tables.layers * tables.experts), is_arriving_(keys_) {
    for (int index = 0; index < tables.helpers; index++) {
      helpers_.emplace_back(
          ExpertCache(tables, tables.helper_offset + i64(index) * keys_, FIRST_HELPER_DEVICE + index));
    }
  }

  // The cache that holds this expert. A helper must hold it.
  ExpertCache& cache_of(int key) { return helpers_[helper_of(key)].cache; }

  // Writes the plan's OTHER_GPU groups to the helpers' queues, without ringing them.
  void assign(Plan& plan, const Mailbox& mailbox) {
    std::fill_n(plan.by_peer, (tables_.experts + 31) / 32, 0);
    for (int index = 0; index < plan.groups; index++) {
      const Group& group = plan.group[index];
      if (group.tier != OTHER_GPU) continue;
      const int key = plan.layer * tables_.experts + group.expert, helper = helper_of(key);
      HelperQueue& queue = tables_.helper_queues[helper];
      if (!(plan.helpers >> helper & 1)) {
        plan.helpers |= 1 << helper;
        queue.layer = plan.layer;
        queue.rows = mailbox.rows;
        queue.tasks = queue.entries = 0;
        queue.operand_at = mailbox.operand_at;
        queue.products_at = mailbox.products_at;
      }
      const i64 blob = tables_.helper_offset[i64(helper) * keys_ + key];
      queue.task[queue.tasks++] = {blob, group.expert, group.first, group.count};
      queue.entries += group.count;
      if (queue.direct) plan.by_peer[group.expert / 32] |= 1u << group.expert % 32;
    }
  }

  // Has a helper copy in an expert that no device holds. It replaces the helpers' least used expert, if that
  // one's frequency is below `limit`. in_use(key) says whether the step still needs an expert.
  template <class InUse>
  void offer(int key, double limit, const InUse& in_use) {
    if (is_arriving_[key] || store_.presence(key) != ExpertStore::READY) return;
    const int layer = key / tables_.experts;
    int taker = -1, slot = -1;
    for (int index = 0; index < tables_.helpers; index++) {
      const Helper& helper = helpers_[index];
      if (helper.arriving.size() == HelperQueue::MOST_FILLS) continue;
      int candidates_left = 32;  // so that an offer takes constant time
      for (const auto& [frequency, candidate] : helper.cache.pool(layer)) {
        if (frequency >= limit || candidates_left-- == 0) break;
        if (in_use(helper.cache.slot(candidate).key)) continue;
        limit = frequency, taker = index, slot = candidate;
        break;
      }
    }
    if (taker < 0) return;

    Helper& helper = helpers_[taker];
    helper.cache.withhold(slot);
    tables_.helper_queues[taker].fill[helper.offered() % HelperQueue::MOST_FILLS] = {
        store_.offset(key), helper.cache.slot(slot).offset, tables_.layer[layer].blob_bytes, UNSCHEDULED};
    waiting_fills_++;
    helper.arriving.push_back({key, slot, store_.stamp(key)});
    is_arriving_[key] = true;
  }

  // A fill waits from its offer until the helper is told to start it.
  bool has_waiting_fills() const { return waiting_fills_ > 0; }

  template <class Action>
  void each_waiting_fill(int helper, Action action) {
    for (u32 number = helpers_[helper].ordered; number != helpers_[helper].offered(); number++)
      action(tables_.helper_queues[helper].fill[number % HelperQueue::MOST_FILLS]);
  }

  // Starts the waiting fills that are due by this time, or by default all. `layer` was planned last.
  void order_fills(u32 step, int layer, i64 time_ns = UNSCHEDULED) {
    for (int index = 0; waiting_fills_ && index < tables_.helpers; index++) {
      HelperQueue& queue = tables_.helper_queues[index];
      Helper& helper = helpers_[index];
      const u32 before = helper.ordered;
      for (; helper.ordered != helper.offered(); helper.ordered++) {
        Fill& fill = queue.fill[helper.ordered % HelperQueue::MOST_FILLS];
        if (fill.due_ns > time_ns) break;
        fill.step = step;
        fill.layer = layer;
      }
      if (helper.ordered == before) continue;
      waiting_fills_ -= helper.ordered - before;
      ring(queue.ordered, helper.ordered);
      nudge(queue.news);
    }
  }

  // Maps the experts whose copies have finished. The slot stays empty if the primary has fetched the expert
  // meanwhile, or if the store has reused the RAM that the helper was copying from.
  void take_arrivals() {
    for (int index = 0; index < tables_.helpers; index++) {
      Helper& helper = helpers_[index];
      for (; !helper.arriving.empty() && helper.arrived != peek(tables_.helper_queues[index].filled);
           helper.arrived++) {
        const auto [key, slot, stamp] = helper.arriving.front();
        helper.arriving.pop_front();
        is_arriving_[key] = false;
        helper.cache.restore(slot);
        if (store_.holder(key) == NO_DEVICE && store_.stamp(key) == stamp) helper.cache.place(key, slot);
      }
    }
  }

 private:
  static constexpr i64 UNSCHEDULED = LLONG_MAX;

  struct Arrival {
    int key, slot;
    i64 stamp;  // the store's
  };

  struct Helper {
    explicit Helper(ExpertCache&& cache) : cache(std::move(cache)) {}

    u32 offered() const { return arrived + arriving.size(); }

    ExpertCache cache;
    std::deque<Arrival> arriving;
    u32 arrived = 0;
    u32 ordered = 0;
  };

  int helper_of(int key) const { return store_.holder(key) - FIRST_HELPER_DEVICE; }

  const CacheTables tables_;
  const ExpertStore& store_;
  const int keys_;
  std::deque<Helper> helpers_;     // a cache has iterators into itself, and must not be copied
  std::vector<bool> is_arriving_;  // [key]
  int waiting_fills_ = 0;
};
