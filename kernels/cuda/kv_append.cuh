// A warp turns one head of a row's inputs into a query or a cell. A lane has dimensions 32 * step + lane.
// NORM_VALUES is set at compile time.
#pragma once

#include "kernels/cuda/kv_cache.cuh"
#include "kernels/cuda/softmax.cuh"

constexpr int HEAD_STEPS = HEAD_DIM / 32;

// The block that holds the cell of row `index`.
INLINE u8* own_block(const AttentionArgs& args, const Batch& batch, int index, const Row& row) {
  if (RESIDENT) return block_on_device(args, block_of(args, row.slot, row.position));
  return page_of(args, batch, index, row, row.position / PAGE) + row.position % PAGE / BLOCK * BLOCK_BYTES;
}

struct NewQuery : Head<HEAD_DIM> {
  INLINE NewQuery(const AttentionArgs& args, i64 index, int head)
      : Head(args.queries + (index * KV_HEADS * GROUP + head) * HEAD_DIM, args.query_gain, args.rope.angles,
             index) {}

  // After `norm_and_rotate`. It has the scale of the scores in it.
  INLINE u16 half(const AttentionArgs& args, int step) const {
    return to_half(numbers[step] * (args.scale * LOG2_E));
  }
};

// A cell in fp16, as it will be read from the cache.
struct alignas(16) CellCopy {
  u16 key[HEAD_DIM], value[HEAD_DIM];
};

// Norms and rotates the key of row `index`, and writes it and its value into `block`.
INLINE void append_cell(const AttentionArgs& args, i64 index, int kv_head, u8* block, int cell,
                        CellCopy* copy = nullptr) {
  const i64 start = (index * KV_HEADS + kv_head) * HEAD_DIM;
  Head<HEAD_DIM> key(args.keys + start, args.key_gain, args.rope.angles, index);
  float values[HEAD_STEPS];
#pragma unroll
  for (int step = 0; step < HEAD_STEPS; step++)
    values[step] = args.new_values[start + 32 * step + lane_index()];
  key.norm_and_rotate(args.epsilon);
  if (NORM_VALUES) {
    float squares = 0;
#pragma unroll
    for (int step = 0; step < HEAD_STEPS; step++) squares = fused(values[step], values[step], squares);
    const float factor = rsqrtf(warp_sum(squares) * (1.0f / HEAD_DIM) + args.epsilon);
#pragma unroll
    for (int step = 0; step < HEAD_STEPS; step++) values[step] *= factor;
  }

  // V stays finite, since hidden cells are multiplied by 0. A bad value spoils its key instead.
  bool spoiled = false;
#pragma unroll
  for (int step = 0; step < HEAD_STEPS; step++) spoiled |= !(fabsf(values[step]) < 65000.0f);
  spoiled = __any_sync(WHOLE_WARP, spoiled);
#pragma unroll
  for (int step = 0; step < HEAD_STEPS; step++) {
    const int i = 32 * step + lane_index();
    const u16 own_key = write_number<INT8>(keys_in(block, kv_head), cell, i, cell * HEAD_DIM + i,
                                           spoiled ? from_bits(0x7FFFFFFFu) : key.numbers[step]);
    const u16 own_value = write_number<INT8>(values_in(block, kv_head), cell, i, i * BLOCK + cell,
                                             spoiled ? 0.0f : values[step]);
    if (copy) copy->key[i] = own_key, copy->value[i] = own_value;
  }
}
