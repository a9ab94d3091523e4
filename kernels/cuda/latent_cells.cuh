// Writes the cells of latent attention, and brings them to shared memory in fp16, a step at a time.
// RANK, INT8, WINDOWED and BUFFERS (1 or 2, as shared memory allows) are set at compile time.
#pragma once

#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/latent_workspace.h"

constexpr int WIDTH = WINDOWED ? RANK : RANK + ROPE_DIMS, FIRST_ROTATED = WIDTH - ROPE_DIMS;
constexpr int CELL_BYTES = 2 * WIDTH + LATENT_CELL_PADDING;

INLINE int split_of(int number) {
  return min(min(4 * number / LATENT_SPLIT, 2 * number / LATENT_SPLIT + SHORT_SPLITS / 2),
             number / LATENT_SPLIT + EXTRA_SPLITS);
}
INLINE int split_start(int split) {
  return LATENT_SPLIT / 4 * max(max(split, 2 * split - SHORT_SPLITS), 4 * (split - EXTRA_SPLITS));
}

struct LatentMemory : LatentWorkspace {
  u8 cells[BUFFERS][LATENT_STEP][CELL_BYTES];

  static INLINE LatentMemory& own() { return *reinterpret_cast<LatentMemory*>(shared_memory); }
  static INLINE int buffer_of(int number) { return number / LATENT_STEP % BUFFERS; }
};

// One warp norms and rotates the cell of row `index`, and writes it.
INLINE void append_cell(const LatentAttentionArgs& args, i64 index, const LatentCell& target) {
  const auto write = [&](int first, const auto& part) {
#pragma unroll
    for (int step = 0; step < part.steps; step++) {
      const int i = first + 32 * step + lane_index();
      write_number<INT8, BLOCK>({target.block.start, WIDTH}, target.cell, i, target.cell * WIDTH + i,
                                part.numbers[step]);
    }
  };
  Head<RANK, false> latent(args.latents + index * RANK, args.latent_gain, nullptr, index);
#if ROPE_DIMS && !WINDOWED
  Head<ROPE_DIMS> key(args.rotated_keys + index * ROPE_DIMS, nullptr, args.rope.angles, index);
  key.norm_and_rotate(args.epsilon);
  write(RANK, key);
#endif
  latent.norm_and_rotate(args.epsilon);
  write(0, latent);
}

// The cells of row `index` of the batch, up to number `last`. Eight threads copy a cell.
struct CellStream {
  static constexpr int LOOKED_UP = LATENT_THREADS;  // at a time, since a lookup is a chain of loads
  static constexpr int BLOCK_CELLS = WINDOWED ? 1 : BLOCK;
  const LatentAttentionArgs& args;
  const Batch& batch;
  int index, slot, last;
  int first_known;
  u8* known;  // lane l has the block of its warp's cell l % 4, in step l / 4 from first_known

  // Past the sequence's end a page may hold anything, even NaN, so the last cell stands in there.
  INLINE int own_number() const {
    return min(first_known + lane_index() / 4 * LATENT_STEP + 4 * warp_index() + lane_index() % 4, last);
  }

  INLINE void look_up(int first) {
    first_known = first;
    known = WINDOWED ? windowed_cell(args, batch, index, own_number()).start
                     : paged_cell(args, index, slot, own_number()).block.start;
  }

  // Asks for those before number `end` in L2.
  INLINE void prefetch_known(int end) const {
    const int cell = own_number() % BLOCK_CELLS, bytes = INT8 ? WIDTH : 2 * WIDTH;
    if (own_number() < min(end, last)) prefetch(known + cell * bytes, bytes, 0, 1);
  }

  // The step must be among those that were looked up, or the next.
  INLINE void ask_for(int first) {
    if (first - first_known == LOOKED_UP) look_up(first);
    const int line = threadIdx.x / 8, cell = min(first + line, last) % BLOCK_CELLS;
    const int holder = (first - first_known) / LATENT_STEP * 4 + line % 4;
    const HeadCells<BLOCK_CELLS> block = {
        reinterpret_cast<u8*>(__shfl_sync(WHOLE_WARP, reinterpret_cast<u64>(known), holder)), WIDTH};
#pragma unroll
    for (int start = 0; start < WIDTH; start += 64) {
      const int at = start + 8 * (threadIdx.x % 8);
      if (WIDTH % 64 && at >= WIDTH) continue;
      u8* target = LatentMemory::own().cells[LatentMemory::buffer_of(first)][line] + 2 * at;
      if (INT8) {
        const u32 scale = block.scales(at)[cell] * 0x10001u;
        *reinterpret_cast<uint4*>(target) =
            widen(block.codes() + cell * WIDTH + at, {scale, scale, scale, scale});
      } else {
        start_copy(target, reinterpret_cast<const u8*>(block.halves() + cell * WIDTH + at));
      }
    }
  }
};
