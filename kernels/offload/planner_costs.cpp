// What the link and the CPU would take for each miss, and how many the link should get.
#include <random>

#include "kernels/offload/planner.h"

namespace {

constexpr int SINGLE_LEVELS = MAX_TOP_K, ROW_LEVELS = 24, LEVELS = SINGLE_LEVELS + ROW_LEVELS;
constexpr double BOUNCE_COST = 1.5;  // copying a blob within RAM, relative to computing one row with it

}  // namespace

// A counting sort of the misses, the best to fetch first. Those that are not worth fetching follow, in the
// same order.
void Planner::rank_misses(bool are_predicted) {
  fetchable_ = 0;
  if (misses_ == 0) return;
  const bool are_all_fetchable = store_.is_loaded() && store_.is_all_pinned();
  // Pinned experts often have neighbouring ids. Among the others, they give the bounce buffer time to fill.
  if (is_prefill_ && !store_.is_all_pinned())
    std::shuffle(unranked_, unranked_ + misses_, std::minstd_rand());
  int start[2 * LEVELS + 1] = {};
  for (int i = 0; i < misses_; i++) {
    const bool is_fetchable = are_all_fetchable || is_worth_fetching(unranked_[i], are_predicted);
    level_[i] = (is_fetchable ? 1 : 2) * LEVELS - 1 - level_of(unranked_[i], are_predicted);
    start[level_[i] + 1]++;
    fetchable_ += is_fetchable;
  }
  for (int level = 0; level < (fetchable_ == misses_ ? 1 : 2) * LEVELS; level++)
    start[level + 1] += start[level];
  for (int i = 0; i < misses_; i++) ranked_[start[level_[i]]++] = unranked_[i];
}

// By rows. Among single rows, each side keeps what it has begun, and the cache gets the most frequent.
int Planner::level_of(const Miss& miss, bool is_predicted) const {
  if (miss.copied_bytes > miss.warm_bytes) return LEVELS - 1;
  if (miss.rows > 1) return SINGLE_LEVELS + std::min(miss.rows - 2, ROW_LEVELS - 2);
  if (is_predicted) return SINGLE_LEVELS - 1 - miss.rank;
  if (miss.warm_bytes) return miss.warm_bytes < blob_bytes(miss.key);
  const double frequency = tables_.frequency[miss.key] - now_;
  return int(std::clamp(3 * frequency + SINGLE_LEVELS / 2, 2.0, SINGLE_LEVELS - 1.0));
}

bool Planner::is_worth_fetching(const Miss& miss, bool is_predicted) const {
  // The next layer waits for its prefetches, and must not wait for the disk on a prediction.
  if (is_predicted && store_.presence(miss.key) != ExpertStore::READY) return false;
  if (store_.is_pinned(miss.key) || !follows_costs() || !has_cpu_) return true;
  return is_prefill_ && (is_predicted ? chance(miss) : 1) * cpu_ns(miss) > bounce_ns(miss.key);
}

int Planner::class_of(const Miss& miss) const {
  const int first = (miss.key / tables_.experts * BATCH_KINDS + batch_kind_) * CLASSES;
  return first + (miss.rows > 1 ? MAX_TOP_K + std::min(miss.rows - 2, ROW_CLASSES - 1) : miss.rank);
}

double Planner::link_ns(const Miss& miss) const {
  return (blob_bytes(miss.key) - miss.copied_bytes) * policy_.link_ns_per_byte;
}

double Planner::cpu_ns(const Miss& miss) const {
  const i64 bytes = blob_bytes(miss.key);
  return (bytes - miss.warm_bytes) * policy_.cpu_ns_per_byte +
         miss.warm_bytes * policy_.cpu_warm_ns_per_byte +
         bytes * policy_.cpu_row_ns_per_byte * (miss.rows - 1);
}

// What a fetch of this expert takes from the CPU's cores.
double Planner::bounce_ns(int key) const {
  return store_.is_pinned(key) ? 0 : BOUNCE_COST * blob_bytes(key) * policy_.cpu_ns_per_byte;
}

// Of this layer's misses.
int Planner::wanted_fetches(const Mailbox& mailbox) {
  if (!has_cpu_) return misses_;
  if (!follows_costs()) return shared_fetches();
  // The link can work ahead, and the CPU hardly can. So a close call goes to the CPU, if the link has more to
  // prefetch than it has time for.
  const double half_copy_ns = tables_.layer[layer_].blob_bytes * policy_.link_ns_per_byte / 2;
  double backlog_ns = -experts_ns_ - trunk_ns_;
  for (int i = 0; i < mailbox.predictions && fetchable_ > 0 && backlog_ns < half_copy_ns; i++) {
    const Miss miss = predicted_miss(mailbox.prediction[i]);
    if (store_.holder(miss.key) == NO_DEVICE) backlog_ns += chance(miss) * link_ns(miss);
  }
  const double link_start_ns = policy_.plan_latency_ns + link_free_ns_;
  return balanced_fetches(link_start_ns + std::clamp(backlog_ns, 0.0, half_copy_ns), 0, 0, false);
}

int Planner::shared_fetches() {
  share_owed_ += policy_.pcie_share * misses_;  // the fraction carries over, so single misses are shared too
  const int wanted = std::min(int(share_owed_), misses_);
  share_owed_ -= wanted;
  return wanted;
}

// How many of the ranked misses to fetch, so that the primary and the CPU finish their layer together.
// The two are free at these times. What the link copies before that layer's post holds nobody up.
int Planner::balanced_fetches(double link_end_ns, double cpu_end_ns, double post_ns,
                              bool are_predicted) const {
  if (fetchable_ == 0) return 0;
  const auto share = [&](const Miss& miss) { return are_predicted ? chance(miss) : 1.0; };
  for (int rank = 0; rank < misses_; rank++) cpu_end_ns += share(ranked_[rank]) * cpu_ns(ranked_[rank]);
  const int hidden = tables_.layer[ranked_[0].key / tables_.experts].hidden;
  const double result_ns = hidden * sizeof(float) * policy_.link_ns_per_byte;
  int wanted = 0;
  for (; wanted < fetchable_; wanted++) {
    const Miss& miss = ranked_[wanted];
    link_end_ns += link_ns(miss);
    // The CPU's results cross the link too, after both sides have finished.
    const double results_ns = share(miss) * miss.rows * result_ns;
    if (link_end_ns > post_ns && link_end_ns + experts_ns_ >= cpu_end_ns + results_ns) break;
    cpu_end_ns += bounce_ns(miss.key) - share(miss) * cpu_ns(miss);
  }
  return wanted;
}
