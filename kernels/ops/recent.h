// Rows that an op needs from a sequence's last few positions, which may lie in earlier batches.
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"

// Each slot has a ring of the last rows, by position. It is longer than any op looks back, so rejected drafts
// leave nothing wrong behind: their places are simply written again.
struct RecentRows {
  const u8* rows;  // of this batch
  u8* ring;        // of slot 0
  i64 slot_stride;
  int size;       // of the ring, in rows
  int row_bytes;  // a multiple of 16

  INLINE u8* in_ring(int slot, int position) const {
    return ring + slot * slot_stride + i64(position % size) * row_bytes;
  }

  // `position` is that of row `index` of the batch, or an earlier one of its sequence.
  INLINE const u8* at(const Batch& batch, int index, int position) const {
    const int slot = batch.row[index].slot, earlier = index - (batch.row[index].position - position);
    return earlier >= 0 && batch.row[earlier].slot == slot ? rows + i64(earlier) * row_bytes
                                                           : in_ring(slot, position);
  }

  // False if a later row of the batch takes the same place in the ring.
  INLINE bool is_kept(const Batch& batch, int index) const {
    return index + size >= batch.rows || batch.row[index + size].slot != batch.row[index].slot;
  }
};

// Copies the batch's rows into their rings, once every op has read what it needs from those.
// A small batch overwrites nothing that it needs. So a GPU saves a launch there: `compress` saves its inputs,
// and `prepare_cells` its cells.
static_assert(SMALL_BATCH_ROWS <= MAX_DRAFTS, "a ring has so many rows to spare");
constexpr int MAX_RECENT_PARTS = 5;
struct SaveRecentArgs {
  RecentRows part[MAX_RECENT_PARTS];
  int parts;
};

// Pools each aligned group of `ratio` positions into one row. In each channel that is the mean of the values,
// under the softmax of gates + place_bias.
// With `overlaps` the inputs are twice as wide, and the mean is over two groups: the first half of each row
// of the group before, and the second half of each of this group's.
struct CompressArgs {
  RecentRows values;        // floats
  RecentRows gates;         // likewise
  const float* place_bias;  // [ratio], each as wide as the inputs
  float* pooled;            // [rows][dim]; only a row that ends a group is written
  int dim;
  int ratio;
  int overlaps;

  // The group that ends at `last` is pooled from this position on.
  INLINE int first_position(int last) const {
    const int own = last + 1 - ratio;
    return overlaps && own > 0 ? own - ratio : own;
  }
  // Where its first channel lies in the inputs of a position.
  INLINE int column(int last, int position) const { return overlaps && position > last - ratio ? dim : 0; }
  INLINE const float* bias_of(int position) const {
    return place_bias + position % ratio * (dim << overlaps);
  }
};
