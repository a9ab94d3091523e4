#include "kernels/offload/planner.h"

#include <span>

namespace {

constexpr int FREQUENCY_LEVELS = 24, ROW_LEVELS = 24, LEVELS = FREQUENCY_LEVELS + ROW_LEVELS;
constexpr double BOUNCE_COST = 1.5;  // copying a blob within RAM, relative to computing one row with it

}  // namespace

Planner::Planner(const CacheTables& tables, const Policy* policy)
    : tables_(tables),
      policy_(*policy),
      store_(*tables.store),
      cache_(tables, tables.offset, PRIMARY_DEVICE),
      helpers_(tables),
      traffic_(tables, helpers_) {}

// A prompt's rows decay as if they had been decoded one by one.
void Planner::begin_step(int rows, int advance, i64 cache_begin, i64 cache_end, int first_layer,
                         i64 extra_staging_bytes) {
  extra_staging_bytes_ = extra_staging_bytes;
  extra_staging_offset_ = cache_begin - extra_staging_bytes;
  first_layer_ = first_layer;
  is_prefill_ = advance > MAX_DRAFTS;
  const double elapsed = advance / policy_.half_life;
  // In a long step each layer decays at its turn. Else the layers to come would look unused, and be evicted.
  layer_decay_ = advance > SMALL_BATCH_ROWS ? elapsed : 0;
  if (first_layer == 0) now_ += elapsed - layer_decay_;
  row_weight_.resize(rows);
  for (int row = 0; row < rows; row++) row_weight_[row] = std::exp2(-elapsed * (rows - 1 - row) / rows);
  cache_.limit_to(cache_begin, cache_end);
  store_.begin_step(is_prefill_);
  forget_prefetches();
}

void Planner::forget_prefetches() {
  prefetch_ns_ = 0;
  fetched_on_prediction_.clear();
}

// This layer's misses

int Planner::plan(int layer, const short* ids, int count, const Mailbox& mailbox, Plan& plan, int* entries) {
  layer_ = plan.layer = layer;
  // For the first layer, these times would include the gap between two steps.
  experts_ns_ = layer > first_layer_ ? mailbox.experts_ns : 0;
  trunk_ns_ = layer > first_layer_ ? mailbox.trunk_ns : 0;
  link_free_ns_ = std::max(prefetch_ns_ - mailbox.prefetch_ns, 0.0);
  plan.fetches = plan.prefetches = plan.cpu_groups = plan.helpers = 0;
  plan.groups = grouper_.group(ids, count, tables_.experts, plan.group, entries);
  if (plan.groups < 0) return -1;
  plans_++;
  for (int i = 0; i < mailbox.predictions; i++) predicted_in_[mailbox.prediction[i].expert] = plans_;
  for (int ahead = 0; ahead < 2; ahead++)
    victims_[ahead] = cache_.pool(std::min(layer + ahead, tables_.layers - 1)).begin();

  int lacking = 0;
  misses_ = 0;
  for (int index = 0; index < plan.groups; index++) {  // without branches, which would be mispredicted
    Group& group = plan.group[index];
    const int key = layer * tables_.experts + group.expert;
    const int absent = store_.holder(key) != PRIMARY_DEVICE, missed = store_.holder(key) == NO_DEVICE;
    group.tier = Tier(absent * OTHER_GPU + missed * (CPU - OTHER_GPU));
    unranked_[misses_] = {key, group.count, index};
    misses_ += missed;
    lacking += absent;
  }
  rank_misses(false);
  const int wanted = follows_costs() ? balanced_fetches(link_free_ns_, 1) : shared_fetches();
  const int staging_slots = tables_.staging_slots + extra_staging_bytes_ / tables_.layer[layer].blob_bytes;
  for (int staged = 0; plan.fetches < wanted; plan.fetches++) {
    const int slot = next_victim(0);
    if (slot < 0 && staged == staging_slots) break;  // the rest stay with the CPU
    fetch_slot_[plan.fetches] = slot < 0 ? -1 - staged++ : slot;
  }

  best_cpu_miss_ = misses_ && !plan.fetches ? ranked_[0].key : -1;
  best_unpinned_miss_ = -1;
  for (int rank = misses_ - 1; !store_.is_all_pinned() && rank >= plan.fetches; rank--) {
    if (!store_.is_pinned(ranked_[rank].key)) best_unpinned_miss_ = ranked_[rank].key;
  }
  book_misses(mailbox, plan);
  if (tables_.helpers) helpers_.assign(plan, mailbox);
  return lacking;
}

// Writes the fetches and the CPU's tasks. Experts that are in RAM go first: work on them overlaps the reads,
// and their slots can then be reused for those reads.
void Planner::book_misses(const Mailbox& mailbox, Plan& plan) {
  const std::span fetched(ranked_, plan.fetches), on_cpu(ranked_ + plan.fetches, misses_ - plan.fetches);
  if (!store_.is_loaded()) {
    store_.begin_layer();
    bool must_read = false;
    for (Miss& miss : std::span(ranked_, misses_)) {
      miss.presence = store_.presence(miss.key);
      must_read |= miss.presence == ExpertStore::ON_DISK;
    }
    if (must_read) store_.release_slots();  // else that can wait until the plan is published
    for (const Miss& miss : std::span(ranked_, misses_)) store_.keep(miss.key);
    for (int i = 0; must_read && i < mailbox.predictions; i++) {
      const int key = (layer_ + 1) * tables_.experts + mailbox.prediction[i].expert;
      if (store_.holder(key) == NO_DEVICE) store_.keep(key);
    }
    for (const auto misses : {fetched, on_cpu}) std::ranges::stable_sort(misses, {}, &Miss::presence);
  }
  const auto add_cpu_tasks = [&](bool from_disk) {
    for (const Miss& miss : on_cpu) {
      if ((miss.presence == ExpertStore::ON_DISK) != from_disk) continue;
      plan.cpu_task[plan.cpu_groups++] = {store_.use_on_cpu(miss.key, lookups(miss)), miss.group};
    }
  };
  plan.earlier_cpu_tasks = store_.cpu_tasks();
  add_cpu_tasks(false);
  for (int index = 0; index < plan.fetches; index++) {
    write_fetch(plan, index, fetched[index].key, lookups(fetched[index]));
    plan.group[fetched[index].group].tier = PCIE;
  }
  add_cpu_tasks(true);
  store_.cancel_wrong_predictions();
}

i64 Planner::staging_target(int number) const {
  if (number < tables_.staging_slots) return tables_.staging_offset + number * tables_.staging_stride;
  return extra_staging_offset_ + (number - tables_.staging_slots) * tables_.layer[layer_].blob_bytes;
}

// Its target is fetch_slot_[index].
void Planner::write_fetch(Plan& plan, int index, int key, int lookups) {
  const int slot = fetch_slot_[index];
  Fetch& fetch = plan.fetch[index];
  fetch.target = slot < 0 ? staging_target(-1 - slot) : cache_.slot(slot).offset;
  fetch.bytes = tables_.layer[key / tables_.experts].blob_bytes;
  fetch.key = key;
  fetch.victim = slot < 0 ? -1 : cache_.slot(slot).key;
  fetch.stays = slot >= 0;
  store_.use_in_fetch(fetch, lookups);
  link_free_ns_ += fetch.bytes * policy_.link_ns_per_byte;
}

// Prefetches

void Planner::look_ahead(const Mailbox& mailbox, Plan& plan) {
  const double start_ns = link_free_ns_;
  const double layer_end_ns = std::max(start_ns + experts_ns_, cpu_ns_from(plan.fetches));
  misses_ = 0;
  for (int i = 0; i < mailbox.predictions; i++) {
    const int key = (layer_ + 1) * tables_.experts + mailbox.prediction[i].expert;
    unranked_[misses_] = {key, mailbox.prediction[i].rows};
    misses_ += store_.holder(key) == NO_DEVICE;
  }
  rank_misses(true);
  const double head_start_ns = layer_end_ns + trunk_ns_ - start_ns;
  const int wanted = follows_costs() ? balanced_fetches(-head_start_ns, precision_) : 0;
  for (int slot; plan.prefetches < wanted && (slot = next_victim(1)) >= 0;) {
    add_prefetch(plan, ranked_[plan.prefetches].key, slot);
  }
  prefetched_ = plan.prefetches;
  add_fills(mailbox, plan);
  prefetch_ns_ = link_free_ns_ - start_ns;
}

void Planner::add_prefetch(Plan& plan, int key, int slot) {
  const int index = plan.fetches + plan.prefetches++;
  fetch_slot_[index] = slot;
  write_fetch(plan, index, key, 0);
}

// A fill copies a much used expert that the CPU has computed. Without fills, the cache would not adapt while
// the CPU takes every miss. An unpinned expert is first copied to the bounce buffer, and fetched some layers
// later.
void Planner::add_fills(const Mailbox& mailbox, Plan& plan) {
  const auto fill = [&](int key) {
    if (const int slot = next_victim(0); slot >= 0 && deserves_slot(key, slot)) add_prefetch(plan, key, slot);
  };
  if (best_cpu_miss_ >= 0 && plan.prefetches == 0 && store_.is_pinned(best_cpu_miss_) &&
      store_.presence(best_cpu_miss_) == ExpertStore::READY) {
    fill(best_cpu_miss_);
  }
  if (store_.is_all_pinned() || is_prefill_) return;

  const ExpertCache::Pool& pool = cache_.pool(layer_);
  const int copied = store_.finished_idle_copy();
  if (copied >= 0 && mailbox.waits && &cache_.pool(copied / tables_.experts) == &pool) {
    if (store_.holder(copied) == NO_DEVICE) fill(copied);
    store_.drop_idle_copy();
  }
  if (best_unpinned_miss_ >= 0 && best_unpinned_miss_ != copied && !pool.empty() &&
      !store_.is_pinned(best_unpinned_miss_) && deserves_slot(best_unpinned_miss_, pool.begin()->second)) {
    store_.start_idle_copy(best_unpinned_miss_);
  }
}

bool Planner::deserves_slot(int key, int slot) const {
  const int victim = cache_.slot(slot).key;
  return recent_uses(key) > (victim < 0 ? 0 : recent_uses(victim)) + policy_.fill_margin;
}

void Planner::write_hint(Hint& hint) const {
  int count = 0;
  for (int rank = prefetched_; rank < misses_ && count < Hint::MOST; rank++) {
    const int key = ranked_[rank].key;
    if (store_.presence(key) != ExpertStore::READY) continue;
    hint.expert[count] = key % tables_.experts;
    hint.offset[count++] = store_.offset(key);
  }
  if (count == 0) return;
  hint.layer = layer_ + 1;
  hint.count = count;
  __atomic_store_n(&hint.number, hint.number + 1, __ATOMIC_RELEASE);
}

// Costs

// A counting sort of the misses, the best to fetch first: by rows, and among single rows by frequency.
// Those that are not worth fetching follow, in the same order.
void Planner::rank_misses(bool are_predicted) {
  fetchable_ = 0;
  if (misses_ == 0) return;
  const bool are_all_fetchable = store_.is_loaded() && store_.is_all_pinned();
  int start[2 * LEVELS + 1] = {};
  for (int i = 0; i < misses_; i++) {
    const Miss& miss = unranked_[i];
    const double frequency = tables_.frequency[miss.key] - now_;
    const int by_frequency =
        int(std::clamp(3 * frequency + FREQUENCY_LEVELS / 2, 0.0, FREQUENCY_LEVELS - 1.0));
    const int by_rows = FREQUENCY_LEVELS + std::min(miss.rows - 2, ROW_LEVELS - 1);
    const bool is_fetchable = are_all_fetchable || is_worth_fetching(miss, are_predicted);
    level_[i] = (is_fetchable ? 1 : 2) * LEVELS - 1 - (miss.rows > 1 ? by_rows : by_frequency);
    start[level_[i] + 1]++;
    fetchable_ += is_fetchable;
  }
  for (int level = 0; level < (fetchable_ == misses_ ? 1 : 2) * LEVELS; level++)
    start[level + 1] += start[level];
  for (int i = 0; i < misses_; i++) ranked_[start[level_[i]]++] = unranked_[i];
}

bool Planner::is_worth_fetching(const Miss& miss, bool is_predicted) const {
  // The next layer waits for its prefetches, and must not wait for the disk on a prediction.
  if (is_predicted && store_.presence(miss.key) != ExpertStore::READY) return false;
  if (store_.is_pinned(miss.key) || !follows_costs()) return true;
  return is_prefill_ && (is_predicted ? precision_ : 1) * cpu_ns(miss) > bounce_ns(miss.key);
}

double Planner::cpu_ns(const Miss& miss) const {
  return tables_.layer[miss.key / tables_.experts].blob_bytes *
         (policy_.cpu_ns_per_byte + policy_.cpu_row_ns_per_byte * (miss.rows - 1));
}

double Planner::cpu_ns_from(int rank) const {
  double total = 0;
  for (; rank < misses_; rank++) total += cpu_ns(ranked_[rank]);
  return total;
}

// What a fetch of this expert takes from the CPU's cores.
double Planner::bounce_ns(int key) const {
  if (store_.is_pinned(key)) return 0;
  return BOUNCE_COST * tables_.layer[key / tables_.experts].blob_bytes * policy_.cpu_ns_per_byte;
}

int Planner::shared_fetches() {
  share_owed_ += policy_.pcie_share * misses_;  // the fraction carries over, so single misses are shared too
  const int wanted = std::min(int(share_owed_), misses_);
  share_owed_ -= wanted;
  return wanted;
}

// How many misses to fetch, so that the primary and the CPU finish their layer together. The link is free
// link_ns after that layer's post, which is negative for predictions. A miss is routed with this chance.
int Planner::balanced_fetches(double link_ns, double chance) const {
  if (fetchable_ == 0) return 0;
  const ExpertLayer& layer = tables_.layer[ranked_[0].key / tables_.experts];
  const double copy_ns = layer.blob_bytes * policy_.link_ns_per_byte;
  const double result_ns = layer.hidden * sizeof(float) * policy_.link_ns_per_byte;
  double cpu_left_ns = cpu_ns_from(0);
  int wanted = 0;
  for (; wanted < fetchable_; wanted++) {
    const Miss& miss = ranked_[wanted];
    link_ns += copy_ns;
    // The CPU's results cross the link too, after both sides have finished.
    if (link_ns > 0 && link_ns + experts_ns_ >= chance * (cpu_left_ns + miss.rows * result_ns)) break;
    cpu_left_ns += bounce_ns(miss.key) - cpu_ns(miss);
  }
  return wanted;
}

// The least used slot not yet taken for this layer (ahead = 0) or the next (1), or -1. An expert that is
// routed now or predicted for the next layer is never evicted.
int Planner::next_victim(int ahead) {
  const ExpertCache::Pool& pool = cache_.pool(layer_ + ahead);
  auto& cursor = victims_[&pool != &cache_.pool(layer_)];
  const int experts = tables_.experts;
  while (cursor != pool.end()) {
    const int slot = cursor++->second, key = cache_.slot(slot).key, index = key - layer_ * experts;
    if (key < 0 || index < 0 || index >= 2 * experts) return slot;
    if (index < experts ? !grouper_.routed(index) : predicted_in_[index - experts] != plans_) return slot;
  }
  return -1;
}

// Bookkeeping

void Planner::settle(const Plan& plan, const int* entries, u8* tiers, Counters& counters) {
  store_.start_io();
  const int base = layer_ * tables_.experts;
  for (int index = 0; tiers && index < plan.groups; index++)
    tiers[plan.group[index].expert] = plan.group[index].tier;
  for (const int key : fetched_on_prediction_) {
    const bool used = grouper_.routed(key - base);
    if (used) tiers[key - base] = PCIE;  // it came over the link, so it is no hit
    counters.predictions_fetched++;
    counters.predictions_used += used;
    precision_ += (used - precision_) / 256;
  }
  fetched_on_prediction_.clear();
  for (int index = 0; index < plan.fetches + plan.prefetches; index++) {
    if (plan.fetch[index].stays) cache_.place(plan.fetch[index].key, fetch_slot_[index]);
  }
  for (int rank = 0; rank < prefetched_; rank++) fetched_on_prediction_.push_back(ranked_[rank].key);
  if (!store_.is_loaded()) read_ahead();
  count_uses(plan, entries);
  if (tables_.helpers) adapt_helpers(plan);
}

// Has the next layer's predicted experts read from the disk.
void Planner::read_ahead() {
  store_.release_slots();
  const std::span predicted(ranked_ + prefetched_, misses_ - prefetched_);
  const auto is_ready = [&](const Miss& miss) { return store_.presence(miss.key) == ExpertStore::READY; };
  if (std::ranges::all_of(predicted, is_ready)) return;
  for (const Miss& miss : predicted) store_.keep(miss.key);
  for (const Miss& miss : predicted) store_.read_ahead(miss.key);
  store_.start_io();
}

void Planner::count_uses(const Plan& plan, const int* entries) {
  const int base = layer_ * tables_.experts;
  for (int key = base; layer_decay_ > 0 && key < base + tables_.experts; key++) {
    set_frequency(key, tables_.frequency[key] - layer_decay_);
  }
  for (const Group& group : std::span(plan.group, plan.groups)) {
    const int key = base + group.expert;
    double uses = recent_uses(key);
    for (int i = 0; i < group.count; i++) uses += row_weight_[entries[group.first + i] / tables_.top_k];
    store_.note_use(key);
    set_frequency(key, now_ + std::log2(std::max(uses, 1e-30)));
    tables_.uses[key] += group.count;
  }
}

void Planner::set_frequency(int key, double frequency) {
  tables_.frequency[key] = frequency;
  store_.set_frequency(key, frequency);
  if (const int holder = store_.holder(key); holder != NO_DEVICE) {
    (holder == PRIMARY_DEVICE ? cache_ : helpers_.cache_of(key)).reorder(key);
  }
}

// Offers the helpers what the primary has not kept: this layer's other misses, and the experts it evicted.
void Planner::adapt_helpers(const Plan& plan) {
  const int base = layer_ * tables_.experts;
  const auto in_use = [&](int key) {  // a long step will route to most experts of the layers to come
    return key < base + tables_.experts ? key >= base && grouper_.routed(key - base) : layer_decay_ > 0;
  };
  const auto offer = [&](int key) {
    if (key < 0 || store_.holder(key) != NO_DEVICE) return;
    helpers_.offer(key, tables_.frequency[key] - policy_.helper_margin, in_use);
  };
  helpers_.take_arrivals();
  for (const Group& group : std::span(plan.group, plan.groups)) {
    if (group.tier >= PCIE) offer(base + group.expert);
  }
  for (int index = 0; index < plan.fetches + plan.prefetches; index++) offer(plan.fetch[index].victim);
}

EXPORT Planner* planner_create(const CacheTables* tables, const Policy* policy) {
  return new Planner(*tables, policy);
}

EXPORT void planner_destroy(Planner* planner) { delete planner; }
