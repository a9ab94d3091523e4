// One block attends with LATENT_QUERIES queries to one split of a sequence, on the tensor cores.
// RANK, ROPE_DIMS, INT8, WINDOWED and BUFFERS (1 or 2, as shared memory allows) are set at compile time.
//
// A step's cells are brought to shared memory once, and serve as keys and as values. The threads take three
// roles in turn. For scores, a warp has 16 queries and a quarter of the dimensions, which fit in its
// registers. For the softmax, a thread has one query and four cells. For values, a warp has all queries and
// an eighth of the dimensions.
#pragma once

#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/latent_workspace.h"

constexpr int WIDTH = RANK + ROPE_DIMS;
constexpr int CELL_BYTES = 2 * WIDTH + LATENT_CELL_PADDING;
// A chunk is 16 dimensions. They are dealt to the warps in turn.
constexpr int KEY_CHUNKS = (WIDTH / 16 + 3) / 4, VALUE_CHUNKS = (RANK / 16 + 7) / 8;
static_assert(LATENT_STEP == 32 && LATENT_QUERIES == 32 && LATENT_THREADS == 256);

struct LatentMemory : LatentWorkspace {
  u8 cells[BUFFERS][LATENT_STEP][CELL_BYTES];
};

// Four 8 x 8 matrices of fp16. Lane l names row l % 8 of matrix l / 8.
template <bool Transposed>
INLINE uint4 load_matrices(const void* row) {
  const u32 address = __cvta_generic_to_shared(row);
  uint4 out;
  if (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out.x), "=r"(out.y), "=r"(out.z), "=r"(out.w)
                 : "r"(address)
                 : "memory");
  }
  return out;
}

// A lane's share of the weighted values: pairs of adjacent dimensions, for four queries.
struct LatentSums {
  float numbers[2][VALUE_CHUNKS][2][4];  // [queries / 16][chunk][dimensions / 8][as the tensor cores have it]

  // Calls action(query, dimension, pair), where pair(sums) points at those two numbers of any LatentSums.
  template <class Action>
  static INLINE void each(Action action) {
#pragma unroll
    for (int i = 0; i < 8 * VALUE_CHUNKS; i++) {
      const int side = i % 2, half = i / 2 % 2, tile = i / 4 % 2, chunk = i / 8;
      const int dimension = 16 * (8 * chunk + warp_index()) + 8 * half + 2 * (lane_index() % 4);
      const auto pair = [=](LatentSums& sums) { return sums.numbers[tile][chunk][half] + 2 * side; };
      if (RANK % 128 == 0 || dimension < RANK)
        action(16 * tile + 8 * side + lane_index() / 4, dimension, pair);
    }
  }
};

struct LatentTile {
  const LatentAttentionArgs& args;
  const Batch& batch;
  LatentMemory& memory;
  uint4 queries[KEY_CHUNKS];
  LatentSums sums;
  float peak, total;  // of the query of this thread's softmax

  static INLINE int softmax_query() { return threadIdx.x / 8; }
  static INLINE int key_dimension(int chunk) { return 16 * (4 * chunk + warp_index() % 4); }

  // A query's number is row * heads + head.
  INLINE LatentTile(const LatentAttentionArgs& args, const Batch& batch, i64 first_query, int count)
      : args(args), batch(batch), memory(*reinterpret_cast<LatentMemory*>(shared_memory)) {
    const auto pair = [&](int side, int dimension) {
      const i64 query = first_query + min(16 * (warp_index() / 4) + 8 * side + lane_index() / 4, count - 1);
      if (dimension >= WIDTH) return 0u;
      const float* source = dimension < RANK ? args.queries + query * RANK + dimension
                                             : args.rotated_queries + query * ROPE_DIMS + (dimension - RANK);
      const float2 numbers = *reinterpret_cast<const float2*>(source);
      return pack_halves(numbers.x, numbers.y);
    };
#pragma unroll
    for (int chunk = 0; chunk < KEY_CHUNKS; chunk++) {
      const int at = key_dimension(chunk) + 2 * (lane_index() % 4);
      queries[chunk] = {pair(0, at), pair(1, at), pair(0, at + 8), pair(1, at + 8)};
    }
  }

  // `row` is a row of the batch, whose cells end at `last`. This thread's query sees them up to `own_last`,
  // or none if that is -1. Steps that a query does not see leave its sums exactly as they are.
  INLINE void attend(int row, int slot, int split, int last, int own_last) {
    const int start = split * LATENT_SPLIT, end = min(start + LATENT_SPLIT, last + 1);
    sums = {};
    peak = minus_infinity();
    total = 0;
    ask_for(0, row, slot, start, last);
#pragma unroll 1
    for (int first = start; first < end; first += LATENT_STEP) {
      const int buffer = first / LATENT_STEP % BUFFERS, next = first + LATENT_STEP;
      finish_copies();
      __syncthreads();
      if (BUFFERS == 2 && next < end) ask_for(1 - buffer, row, slot, next, last);
      score(buffer);
      __syncthreads();
      weigh(own_last + 1 - first);
      __syncthreads();
      add_values(buffer);
      if (BUFFERS == 1 || next >= end) __syncthreads();
      if (BUFFERS == 1 && next < end) ask_for(0, row, slot, next, last);
    }
    for (int distance = 1; distance < 8; distance *= 2) total += __shfl_xor_sync(WHOLE_WARP, total, distance);
  }

 private:
  // Past the sequence's end a page may hold anything, even NaN, so the last cell stands in there.
  INLINE void ask_for(int buffer, int row, int slot, int first, int last) {
    const int line = threadIdx.x / 8;
    const int number = min(first + line, last);
    const LatentCell found =
        WINDOWED ? windowed_cell(args, batch, row, number) : paged_cell(args, row, slot, number);
    const HeadCells<BLOCK> block = {found.block.start, WIDTH};
    const int cell = found.cell;
#pragma unroll
    for (int start = 0; start < WIDTH; start += 64) {
      const int at = start + 8 * (threadIdx.x % 8);
      if (WIDTH % 64 && at >= WIDTH) continue;
      u8* target = memory.cells[buffer][line] + 2 * at;
      if (INT8) {
        const u32 scale = block.scales(at)[cell] * 0x10001u;
        *reinterpret_cast<uint4*>(target) =
            widen(block.codes() + cell * WIDTH + at, {scale, scale, scale, scale});
      } else {
        start_copy(target, reinterpret_cast<const u8*>(block.halves() + cell * WIDTH + at));
      }
    }
  }

  INLINE void score(int buffer) {
    const int lane = lane_index();
    float scores[4][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < KEY_CHUNKS; chunk++) {
      if (WIDTH % 64 && key_dimension(chunk) >= WIDTH) continue;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const u8* cell = memory.cells[buffer][16 * half + lane / 16 * 8 + lane % 8];
        const uint4 keys = load_matrices<false>(cell + 2 * (key_dimension(chunk) + lane / 8 % 2 * 8));
        multiply(queries[chunk], keys.x, keys.y, scores[2 * half]);
        multiply(queries[chunk], keys.z, keys.w, scores[2 * half + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      float* line = memory.scores[warp_index() % 4][16 * (warp_index() / 4) + 8 * (i % 2) + lane / 4];
      const float* own = scores[i / 2] + 2 * (i % 2);
      *reinterpret_cast<float2*>(line + 8 * (i / 2) + 2 * (lane % 4)) = {own[0], own[1]};
    }
  }

  INLINE void weigh(int visible) {
    const int query = softmax_query(), first = 4 * (threadIdx.x % 8);
    float scores[4] = {}, largest = peak;
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
      const float4 part = load4(memory.scores[quarter][query] + first);
      scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      scores[i] = first + i < visible ? scores[i] * args.scale : minus_infinity();
      largest = fmaxf(largest, scores[i]);
    }
    for (int distance = 1; distance < 8; distance *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
    const float keep = largest == peak ? 1.0f : __expf(peak - largest);
    peak = largest;
    total *= keep;
#pragma unroll
    for (int i = 0; i < 4; i++) total += scores[i] = first + i < visible ? __expf(scores[i] - peak) : 0.0f;
    *reinterpret_cast<uint2*>(memory.weights[query] + first) = {pack_halves(scores[0], scores[1]),
                                                                pack_halves(scores[2], scores[3])};
    if (first == 0) memory.keeps[query] = keep;
  }

  INLINE void add_values(int buffer) {
    LatentSums::each([&](int query, int, auto pair) {
      pair(sums)[0] *= memory.keeps[query];
      pair(sums)[1] *= memory.keeps[query];
    });
    const int line = lane_index() % 16, column = lane_index() / 16 * 8;
#pragma unroll
    for (int first = 0; first < LATENT_STEP; first += 16) {
      const uint4 weights[2] = {load_matrices<false>(memory.weights[line] + first + column),
                                load_matrices<false>(memory.weights[16 + line] + first + column)};
#pragma unroll
      for (int chunk = 0; chunk < VALUE_CHUNKS; chunk++) {
        const int dimension = 16 * (8 * chunk + warp_index());
        if (RANK % 128 && dimension >= RANK) continue;
        const uint4 values =
            load_matrices<true>(memory.cells[buffer][first + line] + 2 * (dimension + column));
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
          multiply(weights[tile], values.x, values.y, sums.numbers[tile][chunk][0]);
          multiply(weights[tile], values.z, values.w, sums.numbers[tile][chunk][1]);
        }
      }
    }
  }
};
