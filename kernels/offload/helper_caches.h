// The planner's side of the helpers: it hands them their experts' entries, and keeps their caches hot.
// No expert is in two caches, the primary's included.
#pragma once

#include <deque>

#include "kernels/offload/expert_cache.h"

class HelperCaches {
 public:
  explicit HelperCaches(const CacheTables& tables)
      : tables_(tables), keys_(tables.layers * tables.experts), is_arriving_(keys_) {
    for (int index = 0; index < tables.helpers; index++) {
      CacheTables own = tables;
      own.offset = tables.helper_offset + i64(index) * keys_;
      helpers_.emplace_back(own);
      for (int key = 0; key < keys_; key++) {
        if (own.offset[key] >= 0) tables.elsewhere[key] = index + 1;
      }
    }
  }

  // The cache of the helper that holds this expert. One must.
  ExpertCache& holder(int key) { return helpers_[tables_.elsewhere[key] - 1].cache; }

  // Writes the plan's OTHER_GPU groups on their helper_queues, which are not rung yet.
  void assign(Plan& plan, const Mailbox& mailbox) {
    std::fill_n(plan.by_peer, (tables_.experts + 31) / 32, 0);
    for (int index = 0; index < plan.groups; index++) {
      const Group& group = plan.group[index];
      if (group.tier != OTHER_GPU) continue;
      const int key = plan.layer * tables_.experts + group.expert, helper = tables_.elsewhere[key] - 1;
      HelperQueue& helper_queue = tables_.helper_queues[helper];
      if (!(plan.helpers >> helper & 1)) {
        plan.helpers |= 1 << helper;
        helper_queue.layer = plan.layer;
        helper_queue.rows = mailbox.rows;
        helper_queue.tasks = helper_queue.entries = 0;
        helper_queue.operand_at = mailbox.operand_at;
        helper_queue.products_at = mailbox.products_at;
      }
      const i64 blob = tables_.helper_offset[i64(helper) * keys_ + key];
      helper_queue.task[helper_queue.tasks++] = {blob, group.expert, group.first, group.count};
      helper_queue.entries += group.count;
      if (helper_queue.direct) plan.by_peer[group.expert / 32] |= 1u << group.expert % 32;
    }
  }

  // Has a helper take in an expert that no device holds, in place of the coldest that is colder than `limit`.
  // in_use(key) says whether the step still needs an expert.
  template <class InUse>
  void offer(int key, double limit, const InUse& in_use) {
    if (is_arriving_[key]) return;
    const int layer = key / tables_.experts;
    int taker = -1, slot = -1;
    for (int index = 0; index < tables_.helpers; index++) {
      const Helper& helper = helpers_[index];
      if (helper.arriving.size() == HelperQueue::MOST_FILLS) continue;
      int looks = 32;  // so that an offer takes constant time
      for (const auto& [heat, candidate] : helper.cache.pool(layer)) {
        if (heat >= limit || looks-- == 0) break;
        if (in_use(helper.cache.slot(candidate).key)) continue;
        limit = heat, taker = index, slot = candidate;
        break;
      }
    }
    if (taker < 0) return;

    Helper& helper = helpers_[taker];
    if (const int victim = helper.cache.slot(slot).key; victim >= 0) tables_.elsewhere[victim] = 0;
    helper.cache.withhold(slot);
    const ExpertLayer& shape = tables_.layer[layer];
    const i64 source = shape.offset + key % tables_.experts * shape.blob_bytes;
    tables_.helper_queues[taker].fill[helper.offered() % HelperQueue::MOST_FILLS] = {source, helper.cache.slot(slot).offset,
                                                                      shape.blob_bytes, UNSCHEDULED};
    waiting_fills_++;
    helper.arriving.push_back({key, slot});
    is_arriving_[key] = true;
  }

  // A fill waits from its offer until it is ordered.
  bool has_waiting_fills() const { return waiting_fills_ > 0; }

  template <class Action>
  void each_waiting_fill(int helper, Action action) {
    for (u32 number = helpers_[helper].ordered; number != helpers_[helper].offered(); number++)
      action(tables_.helper_queues[helper].fill[number % HelperQueue::MOST_FILLS]);
  }

  // Rings for the waiting fills that are due by this time, or by default for all. The layer is the latest
  // planned.
  void order_fills(u32 step, int layer, i64 time_ns = UNSCHEDULED) {
    for (int index = 0; waiting_fills_ && index < tables_.helpers; index++) {
      HelperQueue& helper_queue = tables_.helper_queues[index];
      Helper& helper = helpers_[index];
      const u32 before = helper.ordered;
      for (; helper.ordered != helper.offered(); helper.ordered++) {
        Fill& fill = helper_queue.fill[helper.ordered % HelperQueue::MOST_FILLS];
        if (fill.due_ns > time_ns) break;
        fill.step = step;
        fill.layer = layer;
      }
      if (helper.ordered == before) continue;
      waiting_fills_ -= helper.ordered - before;
      ring(helper_queue.ordered, helper.ordered);
      nudge(helper_queue.news);
    }
  }

  // Maps the experts whose copies are over. One that the primary has fetched meanwhile leaves its slot empty.
  void take_arrivals() {
    for (int index = 0; index < tables_.helpers; index++) {
      Helper& helper = helpers_[index];
      for (; !helper.arriving.empty() && helper.arrived != peek(tables_.helper_queues[index].filled);
           helper.arrived++) {
        const auto [key, slot] = helper.arriving.front();
        helper.arriving.pop_front();
        is_arriving_[key] = false;
        helper.cache.restore(slot);
        if (tables_.offset[key] >= 0) continue;
        helper.cache.place(key, slot);
        tables_.elsewhere[key] = index + 1;
      }
    }
  }

 private:
  static constexpr i64 UNSCHEDULED = LLONG_MAX;

  struct Helper {
    explicit Helper(const CacheTables& tables) : cache(tables) {}

    u32 offered() const { return arrived + arriving.size(); }

    ExpertCache cache;
    std::deque<std::pair<int, int>> arriving;  // (key, slot)
    u32 arrived = 0;
    u32 ordered = 0;
  };

  const CacheTables tables_;
  const int keys_;
  std::deque<Helper> helpers_;     // a cache cannot move
  std::vector<bool> is_arriving_;  // [key]
  int waiting_fills_ = 0;
};
