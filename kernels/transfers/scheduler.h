// A list scheduler for transfers: it takes the ready transfer of the highest priority, and gives it the
// earliest time at which its sides are free. docs/exchange.md has the terms.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/transfers/phase.h"
#include "kernels/transfers/slot_search.h"

inline Priority chosen_priority(const Phase& phase) {
  const auto is_multicast = [](const Transfer& transfer) {
    return transfer.targets & (transfer.targets - 1);
  };
  return std::ranges::any_of(phase.transfers, is_multicast) ? REMAINING_COMBINED : REMAINING_DIRECTIONAL;
}

// Keeps its buffers, so it allocates only for a phase that is larger than all before it.
class Scheduler {
 public:
  void run(const Phase& phase, Priority priority, i64 wave_bytes = 1) {
    transfers_ = phase.transfers;
    priority_ = priority;
    wave_bytes_ = wave_bytes;
    find_streams();
    link(phase.dependencies);
    queue_.clear();
    released_.clear();
    openers_.clear();
    for (int index = 0; index < int(transfers_.size()); index++) {
      if (nodes_[index].awaited == 0) (is_opener(index) ? openers_ : released_).push_back(index);
    }
    place_openers();
    for (admit_released(); !queue_.empty(); admit_released()) place(take_next());
  }

  i64 start(int transfer) const { return nodes_[transfer].start; }

  i64 horizon() const {
    i64 end = 0;
    for (int index = 0; index < int(transfers_.size()); index++)
      end = std::max(end, start(index) + transfers_[index].bytes);
    return end;
  }

  // A hash of who sends what to whom, and when.
  u64 fingerprint() const {
    u64 hash = 0;
    for (int index = 0; index < int(transfers_.size()); index++) {
      const Transfer& transfer = transfers_[index];
      for (const u64 word : {u64(transfer.source), transfer.targets, u64(transfer.address),
                             u64(transfer.bytes), u64(start(index))}) {
        hash = mixed(hash + word + 1);
      }
    }
    return hash;
  }

 private:
  enum Direction { SEND, RECEIVE };

  struct Node {
    i64 start;  // until it is placed, the end of its latest dependency
    int stream;
    int awaited;     // dependencies that are not placed
    int first_edge;  // of those that follow it, or -1
  };

  struct Edge {
    int after;
    int next;
  };

  // The transfers with one source and one set of targets. They share a priority, and so an entry of the
  // queue.
  struct Stream {
    u64 targets;
    int source;
    int first;  // its ready transfers are a heap at ready_[first:first + count]
    int count;
    i64 taken_bytes;
  };

  // Ties go to the stream that the phase names first.
  struct Entry {
    i64 priority;  // when it was last updated
    int stream;
    bool operator<(const Entry& other) const {
      return priority != other.priority ? priority < other.priority : stream > other.stream;
    }
  };

  static u64 mixed(u64 word) {
    word *= 0x9E3779B97F4A7C15;
    return word ^ word >> 32;
  }

  void find_streams() {
    each_endpoint(used_, [&](int endpoint) {
      for (const Direction direction : {SEND, RECEIVE}) {
        sides_[direction][endpoint].clear();
        pressure_[direction][endpoint] = 0;
      }
    });
    used_ = 0;
    streams_.clear();
    stream_table_.assign(std::bit_ceil(2 * transfers_.size()), -1);
    nodes_.resize(transfers_.size());
    for (int index = 0; index < int(transfers_.size()); index++) {
      const Transfer& transfer = transfers_[index];
      nodes_[index] = {0, transfer.targets ? stream_of(transfer) : -1, 0, -1};
      if (!transfer.targets) continue;
      streams_[nodes_[index].stream].count++;
      used_ |= transfer.targets | u64(1) << transfer.source;
      add_pressure(transfer, transfer.bytes);
    }
    int first = 0;
    for (Stream& stream : streams_) {
      stream.first = first;
      first += std::exchange(stream.count, 0);
    }
    ready_.resize(first);
    if (memories_.size() < streams_.size()) memories_.resize(streams_.size());
    for (size_t stream = 0; stream < streams_.size(); stream++) memories_[stream].clear();
  }

  int stream_of(const Transfer& transfer) {
    for (u64 hash = mixed(mixed(transfer.targets) + transfer.source);; hash++) {
      int& stream = stream_table_[hash & (stream_table_.size() - 1)];
      if (stream < 0) {
        stream = int(streams_.size());
        streams_.push_back({transfer.targets, int(transfer.source), 0, 0, 0});
      }
      if (streams_[stream].targets == transfer.targets && streams_[stream].source == transfer.source)
        return stream;
    }
  }

  void link(const std::vector<Dependency>& dependencies) {
    edges_.clear();
    for (const auto [before, after] : dependencies) {
      edges_.push_back({after, std::exchange(nodes_[before].first_edge, int(edges_.size()))});
      nodes_[after].awaited++;
    }
  }

  // An opener can start at once, and a longer transfer of another stream depends on it. That stream's sides
  // idle until the opener ends, which pressure does not show. So openers go first, the shortest ahead, as in
  // Johnson's rule.
  bool is_opener(int index) const {
    const int stream = nodes_[index].stream;
    for (int edge = nodes_[index].first_edge; stream >= 0 && edge >= 0; edge = edges_[edge].next) {
      const int after = edges_[edge].after;
      if (nodes_[after].stream != stream && transfers_[after].bytes > transfers_[index].bytes) return true;
    }
    return false;
  }

  // An opener's first dependent is placed right after it. Else later openers could take that time.
  void place_openers() {
    std::ranges::sort(openers_, {}, [&](int index) { return std::pair(transfers_[index].bytes, index); });
    for (const int opener : openers_) {
      const size_t earlier = released_.size();
      place(opener);
      if (released_.size() == earlier) continue;
      const auto follower = std::min_element(released_.begin() + earlier, released_.end());
      if (const int index = *follower; nodes_[index].stream >= 0) {
        released_.erase(follower);
        place(index);
      }
    }
  }

  void add_pressure(const Transfer& transfer, i64 bytes) {
    const bool combined = priority_ == STATIC_COMBINED || priority_ == REMAINING_COMBINED;
    const auto add_to_side = [&](Direction direction, int endpoint) {
      pressure_[direction][endpoint] += bytes;
      if (combined) pressure_[1 - direction][endpoint] += bytes;
    };
    add_to_side(SEND, transfer.source);
    each_endpoint(transfer.targets, [&](int target) { add_to_side(RECEIVE, target); });
  }

  // A priority never rises, so the queue need only update the entry at its top.
  i64 priority_of(const Stream& stream) const {
    if (priority_ == WAVES) return -(stream.taken_bytes / wave_bytes_);
    i64 pressure = pressure_[SEND][stream.source];
    each_endpoint(stream.targets, [&](int target) { pressure += pressure_[RECEIVE][target]; });
    return pressure;
  }

  // Within a stream, the phase's own order holds; in waves, that of the addresses.
  auto comes_later() const {
    return [this](int a, int b) {
      if (priority_ != WAVES || transfers_[a].address == transfers_[b].address) return a > b;
      return transfers_[a].address > transfers_[b].address;
    };
  }

  void admit_released() {
    for (size_t i = 0; i < released_.size(); i++) {  // the list grows meanwhile
      const int index = released_[i], number = nodes_[index].stream;
      if (number < 0) {
        release_followers(index);
        continue;
      }
      Stream& stream = streams_[number];
      int* ready = ready_.data() + stream.first;
      ready[stream.count++] = index;
      std::push_heap(ready, ready + stream.count, comes_later());
      if (stream.count > 1) continue;
      queue_.push_back({priority_of(stream), number});
      std::push_heap(queue_.begin(), queue_.end());
    }
    released_.clear();
  }

  // A stored priority is never below the current one. So if the top entry is up to date, it is the highest.
  int take_next() {
    for (i64 current; (current = priority_of(streams_[queue_[0].stream])) != queue_[0].priority;) {
      lower_top({current, queue_[0].stream});
    }
    Stream& stream = streams_[queue_[0].stream];
    int* ready = ready_.data() + stream.first;
    std::pop_heap(ready, ready + stream.count--, comes_later());
    if (stream.count == 0) {
      std::pop_heap(queue_.begin(), queue_.end());
      queue_.pop_back();
    } else {  // in a large phase, a stream's transfers lie far apart
      __builtin_prefetch(&transfers_[ready[0]]);
      __builtin_prefetch(&nodes_[ready[0]]);
    }
    return ready[stream.count];
  }

  void lower_top(Entry entry) {
    size_t parent = 0;
    for (size_t child = 1; child < queue_.size(); child = 2 * parent + 1) {
      child += child + 1 < queue_.size() && queue_[child] < queue_[child + 1];
      if (queue_[child] < entry) break;
      queue_[parent] = queue_[child];
      parent = child;
    }
    queue_[parent] = entry;
  }

  void place(int index) {
    const Transfer& transfer = transfers_[index];
    Node& node = nodes_[index];
    Side* sides[1 + MAX_ENDPOINTS];
    size_t count = 0;
    sides[count++] = &sides_[SEND][transfer.source];
    each_endpoint(transfer.targets, [&](int target) { sides[count++] = &sides_[RECEIVE][target]; });
    SearchMemory& memory = memories_[node.stream];
    node.start =
        take_slot({sides, count}, memory.first_candidate(node.start, transfer.bytes), transfer.bytes);
    memory.note(transfer.bytes, node.start + transfer.bytes);

    streams_[node.stream].taken_bytes += transfer.bytes;
    if (priority_ == REMAINING_COMBINED || priority_ == REMAINING_DIRECTIONAL)
      add_pressure(transfer, -transfer.bytes);
    release_followers(index);
  }

  void release_followers(int index) {
    const i64 end = nodes_[index].start + transfers_[index].bytes;
    for (int edge = nodes_[index].first_edge; edge >= 0; edge = edges_[edge].next) {
      Node& follower = nodes_[edges_[edge].after];
      follower.start = std::max(follower.start, end);
      if (--follower.awaited == 0) released_.push_back(edges_[edge].after);
    }
  }

  std::span<const Transfer> transfers_;
  Priority priority_ = REMAINING_DIRECTIONAL;
  i64 wave_bytes_ = 1;
  u64 used_ = 0;  // endpoints
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  std::vector<Stream> streams_;
  std::vector<SearchMemory> memories_;  // [stream]
  std::vector<int> stream_table_;       // open addressing
  std::vector<int> ready_;
  std::vector<int> openers_;
  std::vector<int> released_;  // their dependencies are placed, and they are not yet in the queue
  std::vector<Entry> queue_;   // a heap of the streams that have a ready transfer
  i64 pressure_[2][MAX_ENDPOINTS] = {};
  Side sides_[2][MAX_ENDPOINTS];
};
