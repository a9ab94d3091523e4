// What comes before latent attention when it reads a window and compressed rows.
// A cell is both key and value, and its last dimensions are rotated.
// Python reads this header.
#pragma once

#include "kernels/ops/latent_attention.h"

// Norms and rotates the row's own cell, and the compressed row of a group that ends.
struct PrepareCellsArgs {
  RecentRows recent;  // it writes the rows: each a HeadCells<1>, and zeros up to a multiple of 16
  Rope rope;
  Rope group_rope;           // at the position of the group's first row
  const float* cells;        // [rows][dim]
  const float* cell_gain;    // [dim]
  const float* pooled;       // [rows][dim], if there is a ratio
  const float* pooled_gain;  // [dim]
  const int* page_table;
  u8* cache;  // this layer's part of page 0; see compressed_row
  i64 page_stride;
  int dim;
  int int8;
  int ratio;
  int slot_pages;
  float epsilon;

  INLINE u8* window_cell(i64 index) const { return const_cast<u8*>(recent.rows) + index * recent.row_bytes; }
  INLINE bool ends_group(const Row& row) const { return ratio && (row.position + 1) % ratio == 0; }

  // Null unless this row has a compressed row to write. If a group spans pages, all but the last get zeros.
  INLINE u8* target(const Row& row) const {
    if (!ends_group(row) && !(ratio > PAGE && row.position % PAGE == PAGE - 1)) return nullptr;
    return listed_page(*this, row.slot, row.position / PAGE) +
           compressed_row(row.position, ratio) * recent.row_bytes;
  }
};
