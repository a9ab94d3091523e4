// Gives each routed expert a tier, and decides what the primary's cache holds.
#pragma once

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "kernels/host/grouping.h"

// Set from Python, between steps.
struct Policy {
  double pcie_share;  // of the misses; negative: split by the costs below
  double link_ns_per_byte;
  double cpu_ns_per_byte;      // for an expert's first row
  double cpu_row_ns_per_byte;  // for each further row
  double half_life;            // of a use, in positions
  double fill_margin;          // a CPU miss is also copied in if it is this many uses hotter than the victim
};

// Arrays that Python owns, indexed by key = layer * experts + expert.
struct CacheTables {
  const ExpertLayer* layer;  // [layers]
  i64* offset;               // in the primary's cache, or -1
  const u8* elsewhere;       // held by another GPU
  double* heat;              // log2 of the uses, each weighted by 2^(its time in half-lives)
  double* uses;              // undecayed, for the profile
  i64 staging_offset;
  i64 staging_stride;
  int staging_slots;
  int layers;
  int experts;
  int top_k;
};

class Planner {
 public:
  Planner(const CacheTables& tables, const Policy* policy) : tables_(tables), policy_(*policy) {
    for (int layer = 0; layer < tables.layers; layer++) {
      int pool = 0;
      while (tables.layer[pool].blob_bytes != tables.layer[layer].blob_bytes) pool++;
      pool_of_layer_.push_back(pool);
    }
    pools_.resize(tables.layers);
    node_.resize(tables.layers * tables.experts);
    for (int key = 0; key < tables.layers * tables.experts; key++) {
      if (tables.offset[key] >= 0) node_[key] = pool(key / tables.experts).insert({tables.heat[key], key}).first;
    }
  }

  // Moves the clock. A prompt's rows age as if they had been decoded one by one.
  void begin_step(int rows, int advance) {
    const double elapsed = advance / policy_.half_life;
    now_ += elapsed;
    row_weight_.resize(rows);
    for (int row = 0; row < rows; row++) row_weight_[row] = std::exp2(-elapsed * (rows - 1 - row) / rows);
  }

  // The critical path: it reads the tables and leaves every update to settle().
  // Returns the number of experts that the primary lacks, or -1 if an id is out of range.
  int plan(int layer, const short* ids, int count, Plan& plan, int* entries) {
    plan.layer = layer;
    plan.fetches = plan.cpu_groups = 0;
    plan.groups = grouper_.group(ids, count, tables_.experts, plan.group, entries);
    if (plan.groups < 0) return -1;

    int lacking = 0, misses = 0;
    for (int index = 0; index < plan.groups; index++) {
      const int key = layer * tables_.experts + plan.group[index].expert;
      const int absent = tables_.offset[key] < 0;
      const int missed = absent & !tables_.elsewhere[key];
      plan.group[index].tier = Tier(absent * OTHER_GPU + missed * (CPU - OTHER_GPU));
      misses_[misses] = index;
      misses += missed;
      lacking += absent;
    }
    plan.cpu_groups = misses;
    if (misses) {
      rank_misses(plan, misses);
      choose_fetches(plan, misses);
    }
    return lacking;
  }

  // Applies the plan's edits and counts its uses, after it has been published.
  void settle(const Plan& plan, const int* entries) {
    const int base = plan.layer * tables_.experts;
    Pool& residents = pool(plan.layer);
    for (int index = 0; index < plan.fetches; index++) {
      const Fetch& fetch = plan.fetch[index];
      if (fetch.victim < 0) continue;
      tables_.offset[fetch.victim] = -1;
      tables_.offset[base + fetch.expert] = fetch.target;
      node_[base + fetch.expert] = node_[fetch.victim];  // sorted into place below
    }
    for (int index = 0; index < plan.groups; index++) {
      const Group& group = plan.group[index];
      const int key = base + group.expert;
      double uses = recent_uses(key);
      for (int i = 0; i < group.count; i++) uses += row_weight_[entries[group.first + i] / tables_.top_k];
      tables_.heat[key] = now_ + std::log2(std::max(uses, 1e-30));
      tables_.uses[key] += group.count;
      if (tables_.offset[key] < 0) continue;
      auto node = residents.extract(node_[key]);
      node.value() = {tables_.heat[key], key};
      node_[key] = residents.insert(std::move(node)).position;
    }
  }

  const CacheTables& tables() const { return tables_; }

 private:
  using Pool = std::set<std::pair<double, int>>;  // (heat, key) of residents with one blob size, coldest first
  static constexpr int HEAT_LEVELS = 24, LEVELS = 2 * HEAT_LEVELS;

  Pool& pool(int layer) { return pools_[pool_of_layer_[layer]]; }
  double recent_uses(int key) const { return std::exp2(tables_.heat[key] - now_); }

  // A counting sort of the misses, the best to fetch first: most rows, and among single rows the hottest.
  void rank_misses(const Plan& plan, int misses) {
    int start[LEVELS + 1] = {};
    for (int i = 0; i < misses; i++) {
      const Group& group = plan.group[misses_[i]];
      const double heat = tables_.heat[plan.layer * tables_.experts + group.expert] - now_;
      const int by_heat = int(std::clamp(3 * heat + HEAT_LEVELS / 2, 0.0, HEAT_LEVELS - 1.0));
      const int by_rows = std::min(HEAT_LEVELS + group.count - 2, LEVELS - 1);
      level_[i] = LEVELS - 1 - (group.count > 1 ? by_rows : by_heat);
      start[level_[i] + 1]++;
    }
    for (int level = 0; level < LEVELS; level++) start[level + 1] += start[level];
    for (int i = 0; i < misses; i++) ranked_[start[level_[i]]++] = misses_[i];
  }

  int wanted_fetches(const Plan& plan, int misses) {
    if (policy_.pcie_share >= 0) {
      share_owed_ += policy_.pcie_share * misses;  // the fraction carries over, so lone misses share too
      const int wanted = std::min(int(share_owed_), misses);
      share_owed_ -= wanted;
      return wanted;
    }
    const auto cpu_cost = [&](int rank) {
      return policy_.cpu_ns_per_byte + policy_.cpu_row_ns_per_byte * (plan.group[ranked_[rank]].count - 1);
    };
    double cpu_time = 0;
    for (int rank = 0; rank < misses; rank++) cpu_time += cpu_cost(rank);
    int wanted = 0;  // grows while the link would still finish before the CPU now does
    while (wanted < misses && (wanted + 1) * policy_.link_ns_per_byte < cpu_time) cpu_time -= cpu_cost(wanted++);
    return wanted;
  }

  void choose_fetches(Plan& plan, int misses) {
    const ExpertLayer& layer = tables_.layer[plan.layer];
    const int base = plan.layer * tables_.experts;
    const Pool& residents = pool(plan.layer);
    auto victim = residents.begin();
    const auto find_victim = [&] {
      for (; victim != residents.end(); ++victim) {
        const int expert = victim->second - base;
        if (expert < 0 || expert >= tables_.experts || !grouper_.routed(expert)) return true;
      }
      return false;
    };
    const auto add_fetch = [&](int expert, i64 target, int victim_key, bool computes) {
      plan.fetch[plan.fetches++] = {layer.offset + expert * layer.blob_bytes, target, expert, victim_key, computes, 0};
    };

    const int wanted = wanted_fetches(plan, misses);
    for (int rank = 0, staged = 0; rank < wanted; rank++) {
      Group& group = plan.group[ranked_[rank]];
      if (find_victim()) {
        add_fetch(group.expert, tables_.offset[victim->second], victim->second, true);
        ++victim;
      } else if (staged < tables_.staging_slots) {
        add_fetch(group.expert, tables_.staging_offset + staged++ * tables_.staging_stride, -1, true);
      } else {
        break;  // the rest stay with the CPU
      }
      group.tier = PCIE;
      plan.cpu_groups--;
    }

    // Without this the cache would not adapt while the CPU takes every miss.
    if (wanted == 0 && find_victim()) {
      const int expert = plan.group[ranked_[0]].expert;
      if (recent_uses(base + expert) > recent_uses(victim->second) + policy_.fill_margin) {
        add_fetch(expert, tables_.offset[victim->second], victim->second, false);
      }
    }
  }

  const CacheTables tables_;
  const Policy& policy_;
  Grouper grouper_;
  std::vector<Pool> pools_;
  std::vector<int> pool_of_layer_;
  std::vector<Pool::iterator> node_;  // [key], of residents
  std::vector<double> row_weight_;
  double now_ = 0;  // in half-lives
  double share_owed_ = 0;
  int misses_[MAX_EXPERTS + 1];  // indices of groups
  int level_[MAX_EXPERTS];
  int ranked_[MAX_EXPERTS];
};
