// Gives each routed expert a tier, and decides what the link copies into the primary's cache.
// Python reads this header.
#pragma once

#include "kernels/offload/grouping.h"
#include "kernels/transfers/layer_traffic.h"

// Set from Python, between steps.
struct Policy {
  double pcie_share;  // of the misses; negative: split by the costs below, and follow predictions
  double link_ns_per_byte;
  double cpu_ns_per_byte;      // for an expert's first row
  double cpu_row_ns_per_byte;  // for each further row
  double half_life;            // of a use, in positions
  double fill_margin;          // a CPU miss is also copied in if it is this many uses hotter than the victim
  double helper_margin;  // a helper takes an expert in if it is this many half-lives hotter than the victim
};

// For each layer, call plan(), then look_ahead(), then settle(). The first two only read the cache.
class Planner {
 public:
  Planner(const CacheTables& tables, const Policy* policy)
      : tables_(tables), policy_(*policy), cache_(tables), helpers_(tables), traffic_(tables, helpers_) {}

  // Moves the clock. A prompt's rows age as if they had been decoded one by one. A step that starts at a
  // later layer goes over positions that have been counted.
  void begin_step(int rows, int advance, i64 loan_bytes, int first_layer = 0) {
    first_layer_ = first_layer;
    const double elapsed = advance / policy_.half_life;
    // In a long step each layer ages at its turn. Else the layers to come would look coldest, and be evicted.
    layer_ageing_ = advance > SMALL_BATCH_ROWS ? elapsed : 0;
    if (first_layer == 0) now_ += elapsed - layer_ageing_;
    row_weight_.resize(rows);
    for (int row = 0; row < rows; row++) row_weight_[row] = std::exp2(-elapsed * (rows - 1 - row) / rows);
    cache_.lend(loan_bytes);
    forget_copies();
  }

  // Returns the number of experts that the primary lacks, or -1 if an id is out of range.
  int plan(int layer, const short* ids, int count, const Mailbox& mailbox, Plan& plan, int* entries) {
    layer_ = plan.layer = layer;
    // Before the first layer lies the gap between two steps, and no layer of this size.
    experts_ns_ = layer > first_layer_ ? mailbox.experts_ns : 0;
    trunk_ns_ = layer > first_layer_ ? mailbox.trunk_ns : 0;
    link_free_ns_ = std::max(later_ns_ - mailbox.later_ns, 0.0);
    plan.fetches = plan.prefetches = plan.cpu_groups = plan.helpers = 0;
    plan.groups = grouper_.group(ids, count, tables_.experts, plan.group, entries);
    if (plan.groups < 0) return -1;
    round_++;
    for (int i = 0; i < mailbox.predictions; i++) predicted_in_[mailbox.prediction[i].expert] = round_;
    for (int ahead = 0; ahead < 2; ahead++)
      victims_[ahead] = cache_.pool(std::min(layer + ahead, tables_.layers - 1)).begin();

    int lacking = 0;
    misses_ = 0;
    for (int index = 0; index < plan.groups; index++) {
      Group& group = plan.group[index];
      const int key = layer * tables_.experts + group.expert;
      const int absent = tables_.offset[key] < 0, missed = absent & !tables_.elsewhere[key];
      group.tier = Tier(absent * OTHER_GPU + missed * (CPU - OTHER_GPU));
      unranked_[misses_] = {key, group.count, index};
      misses_ += missed;
      lacking += absent;
    }
    rank_misses();
    const int wanted = follows_costs() ? balanced_fetches(layer, link_free_ns_, 1) : shared_fetches();
    for (int staged = 0; plan.fetches < wanted; plan.fetches++) {
      const Miss& miss = ranked_[plan.fetches];
      const int slot = next_victim(0);
      if (slot < 0 && staged == tables_.staging_slots) break;  // the rest stay with the CPU
      add_fetch(plan, miss.key, slot, slot < 0 ? staged++ : 0);
      plan.group[miss.group].tier = PCIE;
    }
    plan.cpu_groups = misses_ - plan.fetches;
    if (tables_.helpers) helpers_.assign(plan, mailbox);
    return lacking;
  }

  // Adds the copies that run while the primary goes on: the next layer's likely misses, or else a hot miss of
  // this one, without which the cache would not adapt while the CPU takes every miss.
  Hint look_ahead(const Mailbox& mailbox, Plan& plan) {
    const double start_ns = link_free_ns_;
    const double layer_end_ns = std::max(start_ns + experts_ns_, cpu_ns(layer_, plan.fetches));
    const int hottest_miss = misses_ && !plan.fetches ? ranked_[0].key : -1, next = layer_ + 1;
    misses_ = 0;
    for (int i = 0; i < mailbox.predictions; i++) {
      const int key = next * tables_.experts + mailbox.prediction[i].expert;
      unranked_[misses_] = {key, mailbox.prediction[i].rows, 0};
      misses_ += tables_.offset[key] < 0 && !tables_.elsewhere[key];
    }
    rank_misses();
    const double head_start_ns = layer_end_ns + trunk_ns_ - start_ns;
    const int wanted = misses_ && follows_costs() ? balanced_fetches(next, -head_start_ns, precision_) : 0;
    for (int slot; plan.prefetches < wanted && (slot = next_victim(1)) >= 0; plan.prefetches++) {
      add_fetch(plan, ranked_[plan.prefetches].key, slot, 0);
    }
    Hint hint = {short(next), {}};
    for (int i = 0, rank = plan.prefetches; i < Hint::MOST; i++, rank++) {
      hint.expert[i] = rank < misses_ ? ranked_[rank].key % tables_.experts : -1;
    }

    const int slot = hottest_miss >= 0 && plan.prefetches == 0 ? next_victim(0) : -1;
    if (slot >= 0) {
      const int victim = cache_.slot(slot).key;
      if (recent_uses(hottest_miss) > (victim < 0 ? 0 : recent_uses(victim)) + policy_.fill_margin) {
        add_fetch(plan, hottest_miss, slot, 0);
        plan.prefetches++;
      }
    }
    later_ns_ = link_free_ns_ - start_ns;
    return hint;
  }

  // Applies the plan's edits and counts its uses, after it has been published.
  // tiers: [experts]. An expert that a prediction brought in came over the link, and so is no hit.
  void settle(const Plan& plan, const int* entries, u8* tiers, Counters& counters) {
    const int base = layer_ * tables_.experts;
    for (int index = 0; index < plan.groups; index++)
      tiers[plan.group[index].expert] = plan.group[index].tier;
    for (const int key : fetched_on_prediction_) {
      const bool used = grouper_.routed(key - base);
      if (used) tiers[key - base] = PCIE;
      counters.predictions_fetched++;
      counters.predictions_used += used;
      precision_ += (used - precision_) / 256;
    }
    fetched_on_prediction_.clear();
    for (int index = 0; index < plan.fetches + plan.prefetches; index++) {
      const int key = plan.fetch[index].key;
      if (plan.fetch[index].stays) cache_.place(key, fetch_slot_[index]);
      if (key >= base + tables_.experts) fetched_on_prediction_.push_back(key);
    }
    for (int key = base; layer_ageing_ > 0 && key < base + tables_.experts; key++) {
      set_heat(key, tables_.heat[key] - layer_ageing_);
    }
    for (int index = 0; index < plan.groups; index++) {
      const Group& group = plan.group[index];
      const int key = base + group.expert;
      double uses = recent_uses(key);
      for (int i = 0; i < group.count; i++) uses += row_weight_[entries[group.first + i] / tables_.top_k];
      set_heat(key, now_ + std::log2(std::max(uses, 1e-30)));
      tables_.uses[key] += group.count;
    }
    if (tables_.helpers) adapt_helpers(plan);
  }

  // Between steps, and for plans that no primary carries out.
  void forget_copies() {
    later_ns_ = 0;
    fetched_on_prediction_.clear();
  }

  const CacheTables& tables() const { return tables_; }
  const Policy& policy() const { return policy_; }
  HelperCaches& helpers() { return helpers_; }
  LayerTraffic& traffic() { return traffic_; }

 private:
  struct Miss {
    int key;
    int rows;
    int group;
  };

  static constexpr int HEAT_LEVELS = 24, ROW_LEVELS = 24, LEVELS = HEAT_LEVELS + ROW_LEVELS;

  bool follows_costs() const { return policy_.pcie_share < 0; }
  double recent_uses(int key) const { return std::exp2(tables_.heat[key] - now_); }

  void set_heat(int key, double heat) {
    (tables_.elsewhere[key] ? helpers_.holder(key) : cache_).set_heat(key, heat);
  }

  // Offers the helpers what the primary has not kept: this layer's other misses, and the experts it evicted.
  void adapt_helpers(const Plan& plan) {
    const int base = layer_ * tables_.experts;
    const auto in_use = [&](int key) {  // a long step will route to most experts of the layers to come
      return key < base + tables_.experts ? key >= base && grouper_.routed(key - base) : layer_ageing_ > 0;
    };
    const auto offer = [&](int key) {
      if (key < 0 || tables_.offset[key] >= 0 || tables_.elsewhere[key]) return;
      helpers_.offer(key, tables_.heat[key] - policy_.helper_margin, in_use);
    };
    helpers_.take_arrivals();
    for (int index = 0; index < plan.groups; index++) {
      if (plan.group[index].tier >= PCIE) offer(base + plan.group[index].expert);
    }
    for (int index = 0; index < plan.fetches + plan.prefetches; index++) offer(plan.fetch[index].victim);
  }

  // A counting sort of the misses, the best to fetch first: most rows, and among single rows the hottest.
  void rank_misses() {
    if (misses_ == 0) return;
    int start[LEVELS + 1] = {};
    for (int i = 0; i < misses_; i++) {
      const Miss& miss = unranked_[i];
      const double heat = tables_.heat[miss.key] - now_;
      const int by_heat = int(std::clamp(3 * heat + HEAT_LEVELS / 2, 0.0, HEAT_LEVELS - 1.0));
      const int by_rows = HEAT_LEVELS + std::min(miss.rows - 2, ROW_LEVELS - 1);
      level_[i] = LEVELS - 1 - (miss.rows > 1 ? by_rows : by_heat);
      start[level_[i] + 1]++;
    }
    for (int level = 0; level < LEVELS; level++) start[level + 1] += start[level];
    for (int i = 0; i < misses_; i++) ranked_[start[level_[i]]++] = unranked_[i];
  }

  int shared_fetches() {
    share_owed_ += policy_.pcie_share * misses_;  // the fraction carries over, so lone misses share too
    const int wanted = std::min(int(share_owed_), misses_);
    share_owed_ -= wanted;
    return wanted;
  }

  double miss_ns(int layer, int rank) const {
    const double further_rows = ranked_[rank].rows - 1;
    return tables_.layer[layer].blob_bytes *
           (policy_.cpu_ns_per_byte + policy_.cpu_row_ns_per_byte * further_rows);
  }

  double cpu_ns(int layer, int first_rank) const {
    double total = 0;
    for (int rank = first_rank; rank < misses_; rank++) total += miss_ns(layer, rank);
    return total;
  }

  // How many misses to fetch, so that the primary and the CPU finish the layer together. The link is free
  // link_ns after the layer's post, which for a prediction is before it. A prediction is right with this
  // chance.
  int balanced_fetches(int layer, double link_ns, double chance) const {
    const double copy_ns = tables_.layer[layer].blob_bytes * policy_.link_ns_per_byte;
    int wanted = 0;
    for (double cpu_left_ns = cpu_ns(layer, 0); wanted < misses_; cpu_left_ns -= miss_ns(layer, wanted++)) {
      link_ns += copy_ns;
      if (link_ns > 0 && link_ns + experts_ns_ >= chance * cpu_left_ns) break;
    }
    return wanted;
  }

  // The coldest slot not yet taken for this layer (ahead = 0) or the next (1), or -1. An expert that is
  // routed now or predicted for the next layer keeps its place.
  int next_victim(int ahead) {
    const ExpertCache::Pool& pool = cache_.pool(layer_ + ahead);
    auto& cursor = victims_[&pool != &cache_.pool(layer_)];
    const int experts = tables_.experts;
    while (cursor != pool.end()) {
      const int slot = cursor++->second, key = cache_.slot(slot).key, index = key - layer_ * experts;
      if (key < 0 || index < 0 || index >= 2 * experts) return slot;
      if (index < experts ? !grouper_.routed(index) : predicted_in_[index - experts] != round_) return slot;
    }
    return -1;
  }

  // Writes the plan's next fetch, into a slot of the cache or else into a staging slot.
  void add_fetch(Plan& plan, int key, int slot, int staging_slot) {
    const ExpertLayer& layer = tables_.layer[key / tables_.experts];
    const int index = plan.fetches + plan.prefetches;
    const i64 source = layer.offset + key % tables_.experts * layer.blob_bytes;
    const i64 target =
        slot < 0 ? tables_.staging_offset + staging_slot * tables_.staging_stride : cache_.slot(slot).offset;
    plan.fetch[index] = {source,   target, int(layer.blob_bytes), key, slot < 0 ? -1 : cache_.slot(slot).key,
                         slot >= 0};
    fetch_slot_[index] = slot;
    link_free_ns_ += layer.blob_bytes * policy_.link_ns_per_byte;
  }

  const CacheTables tables_;
  const Policy& policy_;
  ExpertCache cache_;
  HelperCaches helpers_;
  LayerTraffic traffic_;
  Grouper grouper_;

  double now_ = 0;  // in half-lives
  int first_layer_ = 0;
  double layer_ageing_ = 0;
  std::vector<double> row_weight_;
  double share_owed_ = 0;
  double later_ns_ = 0;     // what the last plan's later fetches take
  double precision_ = 0.7;  // of the predictions that were fetched
  std::vector<int> fetched_on_prediction_;

  // Of the layer in hand.
  int layer_ = 0;
  double experts_ns_ = 0, trunk_ns_ = 0;  // what the primary takes when nothing holds it up
  double link_free_ns_ = 0;               // after the post, when the copies planned so far should be over
  i64 round_ = 0;
  i64 predicted_in_[MAX_EXPERTS] = {};  // the round
  ExpertCache::Pool::const_iterator victims_[2];
  int misses_ = 0;
  Miss unranked_[MAX_EXPERTS + 1];
  Miss ranked_[MAX_EXPERTS];
  int level_[MAX_EXPERTS];
  int fetch_slot_[2 * MAX_EXPERTS];
};

// One stage of the model.
struct Served {
  Planner* planner;
  const Exchange* exchange;
  int layer;  // the one that it posts next, or -1 between steps

  bool has_news() const {
    const u32 step = peek(exchange->header->started);
    if (layer < 0) return step != peek(exchange->header->drained);
    return peek(exchange->mailbox(layer).posted) == step || exchange->failed();
  }

  // A stage that posts nothing may itself be waiting for rows.
  Fault who_is_silent() const {
    if (peek(exchange->header->assigned) != peek(exchange->header->computed)) return CPU_SILENT;
    for (int helper = 0; helper < exchange->helpers; helper++) {
      HelperQueue& helper_queue = exchange->helper_queues[helper];
      if (peek(helper_queue.assigned) != peek(helper_queue.computed)) return Fault(HELPER_SILENT + helper);
    }
    return PRIMARY_SILENT;
  }

  void order_due_fills() const {
    if (!planner->helpers().has_waiting_fills()) return;
    planner->helpers().order_fills(peek(exchange->header->started), layer - 1, now_ns());
  }
};

struct Replay {
  i64 lookups[TIERS];
  i64 fetches;
  i64 plan_ns;  // includes one reading of the clock per batch
  i64 settle_ns;
};
