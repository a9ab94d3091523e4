// The one owner of an expert's address in RAM. The arena is a cache over the model's files; docs/memory.md
// explains its policy. Only the planner's thread calls these methods, and none of them waits.
//
// The store books each read and each use of a slot when the layer is planned. The CPU tier and the primary
// number their uses and publish how many they have finished. A write to a slot waits for the uses that were
// booked before it, and a use waits for the write. So a layer can stream through fewer slots than it has
// experts. Nothing waits for anything that was booked later, which rules out a deadlock.
// Python reads this header.
#pragma once

#include <atomic>
#include <optional>
#include <set>
#include <tuple>

#include "kernels/offload/expert_files.h"
#include "kernels/offload/io_queue.h"

struct StoreSetup {
  const Exchange* exchange;  // its table of slots has their offsets, and for each a key of its size
  const ExpertLayer* layers;
  const ExpertFiles* files;  // null in a simulation, where every expert counts as loaded
  u8* arena;
  int bounce_slots;  // the first slots: pinned RAM through which the primary fetches from unpinned RAM
  int slots;         // with those
  int cores;
};

class ExpertStore {
 public:
  explicit ExpertStore(const StoreSetup& setup);

  // The primary reaches only the arena's first so many bytes.
  void set_pinned_bytes(i64 bytes);

  // A prefill's buffers take the primary's cache up to this offset, and its experts there are not written
  // back. So RAM keeps copies of those, if it has room to spare.
  void set_borrowed_bytes(i64 bytes) { borrowed_bytes_ = bytes; }

  // Reads experts that neither RAM nor a device has, the most used first, into slots that hold nothing of
  // value. The reads run behind all others.
  void load_in_background();

  void begin_step(bool is_prefill);
  void end_step();

  // For each layer: begin_layer, keep, the uses, cancel_wrong_predictions, read_ahead and last start_io.
  void begin_layer();
  void release_slots();  // those whose uses have finished, and those that were only kept
  void keep(int key);    // if it is in RAM, its slot is reused only as a last resort until release_slots
  Blob use_on_cpu(int key, int lookups);
  void use_in_fetch(Fetch& fetch, int lookups);  // fills in its source, number and write_back
  void cancel_wrong_predictions();
  void read_ahead(int key);
  void start_io();

  enum Presence { READY, ARRIVING, ON_DISK };
  Presence presence(int key) const;
  bool is_loaded() const { return is_complete_ && unfinished_jobs_.load(std::memory_order_acquire) == 0; }
  bool is_pinned(int key) const;
  bool is_in_unpinned_ram(int key) const { return !is_pinned(key) && slot_of_[key] >= 0; }
  bool is_all_pinned() const { return is_all_pinned_; }
  int holder(int key) const { return exchange_.holders[key]; }
  i64 cpu_tasks() const { return cpu_tasks_; }

  // For readers that book no use. The blob was intact if the stamp is the same after they have read it.
  i64 offset(int key) const { return shared_[slot_of_[key]].offset; }
  i64 stamp(int key) const { return slot_of_[key] < 0 ? -1 : slots_[slot_of_[key]].stamp; }

  // What the policy goes by.
  void set_frequency(int key, double frequency);
  void set_holder(int key, int holder, i64 offset = 0);  // the offset is in that device's cache
  void note_use(int key);

  // In decode no core is free to copy an unpinned expert to the bounce buffer. So the planner does it while
  // it waits, a little at a time. A fetch of the expert then takes the finished copy.
  void add_idle_copy(int key);
  bool continue_idle_copy();                // false if there is nothing to do
  int finished_idle_copy(int layer) const;  // a key whose blob has the size of this layer's, or -1
  void drop_idle_copy(int key);

 private:
  // What a slot is worth. The least is overwritten first.
  enum Worth { EMPTY, ALSO_ON_DEVICE, ALSO_IN_BORROWED_SLOT, TRANSIENT, CACHED };
  using Rank = std::tuple<Worth, double, int>;  // ends with the slot

  // The slots of one size. Each is in one of the three containers.
  struct Pool {
    std::set<Rank> idle;
    std::deque<int> busy;       // they may have unfinished uses
    std::deque<int> streaming;  // likewise, and they were read for this layer or the next
    int size = 0;
    i64 blob_bytes = 0;

    bool has_spare_slot() const { return !idle.empty() && std::get<Worth>(*idle.begin()) < CACHED; }
  };

  struct Slot {
    Pool* pool = nullptr;
    i64 bytes = 0;
    std::optional<std::set<Rank>::iterator> rank;  // while it is idle
    IoQueue::Job job;                              // its latest write
    i64 stamp = 0;
    i64 last_cpu_task = 0, last_fetch = 0;  // the numbers of its latest uses
    i64 written_back_by = 0;                // a fetch
    Blob drain = {0, -1, 0};                // of a bounce slot: the write that reads it
    bool is_unused = false;                 // a step had it read, and no layer has used it yet
  };

  struct IdleCopy {
    int key, bounce;
    i64 stamp, left_bytes;
  };

  i64 blob_bytes(int key) const { return setup_.layers[key / exchange_.experts].blob_bytes; }
  Pool& pool_of(int key) { return *pool_of_layer_[key / exchange_.experts]; }
  i64 fetches_done() const { return __atomic_load_n(&header_.fetches_done, __ATOMIC_ACQUIRE); }
  i64 cpu_tasks_done() const { return __atomic_load_n(&header_.cpu_tasks_done, __ATOMIC_ACQUIRE); }
  bool is_slot_pinned(int slot) const { return shared_[slot].offset + slots_[slot].bytes <= pinned_bytes_; }
  bool has_pending_write(int slot) const { return !is_written(shared_[slot], shared_[slot].requested); }
  bool has_pending_use(int slot) const;
  Blob blob_in(int slot) const;

  Rank rank_of(int slot) const;
  void make_idle(int slot);
  void make_busy(int slot);
  void update_rank(int key);
  void assign(int slot, int key);
  bool may_displace(const Pool& pool);
  int take_slot(Pool& pool, bool may_wait);
  int take_slot_ahead(Pool& pool);
  void refill(Worth worth);

  int claim(int key, int lookups);
  int choose_write_back_slot(const Fetch& fetch, int source_slot, bool is_bounced);
  void write_back(Fetch& fetch, int source_slot, int bounce);

  void add_write(int slot, IoJob job, Urgency urgency);
  void add_read(int slot, int key, Urgency urgency);

  // expert_store_copies.cpp
  bool is_finished(const IdleCopy& copy) const { return !copy.left_bytes && stamp(copy.key) == copy.stamp; }
  int next_bounce_slot();
  int copy_to_bounce_slot(int key, int slot);
  void add_copy(int slot, int source_slot, i64 bytes, std::function<bool()> has_source);

  const StoreSetup setup_;
  const Exchange& exchange_;
  ExchangeHeader& header_;
  ArenaSlot* const shared_;  // what other processes see of the slots
  const int keys_;
  const bool is_complete_;  // there is a slot for every expert, so none is ever evicted

  std::vector<Slot> slots_;
  std::deque<Pool> pools_;
  std::vector<Pool*> pool_of_layer_;
  std::vector<int> slot_of_;       // [key], or -1
  std::vector<double> frequency_;  // [key]
  std::vector<u8> is_transient_;   // [key]: a prompt or a prediction had it read, and decode has not used it
  std::vector<u8> is_in_borrowed_slot_;  // [key]
  std::vector<int> predicted_;           // the keys that are being read ahead
  i64 pinned_bytes_ = LLONG_MAX, borrowed_bytes_ = 0;
  bool is_all_pinned_ = true;
  bool is_prefill_ = false;
  i64 window_bytes_ = 128 << 20;  // what a prefill may displace in each pool
  bool was_window_full_ = false;  // in this layer
  i64 cpu_tasks_ = 0, fetches_ = 0, stamps_ = 0, decode_steps_ = 0, bounces_ = 0;
  std::vector<IdleCopy> idle_copies_;  // the oldest first
  std::atomic<int> unfinished_jobs_ = 0;
  std::optional<IoQueue> io_;  // last, so that its threads end first
};
