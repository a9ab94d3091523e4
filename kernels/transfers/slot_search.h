// Finds the earliest time at which all the sides that a transfer needs are free.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/graph/types.h"

// The times at which one side of an endpoint is busy, as sorted intervals. They are stored in short blocks,
// so that filling an early gap does not move all later intervals.
class Side {
 public:
  void clear() { used_ = 0; }

  // Puts the cursor on the first interval that ends after `time`.
  void seek(i64 time) {
    if (used_ == 0) add_block(0);
    const auto is_over = [&](const Interval& interval) { return interval.end <= time; };
    const auto all_over = [&](const Block& block) { return is_over(block.back()); };
    block_ = std::partition_point(blocks_.data(), blocks_.data() + used_ - 1, all_over);
    cursor_ = std::partition_point(block_->begin(), block_->end(), is_over);
  }

  // The first start from `time` on with room for `ticks`. Times only grow, so the cursor never goes back.
  i64 first_fit(i64 time, i64 ticks) {
    for (auto cursor = cursor_;; cursor = (++block_)->begin()) {
      for (; cursor != block_->end() && cursor->start < time + ticks; cursor++)
        time = std::max(time, cursor->end);
      if (cursor != block_->end() || block_ == &blocks_[used_ - 1]) {
        cursor_ = cursor;
        return time;
      }
    }
  }

  // Takes the room that first_fit() has just found, which lies right before the cursor.
  void take(i64 start, i64 end) {
    const bool joins_last = cursor_ != block_->begin() && cursor_[-1].end == start;
    const bool joins_next = cursor_ != block_->end() && cursor_->start == end;
    if (joins_last && joins_next) {
      cursor_[-1].end = cursor_->end;
      block_->erase(cursor_);
    } else if (joins_last) {
      cursor_[-1].end = end;
    } else if (joins_next) {
      cursor_->start = start;
    } else {
      block_->insert(cursor_, {start, end});
      if (block_->size() == BLOCK_INTERVALS) split(block_ - blocks_.data());
    }
  }

 private:
  struct Interval {
    i64 start;
    i64 end;
  };
  using Block = std::vector<Interval>;
  static constexpr size_t BLOCK_INTERVALS = 128;

  void add_block(size_t index) {
    if (used_ == blocks_.size()) blocks_.emplace_back().reserve(BLOCK_INTERVALS);
    blocks_[used_++].clear();
    std::rotate(blocks_.begin() + index, blocks_.begin() + used_ - 1, blocks_.begin() + used_);
  }

  void split(size_t index) {
    add_block(index + 1);
    blocks_[index + 1].assign(blocks_[index].begin() + BLOCK_INTERVALS / 2, blocks_[index].end());
    blocks_[index].resize(BLOCK_INTERVALS / 2);
  }

  std::vector<Block> blocks_;  // those from used_ on are spare
  size_t used_ = 0;
  Block* block_ = nullptr;  // of the cursor
  Block::iterator cursor_;
};

// Takes the earliest slot from `time` on that is free on all the sides, and returns its start.
inline i64 take_slot(std::span<Side* const> sides, i64 time, i64 ticks) {
  for (Side* side : sides) side->seek(time);
  for (size_t agreed = 0, turn = 0; agreed < sides.size(); turn = turn + 1 < sides.size() ? turn + 1 : 0) {
    const i64 fit = sides[turn]->first_fit(time, ticks);
    agreed = fit == time ? agreed + 1 : 1;
    time = fit;
  }
  for (Side* side : sides) side->take(time, time + ticks);
  return time;
}

// Remembers which gaps were too short for a stream's earlier transfers. Gaps only shrink, so a transfer that
// is at least as long can skip them. Without this, every search would cross all the old gaps again.
class SearchMemory {
 public:
  void clear() { floor_ = count_ = 0; }

  // Where to begin the search for a transfer that is ready at `release`.
  i64 first_candidate(i64 release, i64 ticks) {
    if (release < floor_) count_ = 0;
    i64 time = release;
    for (int i = 0; i < count_ && steps_[i].ticks <= ticks; i++) time = std::max(time, steps_[i].until);
    if (time == release) floor_ = release;  // this search learns nothing about earlier times
    return time;
  }

  void note(i64 ticks, i64 until) {
    int first = 0;
    while (first < count_ && steps_[first].ticks < ticks) first++;
    int last = first;
    while (last < count_ && steps_[last].until <= until) last++;
    // The new step replaces steps_[first:last].
    if (last == first) std::copy_backward(steps_ + first, steps_ + count_, steps_ + count_ + 1);
    if (last > first + 1) std::copy(steps_ + last, steps_ + count_, steps_ + first + 1);
    steps_[first] = {ticks, until};
    count_ += 1 - (last - first);
    if (count_ > STEPS) forget_lowest_step();
  }

 private:
  static constexpr int STEPS = 12;

  void forget_lowest_step() {
    const auto rise = [&](int i) { return steps_[i].until - steps_[i - 1].until; };
    int lowest = 1;
    for (int i = 2; i < count_; i++) lowest = rise(i) < rise(lowest) ? i : lowest;
    std::copy(steps_ + lowest + 1, steps_ + count_, steps_ + lowest);
    count_--;
  }

  // No transfer of `ticks` or more can start between floor_ and `until`. Both fields ascend in steps_.
  struct Step {
    i64 ticks;
    i64 until;
  };

  i64 floor_ = 0;
  int count_ = 0;
  Step steps_[STEPS + 1];
};
