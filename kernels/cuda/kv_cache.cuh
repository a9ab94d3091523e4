// Reads the KV pages. HEAD_DIM, KV_HEADS, INT8, WINDOW, BUDGET and RESIDENT are set at compile time.
// A page is [PAGE_BLOCKS][KV_HEADS][K as [BLOCK][HEAD_DIM], V as [HEAD_DIM][BLOCK]], so that a block is
// contiguous and adjacent numbers are matrix fragments.
#pragma once

#include "kernels/ops/attention.h"
#include "kernels/cuda/heads.cuh"

using HeadCache = HeadCells<BLOCK>;

constexpr int HEAD_BYTES = INT8 ? BLOCK * (HEAD_DIM + HEAD_DIM / 16) : 2 * BLOCK * HEAD_DIM;
constexpr int BLOCK_BYTES = KV_HEADS * 2 * HEAD_BYTES;

INLINE u8* block_on_device(const AttentionArgs& args, int number) {
  if (!RESIDENT) return block_in_pages(args, number, BLOCK_BYTES);
  return args.resident.blocks + i64(args.resident.shared_line(number)) * BLOCK_BYTES;
}

INLINE HeadCache keys_in(u8* block, int kv_head) { return {block + 2 * kv_head * HEAD_BYTES, HEAD_DIM}; }
INLINE HeadCache values_in(u8* block, int kv_head) {
  return {block + (2 * kv_head + 1) * HEAD_BYTES, HEAD_DIM};
}

INLINE u8* page_of(const AttentionArgs& args, const Batch& batch, int index, const Row& row, int page) {
  return WINDOW ? find_page(args, batch, index, row, page) : listed_page(args, row.slot, page);
}

// The blocks of one page of what row `index` of the batch attends to.
struct PageBlocks {
  const int* list;
  u8* dense;

  INLINE PageBlocks(const AttentionArgs& args, const Batch& batch, int index, const Row& row, int page)
      : list(args.chosen + i64(index) * list_length(BUDGET) + page * PAGE_BLOCKS),
        dense(BUDGET ? nullptr : page_of(args, batch, index, row, page)) {}

  INLINE u8* at(const AttentionArgs& args, int block) const {
    return BUDGET ? block_on_device(args, list[block]) : dense + block * BLOCK_BYTES;
  }
};

// Eight dimensions of a cell's key.
INLINE uint4 read_keys(HeadCache keys, int cell, int dimension) {
  if (!INT8) return *reinterpret_cast<const uint4*>(keys.halves() + cell * HEAD_DIM + dimension);
  const u32 scale = keys.scales(dimension)[cell] * 0x10001u;
  return widen(keys.codes() + cell * HEAD_DIM + dimension, {scale, scale, scale, scale});
}

// Two dimensions of a block's values.
INLINE uint4 read_values(HeadCache values, int dimension) {
  if (!INT8) return *reinterpret_cast<const uint4*>(values.halves() + dimension * BLOCK);
  const uint2 scales = *reinterpret_cast<const uint2*>(values.scales(dimension));
  return widen(values.codes() + dimension * BLOCK, {scales.x, scales.y, scales.x, scales.y});
}
