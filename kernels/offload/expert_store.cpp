#include "kernels/offload/expert_store.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace {

constexpr int STREAMING_SHARE = 4;                 // a step's reads displace at most a quarter of a pool
constexpr double TOLERATED_IDLE_SHARE = 1.0 / 16;  // of the drive's time in a prefill's layer
// In decode about half of the predictions are wrong, and a needed read queues behind them in the drive. So
// they get only the time in which the drive would idle.
constexpr int PREFILL_PIECES_AHEAD = 32, DECODE_PIECES_AHEAD = 2;
constexpr int REFILL_INTERVAL = 16;  // decode steps

}  // namespace

ExpertStore::ExpertStore(const StoreSetup& setup)
    : setup_(setup),
      exchange_(*setup.exchange),
      header_(*exchange_.header),
      shared_(exchange_.arena_slots),
      keys_(exchange_.layers * exchange_.experts),
      is_complete_(setup.slots - setup.bounce_slots == keys_),
      slots_(setup.slots),
      slot_of_(keys_, -1),
      frequency_(keys_),
      is_transient_(keys_),
      is_in_borrowed_slot_(keys_) {
  std::map<i64, Pool*> pool_of_size;
  for (int layer = 0; layer < exchange_.layers; layer++) {
    Pool*& pool = pool_of_size[setup.layers[layer].blob_bytes];
    if (!pool) pool = &pools_.emplace_back();
    pool->blob_bytes = setup.layers[layer].blob_bytes;
    pool_of_layer_.push_back(pool);
  }
  for (int slot = setup.bounce_slots; slot < setup.slots; slot++) {
    const int key = std::exchange(shared_[slot].key, -1);
    slots_[slot].bytes = blob_bytes(key);
    slots_[slot].pool = &pool_of(key);
    slots_[slot].pool->size++;
    if (setup.files) {
      make_idle(slot);
    } else {
      assign(slot, key);
    }
  }
  if (setup.files) io_.emplace(exchange_, setup.files->buffer_bytes, setup.cores);
}

void ExpertStore::set_pinned_bytes(i64 bytes) {
  pinned_bytes_ = bytes;
  is_all_pinned_ = is_slot_pinned(setup_.slots - 1);
}

// Steps and layers

void ExpertStore::begin_step(bool is_prefill) {
  is_prefill_ = is_prefill;
  was_window_full_ = false;
  if (io_ && !is_loaded()) io_->limit_predictions(is_prefill ? PREFILL_PIECES_AHEAD : DECODE_PIECES_AHEAD);
}

// Empty slots are left alone here. Wrong predictions leave those behind, and the next ones reuse them.
void ExpertStore::end_step() {
  if (is_complete_ || is_prefill_ || ++decode_steps_ % REFILL_INTERVAL) return;
  for (const Worth worth : {ALSO_ON_DEVICE, ALSO_IN_BORROWED_SLOT}) refill(worth);
}

void ExpertStore::load_in_background() {
  release_slots();
  for (const Worth worth : {EMPTY, ALSO_ON_DEVICE, ALSO_IN_BORROWED_SLOT}) refill(worth);
}

// The slots through which a prefill streams are lost to the cache. So they are only as many as keep the drive
// busy, which depends on its speed and on the device's.
void ExpertStore::begin_layer() {
  if (is_complete_ || !is_prefill_) return;
  const double idle_share = io_->take_idle_share();
  if (std::exchange(was_window_full_, false) && idle_share > TOLERATED_IDLE_SHARE) window_bytes_ *= 2;
}

void ExpertStore::release_slots() {
  if (is_complete_) return;
  const auto release = [&](int slot) {
    if (has_pending_use(slot)) return false;
    make_idle(slot);
    return true;
  };
  for (Pool& pool : pools_) {
    std::erase_if(pool.busy, release);
    std::erase_if(pool.streaming, release);
  }
}

void ExpertStore::keep(int key) {
  if (!is_complete_ && slot_of_[key] >= 0) make_busy(slot_of_[key]);
}

Blob ExpertStore::use_on_cpu(int key, int lookups) {
  cpu_tasks_++;
  if (is_loaded()) return {offset(key), -1, 0};
  const int slot = claim(key, lookups);
  if (slots_[slot].written_back_by > fetches_done()) {
    // The CPU tier waits only for writes. An empty one makes it wait for the primary's.
    add_write(slot, {.run = [](int, u8*) { return 0; }}, Urgency::NEEDED);
  }
  slots_[slot].last_cpu_task = cpu_tasks_;
  return blob_in(slot);
}

void ExpertStore::use_in_fetch(Fetch& fetch, int lookups) {
  fetch.write_back = -1;
  fetch.number = 0;
  if (is_loaded() && is_pinned(fetch.key)) {
    fetch.source = {offset(fetch.key), -1, 0};
    // The primary reports only the last of a run of fetches, which must speak for any earlier ones.
    if (!is_all_pinned_ && fetches_done() < fetches_) fetch.number = fetches_;
    return;
  }
  const int slot = claim(fetch.key, lookups);
  const int bounce = is_slot_pinned(slot) ? -1 : copy_to_bounce_slot(fetch.key, slot);
  const int source = bounce < 0 ? slot : bounce;
  fetch.source = blob_in(source);
  fetch.number = slots_[slot].last_fetch = slots_[source].last_fetch = ++fetches_;
  if (fetch.victim < 0) return;
  keep(fetch.victim);  // until the plan is settled, its copy in RAM would count as a second one
  if (slot_of_[fetch.victim] < 0 && !is_transient_[fetch.victim]) write_back(fetch, slot, bounce);
}

void ExpertStore::cancel_wrong_predictions() {
  for (const int key : predicted_) {
    const int slot = slot_of_[key];
    if (slot < 0 || !slots_[slot].is_unused || !has_pending_write(slot)) continue;
    io_->cancel(slots_[slot].job);
    assign(slot, -1);
  }
  predicted_.clear();
}

void ExpertStore::read_ahead(int key) {
  if (const int slot = slot_of_[key]; slot >= 0) {
    if (has_pending_write(slot)) io_->hurry(slots_[slot].job, Urgency::PREDICTED);
  } else if (const int free = take_slot_ahead(pool_of(key)); free >= 0) {
    add_read(free, key, Urgency::PREDICTED);
    predicted_.push_back(key);
  }
}

void ExpertStore::start_io() {
  if (io_) io_->wake();
}

// The state of experts and slots

ExpertStore::Presence ExpertStore::presence(int key) const {
  const int slot = slot_of_[key];
  if (slot < 0) return ON_DISK;
  if (is_loaded()) return READY;
  return has_pending_write(slot) || slots_[slot].written_back_by > fetches_done() ? ARRIVING : READY;
}

bool ExpertStore::is_pinned(int key) const {
  return is_all_pinned_ || (slot_of_[key] >= 0 && is_slot_pinned(slot_of_[key]));
}

bool ExpertStore::has_pending_use(int slot) const {
  return slots_[slot].last_cpu_task > cpu_tasks_done() || slots_[slot].last_fetch > fetches_done();
}

Blob ExpertStore::blob_in(int slot) const {
  return {shared_[slot].offset, has_pending_write(slot) ? slot : -1, shared_[slot].requested};
}

// The eviction policy

void ExpertStore::set_frequency(int key, double frequency) {
  frequency_[key] = frequency;
  update_rank(key);
}

void ExpertStore::set_holder(int key, int holder, i64 offset) {
  is_in_borrowed_slot_[key] = holder == PRIMARY_DEVICE && offset < borrowed_bytes_;
  exchange_.holders[key] = holder;
  update_rank(key);
}

void ExpertStore::note_use(int key) {
  if (!is_complete_ && !is_prefill_ && std::exchange(is_transient_[key], false)) update_rank(key);
}

ExpertStore::Rank ExpertStore::rank_of(int slot) const {
  const int key = shared_[slot].key;
  if (key < 0) return {EMPTY, 0, slot};
  if (is_in_borrowed_slot_[key]) return {ALSO_IN_BORROWED_SLOT, frequency_[key], slot};
  // A device keeps its most used experts longest, so their second copies are the least likely to be missed.
  if (holder(key) != NO_DEVICE) return {ALSO_ON_DEVICE, -frequency_[key], slot};
  return {is_transient_[key] ? TRANSIENT : CACHED, frequency_[key], slot};
}

void ExpertStore::make_idle(int slot) {
  slots_[slot].rank = slots_[slot].pool->idle.insert(rank_of(slot)).first;
}

void ExpertStore::make_busy(int index) {
  Slot& slot = slots_[index];
  if (!slot.rank) return;
  slot.pool->idle.erase(*std::exchange(slot.rank, std::nullopt));
  (slot.is_unused ? slot.pool->streaming : slot.pool->busy).push_back(index);
}

void ExpertStore::update_rank(int key) {
  if (is_complete_ || slot_of_[key] < 0) return;
  Slot& slot = slots_[slot_of_[key]];
  if (!slot.rank) return;
  auto node = slot.pool->idle.extract(*slot.rank);
  node.value() = rank_of(slot_of_[key]);
  slot.rank = slot.pool->idle.insert(std::move(node)).position;
}

// Changes the tables alone. `key` may be -1.
void ExpertStore::assign(int index, int key) {
  Slot& slot = slots_[index];
  if (shared_[index].key >= 0) slot_of_[shared_[index].key] = -1;
  if (key >= 0) slot_of_[key] = index;
  shared_[index].key = key;
  slot.stamp = ++stamps_;
  slot.is_unused = false;
  if (!slot.rank) return;
  slot.pool->idle.erase(*slot.rank);
  make_idle(index);
}

bool ExpertStore::may_displace(const Pool& pool) {
  const int streaming = pool.streaming.size();
  if (streaming > pool.size / STREAMING_SHARE) return false;
  const bool is_full = is_prefill_ && streaming * pool.blob_bytes >= window_bytes_;
  was_window_full_ |= is_full;
  return !is_full;
}

// A slot for a step's read, or -1. With `may_wait` there always is one, but it may still be in use.
int ExpertStore::take_slot(Pool& pool, bool may_wait) {
  int slot;
  if (pool.has_spare_slot() || (!pool.idle.empty() && may_displace(pool))) {
    slot = std::get<int>(pool.idle.extract(pool.idle.begin()).value());
    slots_[slot].rank.reset();
  } else if (may_wait) {
    std::deque<int>& in_use = pool.streaming.empty() ? pool.busy : pool.streaming;
    slot = in_use.front();
    in_use.pop_front();
  } else {
    return -1;
  }
  pool.streaming.push_back(slot);
  return slot;
}

// A prompt's next layer follows the current one through its slots, each as soon as that has been used. So it
// displaces cached experts only if it lacks more.
int ExpertStore::take_slot_ahead(Pool& pool) {
  if (!is_prefill_ || pool.has_spare_slot()) return take_slot(pool, false);
  const auto used = std::ranges::find_if(pool.streaming, [&](int slot) {
    return !slots_[slot].is_unused && shared_[slot].key >= 0 && is_transient_[shared_[slot].key];
  });
  if (used == pool.streaming.end()) return take_slot(pool, false);
  std::rotate(used, used + 1, pool.streaming.end());
  return pool.streaming.back();
}

// Reads missing experts into the idle slots of this worth.
void ExpertStore::refill(Worth worth) {
  const auto first_slot = [&](const Pool& pool) {
    const auto found = pool.idle.lower_bound({worth, -INFINITY, 0});
    return found != pool.idle.end() && std::get<Worth>(*found) == worth ? std::get<int>(*found) : -1;
  };
  if (std::ranges::all_of(pools_, [&](const Pool& pool) { return first_slot(pool) < 0; })) return;
  std::vector<int> missing;
  for (int key = 0; key < keys_; key++) {
    const bool is_wanted =
        holder(key) == NO_DEVICE || (is_in_borrowed_slot_[key] && worth < ALSO_IN_BORROWED_SLOT);
    if (slot_of_[key] < 0 && (is_complete_ || is_wanted)) missing.push_back(key);
  }
  // Ties are spread over the layers.
  std::ranges::sort(missing, {}, [&](int key) {
    return std::tuple(holder(key), -frequency_[key], key % exchange_.experts, key);
  });
  for (const int key : missing) {
    if (const int slot = first_slot(pool_of(key)); slot >= 0) add_read(slot, key, Urgency::BACKGROUND);
  }
  start_io();
}

// Uses

// The expert's slot, which has been or will be filled before the use that the caller books.
int ExpertStore::claim(int key, int lookups) {
  int slot = slot_of_[key];
  bool is_from_disk = true;
  if (slot < 0) {
    add_read(slot = take_slot(pool_of(key), true), key, Urgency::NEEDED);
  } else if (has_pending_write(slot)) {
    io_->hurry(slots_[slot].job, Urgency::NEEDED);
    is_from_disk = slots_[slot].job->reads_disk;
  } else {
    is_from_disk = slots_[slot].is_unused;
  }
  keep(key);
  slots_[slot].is_unused = false;
  if (is_from_disk) {
    header_.counters.disk_lookups += lookups;
    exchange_.disk_lookups[key] += lookups;
  }
  return slot;
}

// A slot that holds nothing of value is best. Next is the fetch's own source, whose expert is about to be on
// the device. Last comes a slot whose expert is used less than the victim.
int ExpertStore::choose_write_back_slot(const Fetch& fetch, int source_slot, bool is_bounced) {
  const int victim = fetch.victim;
  const std::set<Rank>& idle = pool_of(victim).idle;
  const int first = idle.empty() ? -1 : std::get<int>(*idle.begin());
  const bool can_write = first >= 0 && (is_bounced || (is_slot_pinned(first) && !has_pending_write(first)));
  const Worth source_worth = fetch.target < borrowed_bytes_ ? ALSO_IN_BORROWED_SLOT : ALSO_ON_DEVICE;
  if (can_write && std::get<Worth>(*idle.begin()) <= source_worth) return first;
  if (slots_[source_slot].last_cpu_task <= cpu_tasks_done()) return source_slot;
  return can_write && *idle.begin() < Rank{CACHED, frequency_[victim], 0} ? first : -1;
}

// Has the primary save the expert that the fetch evicts, of which RAM has no copy.
void ExpertStore::write_back(Fetch& fetch, int source_slot, int bounce) {
  const int slot = choose_write_back_slot(fetch, source_slot, bounce >= 0);
  if (slot < 0) return;
  slots_[slot].is_unused = false;
  make_busy(slot);
  assign(slot, fetch.victim);
  header_.counters.written_back_bytes += fetch.bytes;
  fetch.write_back = shared_[bounce < 0 ? slot : bounce].offset;
  slots_[slot].last_fetch = fetch.number;
  if (bounce < 0) {
    slots_[slot].written_back_by = fetch.number;
  } else {
    add_copy(slot, bounce, fetch.bytes, nullptr);
    slots_[bounce].drain = blob_in(slot);
  }
}

// Writes

// The job starts after the slot's earlier writes and uses, and once its own can_start allows it.
void ExpertStore::add_write(int index, IoJob job, Urgency urgency) {
  Slot& slot = slots_[index];
  if (has_pending_write(index)) {  // unless a use is booked, nobody wants what that write brings
    io_->cancel(slot.job);
    io_->hurry(slot.job, Urgency::NEEDED);
  }
  job.can_start = [this, has_source = std::move(job.can_start), earlier = blob_in(index), drain = slot.drain,
                   cpu_task = slot.last_cpu_task, fetch = slot.last_fetch] {
    return exchange_.has_arrived(earlier) && exchange_.has_arrived(drain) && cpu_task <= cpu_tasks_done() &&
           fetch <= fetches_done() && (!has_source || has_source());
  };
  job.finish = [this, index, version = ++shared_[index].requested] {
    __atomic_store_n(&shared_[index].written, version, __ATOMIC_SEQ_CST);
    unfinished_jobs_--;
    nudge(header_.blob_arrived);
  };
  unfinished_jobs_++;
  slot.job = io_->add(std::move(job), urgency);
}

void ExpertStore::add_read(int slot, int key, Urgency urgency) {
  is_transient_[key] = urgency != Urgency::BACKGROUND;
  assign(slot, key);
  slots_[slot].is_unused = is_transient_[key];
  const ExpertFiles& files = *setup_.files;
  const int* first_part = files.first_part + key / exchange_.experts;
  const auto read = [this, &files, parts = files.parts + *first_part, expert = key % exchange_.experts,
                     blob = setup_.arena + shared_[slot].offset](int piece, u8* buffer) {
    const std::string error = read_part(files, parts[piece], expert, buffer, blob);
    if (!error.empty() && !__atomic_exchange_n(&header_.has_read_error, true, __ATOMIC_RELAXED)) {
      error.copy(reinterpret_cast<char*>(header_.read_error), READ_ERROR_BYTES - 1);
      exchange_.fail(READ_FAILED);
    }
    while (!error.empty() && !exchange_.failed()) relax();  // another thread is writing its message
    return parts[piece].strips * parts[piece].strip_bytes;
  };
  add_write(slot, {.pieces = first_part[1] - first_part[0], .reads_disk = true, .run = read}, urgency);
}

EXPORT ExpertStore* store_create(const StoreSetup* setup) { return new ExpertStore(*setup); }

EXPORT void store_destroy(ExpertStore* store) { delete store; }

EXPORT void store_set_pinned_bytes(ExpertStore* store, i64 bytes) { store->set_pinned_bytes(bytes); }

EXPORT void store_set_borrowed_bytes(ExpertStore* store, i64 bytes) { store->set_borrowed_bytes(bytes); }

// frequencies: [keys]
EXPORT void store_set_frequencies(ExpertStore* store, const double* frequencies, int keys) {
  for (int key = 0; key < keys; key++) store->set_frequency(key, frequencies[key]);
}

EXPORT void store_load_in_background(ExpertStore* store) { store->load_in_background(); }
