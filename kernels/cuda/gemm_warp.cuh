// One warp's share of a GEMM: two tiles of weights times up to GEMM_ROWS input rows.
// The inputs are the tensor cores' first operand, so that a lane's results are adjacent in memory.
//
// A product class does the arithmetic for some formats. It has:
//   stage_columns, input_stride   the columns of a stage, and the bytes of a staged input row
//   Staged                        the warp's own shared memory
//   a constructor                 which asks for the first stage's weights
//   advance(column, columns)      unpacks that stage's weights, and asks for the next
//   multiply<Eights>(...)         adds the stage's products with 8 * Eights input rows to the sums
#pragma once

#include "kernels/cuda/mma_tile.cuh"

// [input row / 8][weight row, as in LaneWeights]. Of every eight input rows, a lane has number lane / 4.
using WarpSums = float[GEMM_ROWS / 8][8];

// A value for each of a lane's weight rows. Those are the four from 4 * (lane % 4) on, in each tile.
struct LaneWeights {
  float of[8];

  INLINE explicit LaneWeights(const float* first, int distance = TILE_ROWS) {
#pragma unroll
    for (int tile = 0; tile < 2; tile++) {
      const float4 four = load4(first + distance * tile);
      of[4 * tile] = four.x, of[4 * tile + 1] = four.y, of[4 * tile + 2] = four.z, of[4 * tile + 3] = four.w;
    }
  }
};

struct WarpWeights {
  const u8* first;
  int distance;  // to the second tile

  INLINE const u8* tile(int index) const { return first + index * distance; }
};

// The same value. The compiler has to keep it in a register, and would otherwise work it out in every stage.
INLINE u32 kept(u32 value) { return __shfl_sync(WHOLE_WARP, value, lane_index()); }
// Likewise for a value that all lanes share. The compiler then knows that a branch on it keeps them together.
INLINE u32 kept_uniform(u32 value) { return __shfl_sync(WHOLE_WARP, value, 0); }
INLINE u32 kept_address(const void* shared) { return kept(__cvta_generic_to_shared(shared)); }

template <class T>
INLINE T* in_shared(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Every eight lanes name the 16-byte rows of one matrix, and each lane gets a word of every matrix.
template <int Count>
INLINE void load_fragments(u32* words, u32 address) {
  if constexpr (Count == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address));
  }
}
