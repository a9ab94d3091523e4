// The two ways in which a prompt's warps get at a page. It comes in stages of STAGE_DIMS dimensions, first
// the keys and then the values. Call `start`, and then `enter` for every stage of every page.
#pragma once

#include "kernels/cuda/kv_cache.cuh"
#include "kernels/cuda/page_softmax.cuh"

constexpr int KEY_STAGES = HEAD_DIM / STAGE_DIMS;

// The pages of one sequence, up to those of row `index` of the batch.
struct SequencePages {
  const AttentionArgs& args;
  const Batch& batch;
  int index, kv_head, last_page;
  Row row;

  INLINE PageBlocks blocks(int page) const { return {args, batch, index, row, min(page, last_page)}; }
};

// All warps read each stage from shared memory, in fp16, while the next one arrives.
template <int Warps>
struct SharedPages {
  static constexpr bool IS_SHARED = true;
  static constexpr int PIECES = STAGE_DIMS / 2, THREADS = 32 * Warps / PAGE_BLOCKS;  // for a block of cells
  uint4* buffers;                                                                    // [2][STAGE_BYTES]
  u8 *block, *next_block;  // which this thread helps to copy

  INLINE uint4* buffer(int stage) const { return buffers + stage % 2 * (STAGE_BYTES / 16); }

  INLINE void start(const SequencePages& pages, int page) {
    next_block = pages.blocks(page).at(pages.args, threadIdx.x / THREADS);
    ask_for(next_block, pages.kv_head, 0);
  }

  INLINE void enter(const SequencePages& pages, int page, int stage) {
    if (stage == 0) {
      block = next_block;
      next_block = pages.blocks(page + 1).at(pages.args, threadIdx.x / THREADS);
    }
    finish_copies();
    __syncthreads();
    if (stage + 1 < 2 * KEY_STAGES) {
      ask_for(block, pages.kv_head, stage + 1);
    } else if (page < pages.last_page) {
      ask_for(next_block, pages.kv_head, 0);
    }
  }

  // A lane's addresses differ by constants, which saves registers.
  INLINE uint4 keys(int stage, int product, int group) const {
    const uint4* own = buffer(stage) + key_place(key_cell(0), key_dimension(group % 2) / 8);
    return own[product_cell(product, 0) * (STAGE_DIMS / 8) + group / 2 * 8];
  }
  INLINE uint4 values(int stage, int step, int sixteenth) const {
    const uint4* own = buffer(stage) + value_place(value_block(0), value_dimension(0) / 2);
    return own[4 * step * PIECES + 8 * sixteenth];
  }

  // The XORs give the eight lanes that read together all the banks.
  static INLINE int key_place(u32 cell, u32 piece) {
    return cell * (STAGE_DIMS / 8) + (piece ^ (STAGE_DIMS % 64 ? 0 : cell % 2 * 4));
  }
  static INLINE int value_place(u32 block, u32 piece) {
    return block * PIECES + piece / 8 * 8 + (piece % 8 ^ block % 4 * 2);
  }

  INLINE void ask_for(u8* source, int kv_head, int stage) const {
    const int own = threadIdx.x / THREADS, first_dim = stage % KEY_STAGES * STAGE_DIMS;
    const bool is_key = stage < KEY_STAGES;
    const HeadCache cache = is_key ? keys_in(source, kv_head) : values_in(source, kv_head);
#pragma unroll
    for (int first = 0; first < PIECES; first += THREADS) {
      const u32 piece = first + threadIdx.x % THREADS;
      const int cell = piece / (STAGE_DIMS / 8), eighth = piece % (STAGE_DIMS / 8);
      const int dimension = first_dim + (is_key ? 8 * eighth : 2 * piece);
      uint4* target =
          buffer(stage) + (is_key ? key_place(own * BLOCK + cell, eighth) : value_place(own, piece));
      if (INT8) {
        *target = is_key ? read_keys(cache, cell, dimension) : read_values(cache, dimension);
      } else {
        const u16* halves = cache.halves() + (is_key ? cell * HEAD_DIM + dimension : dimension * BLOCK);
        start_copy(reinterpret_cast<u8*>(target), reinterpret_cast<const u8*>(halves));
      }
    }
  }
};

// Each warp reads from the cache itself, since rows with lists of their own have no pages in common.
struct OwnPages {
  static constexpr bool IS_SHARED = false;
  HeadCache blocks[PAGE_STEPS];  // this lane's, of keys or of values

  INLINE void start(const SequencePages&, int) {}

  INLINE void enter(const SequencePages& pages, int page, int stage) {
    if (stage % KEY_STAGES) return;
#pragma unroll
    for (int step = 0; step < PAGE_STEPS; step++) {
      u8* block = pages.blocks(page).at(pages.args, stage ? value_block(step) : key_cell(2 * step) / BLOCK);
      blocks[step] = stage ? values_in(block, pages.kv_head) : keys_in(block, pages.kv_head);
    }
  }

  INLINE uint4 keys(int stage, int product, int group) const {
    return read_keys(blocks[product / 2], key_cell(product) % BLOCK,
                     stage * STAGE_DIMS + key_dimension(group));
  }
  INLINE uint4 values(int stage, int step, int sixteenth) const {
    return read_values(blocks[step], (stage - KEY_STAGES) * STAGE_DIMS + value_dimension(sixteenth));
  }
};
