// Gives each routed expert a tier, and decides what the link copies into the primary's cache.
// Python reads this header.
#pragma once

#include "kernels/offload/grouping.h"
#include "kernels/offload/wave_ring.h"
#include "kernels/transfers/layer_traffic.h"

// Set from Python, between steps.
struct Policy {
  double pcie_share;  // of decode's misses; if negative, the costs below split them, as they do in prefill
  double link_ns_per_byte;
  double cpu_ns_per_byte;       // for an expert's first row
  double cpu_warm_ns_per_byte;  // the same, if a hint has brought it into the processor's caches
  double cpu_row_ns_per_byte;   // for each further row
  double half_life;             // of a use, in positions
  double fill_margin;  // a CPU miss is also copied in if it has this many more recent uses than the victim
  double unpinned_weight;  // what a use counts if the expert lies in unpinned RAM
  double helper_margin;    // a helper takes an expert whose frequency exceeds the victim's by this much
  double plan_latency_ns;  // from a post until a GPU can copy by its plan; the CPU tier starts sooner
};

// For each layer, call plan(), look_ahead() and settle(). The plan can be published before settle(), which
// does the bookkeeping that nobody waits for.
class Planner {
 public:
  Planner(const CacheTables& tables, const Policy* policy);

  // `advance` is the positions by which the step moves its longest sequence. A step that starts at a later
  // layer (an MTP layer) goes over positions that have been counted.
  void begin_step(int rows, int advance, i64 cache_begin, i64 cache_end, int first_layer = 0,
                  Waves waves = {1, 0});

  // How far the CPU tier has followed the last hint.
  void set_warmed_bytes(i64 bytes) { warmed_bytes_ = bytes; }

  // Returns the number of experts that the primary lacks, or -1 if an id is out of range.
  int plan(int layer, const short* ids, int count, const Mailbox& mailbox, Plan& plan, int* entries);

  // Adds the prefetches: copies that run while the primary goes on.
  void look_ahead(const Mailbox& mailbox, Plan& plan);
  void write_hint(Hint& hint);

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
  // Predictions are sorted into classes by their rank or, with several rows, by their rows.
  static constexpr int ROW_CLASSES = 4, CLASSES = MAX_TOP_K + ROW_CLASSES;
  enum BatchKind { ONE_ROW, SMALL_BATCH, LARGE_BATCH, BATCH_KINDS };

  struct Miss {
    int key;
    int rows;
    int group;  // if it is routed
    int rank;   // if it is predicted
    ExpertStore::Presence presence;
    int copied_bytes;  // by an unfinished prefetch
    int warm_bytes;
    bool is_pending;  // it has a slot and an unfinished prefetch, which may yet be cancelled
  };

  struct Prefetch {
    int key;
    bool can_cancel;
    bool is_fill;
  };

  bool follows_costs() const { return policy_.pcie_share < 0 || is_prefill_; }
  int lookups(const Miss& miss) const { return first_layer_ ? 0 : miss.rows; }  // an MTP layer has none
  double recent_uses(int key) const { return std::exp2(tables_.frequency[key] - now_); }
  i64 blob_bytes(int key) const { return tables_.layer[key / tables_.experts].blob_bytes; }
  Miss predicted_miss(const Prediction& prediction) const {
    return {.key = (layer_ + 1) * tables_.experts + prediction.expert,
            .rows = prediction.rows,
            .rank = prediction.rank};
  }
  void set_frequency(int key, double frequency);

  // planner.cpp: this layer's misses, and the bookkeeping
  int list_misses(Plan& plan);
  void book_misses(const Mailbox& mailbox, Plan& plan);
  void write_fetch(Plan& plan, int key, int lookups, int slot, const Place& place);
  int next_victim(int ahead);
  int slot_in_waves(const Miss& miss, int ahead);
  void count_uses(const Plan& plan, const int* entries);
  void adapt_helpers(const Plan& plan);

  // planner_costs.cpp
  void rank_misses(bool are_predicted);
  int level_of(const Miss& miss, bool is_predicted) const;
  bool is_worth_fetching(const Miss& miss, bool is_predicted) const;
  int class_of(const Miss& miss) const;
  double chance(const Miss& miss) const { return chances_[class_of(miss)]; }
  double link_ns(const Miss& miss) const;
  double cpu_ns(const Miss& miss) const;
  double bounce_ns(int key) const;
  int wanted_fetches(const Mailbox& mailbox);
  int shared_fetches();
  int balanced_fetches(double link_end_ns, double cpu_end_ns, double post_ns, bool are_predicted) const;

  // planner_prefetch.cpp
  void review_prefetches(const Mailbox& mailbox, Plan& plan);
  void resolve_pending(int wanted, Plan& plan);
  void cancel(int key, Plan& plan);
  void add_prefetch(Plan& plan, int key, int slot, const Place& place, bool is_fill);
  void prefetch_into_ring(int wanted, Plan& plan);
  void prefetch_into_cache(int wanted, double cpu_free_ns, double post_ns, Plan& plan);
  bool deserves_slot(double uses, int slot) const;
  bool can_fill(int key, const Plan& plan) const;
  void add_fills(double post_ns, Plan& plan);
  void learn_predictions(u8* tiers, Counters& counters);
  void read_ahead();

  const CacheTables tables_;
  const Policy& policy_;
  ExpertStore& store_;
  ExpertCache cache_;
  HelperCaches helpers_;
  LayerTraffic traffic_;
  Grouper grouper_;
  WaveRing ring_;

  double now_ = 0;         // in half-lives
  double share_owed_ = 0;  // the fraction of a fetch that a fixed share has left over
  // [layers][BATCH_KINDS][CLASSES]: that a predicted expert which the primary lacks is then routed
  std::vector<double> chances_;

  // Of the current step.
  int first_layer_ = 0;
  BatchKind batch_kind_ = ONE_ROW;
  bool is_prefill_ = false;
  bool has_cpu_ = true;
  double layer_decay_ = 0;  // in half-lives; applied to each layer after its turn
  std::vector<double> row_weight_;
  double mean_row_weight_ = 1;

  // What the layer before has prepared for this one.
  std::vector<Miss> predicted_;
  std::vector<Prefetch> prefetches_, next_prefetches_;  // in the link's order
  std::vector<int> hinted_;                             // keys
  i64 warmed_bytes_ = 0;

  // Of the current layer.
  int layer_ = 0;
  double experts_ns_ = 0, trunk_ns_ = 0;  // what the primary takes when nothing holds it up
  double link_free_ns_ = 0;               // after the post, when the copies planned so far should be over
  i64 plans_ = 0;
  i64 predicted_in_[MAX_EXPERTS] = {};  // the number of the plan
  ExpertCache::Pool::const_iterator victims_[2];
  int misses_ = 0;     // of this layer in plan(), and of the next one from look_ahead() on
  int fetchable_ = 0;  // the first so many of them
  int fetched_ = 0;    // likewise
  int best_cpu_miss_ = -1, best_unpinned_miss_ = -1;  // keys
  Miss unranked_[MAX_EXPERTS + 1];
  Miss ranked_[MAX_EXPERTS];
  int group_of_[MAX_EXPERTS];  // of the routed experts
  int level_[MAX_EXPERTS];
  int fetch_slot_[2 * MAX_EXPERTS];  // in the cache; -1 for a staging slot or the ring
};
