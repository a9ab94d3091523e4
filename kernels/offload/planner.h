// Gives each routed expert a tier, and decides what the link copies into the primary's cache.
// Python reads this header.
#pragma once

#include "kernels/offload/grouping.h"
#include "kernels/transfers/layer_traffic.h"

// Set from Python, between steps.
struct Policy {
  double pcie_share;  // of decode's misses; if negative, the costs below split them, as they do in prefill
  double link_ns_per_byte;
  double cpu_ns_per_byte;      // for an expert's first row
  double cpu_row_ns_per_byte;  // for each further row
  double half_life;            // of a use, in positions
  double fill_margin;    // a CPU miss is also copied in if it has this many more recent uses than the victim
  double helper_margin;  // a helper takes an expert whose frequency exceeds the victim's by this much
};

// For each layer, call plan(), look_ahead() and settle(). The plan can be published before settle(), which
// does the bookkeeping that nobody waits for.
class Planner {
 public:
  Planner(const CacheTables& tables, const Policy* policy);

  // `advance` is the positions by which the step moves its longest sequence. A step that starts at a later
  // layer (an MTP layer) goes over positions that have been counted.
  void begin_step(int rows, int advance, i64 cache_begin, i64 cache_end, int first_layer = 0,
                  i64 extra_staging_bytes = 0);

  // Returns the number of experts that the primary lacks, or -1 if an id is out of range.
  int plan(int layer, const short* ids, int count, const Mailbox& mailbox, Plan& plan, int* entries);

  // Adds the prefetches: copies that run while the primary goes on.
  void look_ahead(const Mailbox& mailbox, Plan& plan);
  void write_hint(Hint& hint) const;

  // Applies the plan to the caches and counts its uses. tiers: [experts], or null.
  void settle(const Plan& plan, const int* entries, u8* tiers, Counters& counters);

  // Between steps, and for plans that no primary carries out.
  void forget_prefetches();

  const CacheTables& tables() const { return tables_; }
  const Policy& policy() const { return policy_; }
  ExpertStore& store() { return store_; }
  HelperCaches& helpers() { return helpers_; }
  LayerTraffic& traffic() { return traffic_; }

 private:
  struct Miss {
    int key;
    int rows;
    int group;
    ExpertStore::Presence presence;
  };

  bool follows_costs() const { return policy_.pcie_share < 0 || is_prefill_; }
  int lookups(const Miss& miss) const { return first_layer_ ? 0 : miss.rows; }  // an MTP layer has none
  double recent_uses(int key) const { return std::exp2(tables_.frequency[key] - now_); }
  void set_frequency(int key, double frequency);

  void rank_misses(bool are_predicted);
  bool is_worth_fetching(const Miss& miss, bool is_predicted) const;
  double cpu_ns(const Miss& miss) const;
  double cpu_ns_from(int rank) const;
  double bounce_ns(int key) const;
  int shared_fetches();
  int balanced_fetches(double link_ns, double chance) const;
  int next_victim(int ahead);

  void book_misses(const Mailbox& mailbox, Plan& plan);
  i64 staging_target(int number) const;
  void write_fetch(Plan& plan, int index, int key, int lookups);
  void add_prefetch(Plan& plan, int key, int slot);
  bool deserves_slot(int key, int slot) const;
  void add_fills(const Mailbox& mailbox, Plan& plan);
  void read_ahead();
  void count_uses(const Plan& plan, const int* entries);
  void adapt_helpers(const Plan& plan);

  const CacheTables tables_;
  const Policy& policy_;
  ExpertStore& store_;
  ExpertCache cache_;
  HelperCaches helpers_;
  LayerTraffic traffic_;
  Grouper grouper_;

  double now_ = 0;          // in half-lives
  double share_owed_ = 0;   // the fraction of a fetch that a fixed share has left over
  double prefetch_ns_ = 0;  // what the last plan's prefetches take
  double precision_ = 0.7;  // of the predictions that were fetched
  std::vector<int> fetched_on_prediction_;

  // Of the current step.
  int first_layer_ = 0;
  bool is_prefill_ = false;
  i64 extra_staging_offset_ = 0, extra_staging_bytes_ = 0;
  double layer_decay_ = 0;  // in half-lives; applied to each layer after its turn
  std::vector<double> row_weight_;

  // Of the current layer.
  int layer_ = 0;
  double experts_ns_ = 0, trunk_ns_ = 0;  // what the primary takes when nothing holds it up
  double link_free_ns_ = 0;               // after the post, when the copies planned so far should be over
  i64 plans_ = 0;
  i64 predicted_in_[MAX_EXPERTS] = {};  // the number of the plan
  ExpertCache::Pool::const_iterator victims_[2];
  int misses_ = 0;      // of this layer in plan(), and of the next one from look_ahead() on
  int fetchable_ = 0;   // the first so many of them
  int prefetched_ = 0;  // likewise
  int best_cpu_miss_ = -1, best_unpinned_miss_ = -1;  // keys
  Miss unranked_[MAX_EXPERTS + 1];
  Miss ranked_[MAX_EXPERTS];
  int level_[MAX_EXPERTS];
  int fetch_slot_[2 * MAX_EXPERTS];  // in the cache; staging slot n is -1 - n
};
