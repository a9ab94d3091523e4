#include "kernels/offload/planner.h"

#include <numeric>
#include <span>

namespace {

constexpr int BUSY_ROWS = 32;  // for each expert

}  // namespace

Planner::Planner(const CacheTables& tables, const Policy* policy)
    : tables_(tables),
      policy_(*policy),
      store_(*tables.store),
      cache_(tables, tables.offset, PRIMARY_DEVICE),
      helpers_(tables),
      traffic_(tables, helpers_),
      ring_(tables),
      chances_(tables.layers * BATCH_KINDS * CLASSES) {
  for (size_t index = 0; index < chances_.size(); index++) {  // to start with
    const int rank = index % CLASSES;
    chances_[index] = rank < tables.top_k ? 0.9 - 0.5 * rank / tables.top_k : 0.9;
  }
}

// A prompt's rows decay as if they had been decoded one by one.
void Planner::begin_step(int rows, int advance, i64 cache_begin, i64 cache_end, int first_layer,
                         Waves waves) {
  ring_.begin_step(waves, cache_begin);
  batch_kind_ = rows == 1 ? ONE_ROW : rows <= SMALL_BATCH_ROWS ? SMALL_BATCH : LARGE_BATCH;
  // The CPU could take very few of a busy batch's rows, and would hold up the threads that feed the link.
  const bool feeds_link = !store_.is_loaded() || !store_.is_all_pinned();
  has_cpu_ = rows <= tables_.cpu_rows && !(feeds_link && rows * tables_.top_k >= BUSY_ROWS * tables_.experts);
  first_layer_ = first_layer;
  is_prefill_ = advance > MAX_DRAFTS;
  const double elapsed = advance / policy_.half_life;
  // In a long step each layer decays at its turn. Else the layers to come would look unused, and be evicted.
  layer_decay_ = advance > SMALL_BATCH_ROWS ? elapsed : 0;
  if (first_layer == 0) now_ += elapsed - layer_decay_;
  row_weight_.resize(rows);
  for (int row = 0; row < rows; row++) row_weight_[row] = std::exp2(-elapsed * (rows - 1 - row) / rows);
  mean_row_weight_ = std::reduce(row_weight_.begin(), row_weight_.end()) / rows;
  cache_.limit_to(cache_begin, cache_end);
  store_.begin_step(is_prefill_);
  forget_prefetches();
}

void Planner::forget_prefetches() {
  predicted_.clear();
  prefetches_.clear();
  hinted_.clear();
}

// This layer's misses

int Planner::plan(int layer, const short* ids, int count, const Mailbox& mailbox, Plan& plan, int* entries) {
  layer_ = plan.layer = layer;
  // For the first layer, these times would include the gap between two steps.
  // With waves, the time for the experts would include their copies.
  experts_ns_ = layer > first_layer_ && !ring_.is_used() ? mailbox.experts_ns : 0;
  trunk_ns_ = layer > first_layer_ ? mailbox.trunk_ns : 0;
  plan.fetches = plan.prefetches = plan.cpu_groups = plan.helpers = 0;
  plan.background_bytes = 0;
  plan.groups = grouper_.group(ids, count, tables_.experts, plan.group, entries);
  if (plan.groups < 0) return -1;
  plans_++;
  for (int i = 0; i < mailbox.predictions; i++) predicted_in_[mailbox.prediction[i].expert] = plans_;

  const int lacking = list_misses(plan);
  review_prefetches(mailbox, plan);
  rank_misses(false);
  resolve_pending(wanted_fetches(mailbox), plan);
  for (int ahead = 0; ahead < 2; ahead++)
    victims_[ahead] = cache_.pool(std::min(layer + ahead, tables_.layers - 1)).begin();
  for (int index = 0, staged = 0; !ring_.is_used() && index < fetched_; index++) {
    fetch_slot_[index] = next_victim(0);
    if (fetch_slot_[index] < 0 && staged++ == tables_.staging_slots) fetched_ = index;  // the rest: the CPU
  }

  best_cpu_miss_ = misses_ && !fetched_ ? ranked_[0].key : -1;
  best_unpinned_miss_ = -1;
  for (int rank = misses_ - 1; !store_.is_all_pinned() && rank >= fetched_; rank--) {
    if (!store_.is_pinned(ranked_[rank].key)) best_unpinned_miss_ = ranked_[rank].key;
  }
  book_misses(mailbox, plan);
  if (tables_.helpers) helpers_.assign(plan, mailbox);
  return lacking;
}

// Returns the number of experts that the primary's cache lacks. Those that are in the ring are no misses.
int Planner::list_misses(Plan& plan) {
  const int base = layer_ * tables_.experts;
  int lacking = 0;
  misses_ = 0;
  for (int index = 0; index < plan.groups; index++) {  // without branches, which would be mispredicted
    Group& group = plan.group[index];
    const int holder = store_.holder(base + group.expert);
    const int absent = holder != PRIMARY_DEVICE, missed = holder == NO_DEVICE;
    group.tier = Tier(absent * OTHER_GPU + missed * (CPU - OTHER_GPU));
    group_of_[group.expert] = index;
    unranked_[misses_] = {base + group.expert, group.count, index};
    misses_ += missed;
    lacking += absent;
  }
  if (!ring_.is_used()) return lacking;
  ring_.keep_early(layer_, [&](int key, const Place& place) {
    if (!grouper_.routed(key - base) || store_.holder(key) != NO_DEVICE) return false;
    plan.group[group_of_[key - base]].tier = PCIE;
    plan.fetch[plan.fetches++] = {{0, -1, 0}, place.target, -1,           0, 0, key, -1,
                                  0,          BEFORE_WAVES, place.used_in};
    return true;
  });
  const auto is_in_ring = [&](const Miss& miss) { return plan.group[miss.group].tier == PCIE; };
  misses_ = std::remove_if(unranked_, unranked_ + misses_, is_in_ring) - unranked_;
  return lacking;
}

// Writes the fetches and the CPU's tasks. Experts that are in RAM go first: work on them overlaps the reads,
// and their slots can then be reused for those reads.
void Planner::book_misses(const Mailbox& mailbox, Plan& plan) {
  const std::span fetched(ranked_, fetched_), on_cpu(ranked_ + fetched_, misses_ - fetched_);
  std::ranges::reverse(on_cpu);  // warm experts first, before the others push them out of the caches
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
      plan.cpu_task[plan.cpu_groups++] = {store_.use_on_cpu(miss.key, lookups(miss)), miss.group,
                                          miss.warm_bytes};
    }
  };
  plan.earlier_cpu_tasks = store_.cpu_tasks();
  add_cpu_tasks(false);
  for (int index = 0, staged = 0; index < fetched_; index++) {
    const Miss& miss = fetched[index];
    const int slot = ring_.is_used() ? slot_in_waves(miss, 0) : fetch_slot_[index];
    const Place place =
        ring_.is_used() ? ring_.fetch_place(layer_, index, fetched_)
                        : Place{tables_.staging_offset + staged * tables_.staging_stride, BEFORE_WAVES, 0};
    staged += slot < 0;
    write_fetch(plan, miss.key, lookups(miss), slot, place);
    plan.fetches++;
    plan.group[miss.group].tier = PCIE;
  }
  add_cpu_tasks(true);
  store_.cancel_wrong_predictions();
  ring_.end_layer();
}

// Writes the plan's next copy, to a cache slot or, if that is -1, to the place's target.
void Planner::write_fetch(Plan& plan, int key, int lookups, int slot, const Place& place) {
  const int index = plan.fetches + plan.prefetches;
  Fetch& fetch = plan.fetch[index];
  fetch_slot_[index] = slot;
  fetch.target = slot < 0 ? place.target : cache_.slot(slot).offset;
  fetch.bytes = blob_bytes(key);
  fetch.key = key;
  fetch.victim = slot < 0 ? -1 : cache_.slot(slot).key;
  fetch.stays = slot >= 0;
  fetch.copied_in = place.copied_in;
  fetch.used_in = place.used_in;
  store_.use_in_fetch(fetch, lookups);
  link_free_ns_ += fetch.bytes * policy_.link_ns_per_byte;
  if (place.copied_in != BEFORE_WAVES) plan.background_bytes += fetch.bytes;
}

// The least used slot not yet taken for this layer (ahead = 0) or the next (1), or -1. An expert that is
// routed now or predicted for the next layer is never evicted. With waves, nor is one of any later layer.
int Planner::next_victim(int ahead) {
  const ExpertCache::Pool& pool = cache_.pool(layer_ + ahead);
  auto& cursor = victims_[&pool != &cache_.pool(layer_)];
  const int experts = tables_.experts;
  while (cursor != pool.end()) {
    const int slot = cursor++->second, key = cache_.slot(slot).key, index = key - layer_ * experts;
    if (key < 0 || index < 0) return slot;
    if (index >= experts && ring_.is_used()) continue;
    if (index >= 2 * experts) return slot;
    if (index < experts ? !grouper_.routed(index) : predicted_in_[index - experts] != plans_) return slot;
  }
  return -1;
}

// With waves there is always room in the ring. So a miss gets a cache slot only if it will be of more use.
int Planner::slot_in_waves(const Miss& miss, int ahead) {
  const int slot = next_victim(ahead);
  if (slot < 0 || deserves_slot(miss.rows * mean_row_weight_, slot)) return slot;
  --victims_[&cache_.pool(layer_ + ahead) != &cache_.pool(layer_)];
  return -1;
}

// Bookkeeping

void Planner::settle(const Plan& plan, const int* entries, u8* tiers, Counters& counters) {
  store_.start_io();
  for (int index = 0; tiers && index < plan.groups; index++)
    tiers[plan.group[index].expert] = plan.group[index].tier;
  learn_predictions(tiers, counters);
  for (int index = 0; index < plan.fetches + plan.prefetches; index++) {
    if (plan.fetch[index].stays) cache_.place(plan.fetch[index].key, fetch_slot_[index]);
  }
  if (!store_.is_loaded()) read_ahead();
  count_uses(plan, entries);
  if (tables_.helpers) adapt_helpers(plan);
}

void Planner::count_uses(const Plan& plan, const int* entries) {
  const int base = layer_ * tables_.experts;
  for (int key = base; layer_decay_ > 0 && key < base + tables_.experts; key++) {
    set_frequency(key, tables_.frequency[key] - layer_decay_);
  }
  for (const Group& group : std::span(plan.group, plan.groups)) {
    const int key = base + group.expert;
    double uses = recent_uses(key);
    const double weight = store_.is_in_unpinned_ram(key) ? policy_.unpinned_weight : 1;
    for (int i = 0; i < group.count; i++)
      uses += weight * row_weight_[entries[group.first + i] / tables_.top_k];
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
