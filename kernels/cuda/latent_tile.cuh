// One block attends with LATENT_QUERIES queries to one split of a sequence, on the tensor cores.
// HEADS is set at compile time.
//
// A step's cells are brought to shared memory once, and serve as keys and as values. The threads take three
// roles in turn. For scores, a warp has 16 queries and a quarter of the dimensions, which fit in its
// registers. For the softmax, a thread has one query and four cells. For values, a warp has all queries and
// an eighth of the dimensions.
#pragma once

#include "kernels/cuda/latent_cells.cuh"
#include "kernels/cuda/softmax.cuh"

// A chunk is 16 dimensions. They are dealt to the warps in turn.
constexpr int KEY_CHUNKS = (WIDTH / 16 + 3) / 4, VALUE_CHUNKS = (RANK / 16 + 7) / 8;
static_assert(LATENT_STEP == 32 && LATENT_QUERIES == 32 && LATENT_THREADS == 256);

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

// The cosine and sine for a pair of a row's dimensions. Those before the rotated ones get no turn.
INLINE float2 turn_of(const LatentAttentionArgs& args, i64 row, int dimension) {
  if (dimension < FIRST_ROTATED) return {1, 0};
  const float* angles = (WINDOWED ? args.cell_rope : args.rope).angles + row * ROPE_DIMS;
  return {angles[(dimension - FIRST_ROTATED) / 2], angles[(dimension - FIRST_ROTATED + ROPE_DIMS) / 2]};
}

struct LatentTile {
  LatentMemory& memory = LatentMemory::own();
  uint4 queries[KEY_CHUNKS];
  LatentSums sums;
  Softmax softmax;  // of this thread's softmax_query

  static INLINE int softmax_query() { return threadIdx.x / 8; }
  static INLINE int key_dimension(int chunk) { return 16 * (4 * chunk + warp_index() % 4); }

  // Norms, rotates and scales the queries. A query's number is row * HEADS + head.
  INLINE LatentTile(const LatentAttentionArgs& args, int first_query, int count) {
    const auto own = [](int side) { return 16 * (warp_index() / 4) + 8 * side + lane_index() / 4; };
    float2 pairs[2][2 * KEY_CHUNKS];
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * KEY_CHUNKS; i++) {
      const int side = i % 2, at = key_dimension(i / 4) + i / 2 % 2 * 8 + 2 * (lane_index() % 4);
      const int query = first_query + min(own(side), count - 1);
      const bool is_latent = 64 * (i / 4 + 1) <= RANK || at < RANK;
      float2& pair = pairs[side][i / 2] = {};
      if (WIDTH % 64 && at >= WIDTH) continue;
      pair = *reinterpret_cast<const float2*>(is_latent ? args.queries + i64(query) * RANK + at
                                                        : args.rotated_queries + i64(query) * ROPE_DIMS +
                                                              (at - RANK));
    }
#pragma unroll
    for (int i = 0; i < 4 * KEY_CHUNKS; i++) {
      const int side = i % 2, at = key_dimension(i / 4) + i / 2 % 2 * 8 + 2 * (lane_index() % 4);
      float2& pair = pairs[side][i / 2];
      squares[side] = fused(pair.y, pair.y, fused(pair.x, pair.x, squares[side]));
      if (64 * (i / 4 + 1) <= FIRST_ROTATED || (WIDTH % 64 && at >= WIDTH)) continue;
      const auto [cosine, sine] = turn_of(args, (first_query + min(own(side), count - 1)) / HEADS, at);
      pair = {pair.x * cosine - pair.y * sine, pair.y * cosine + pair.x * sine};
    }
    float factors[2] = {args.scale * LOG2_E, args.scale * LOG2_E};
    if (WINDOWED) {
#pragma unroll
      for (int side = 0; side < 2; side++) {
        for (int distance = 1; distance < 4; distance *= 2)
          squares[side] += __shfl_xor_sync(WHOLE_WARP, squares[side], distance);
        memory.scores[0][own(side)][warp_index() % 4] = squares[side];
      }
      __syncthreads();
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const float4 parts = load4(memory.scores[0][own(side)]);
        factors[side] *= rsqrtf((parts.x + parts.y + parts.z + parts.w) * (1.0f / RANK) + args.epsilon);
      }
    }
    const auto packed = [&](int side, int i) {
      return pack_halves(pairs[side][i].x * factors[side], pairs[side][i].y * factors[side]);
    };
#pragma unroll
    for (int i = 0; i < KEY_CHUNKS; i++)
      queries[i] = {packed(0, 2 * i), packed(1, 2 * i), packed(0, 2 * i + 1), packed(1, 2 * i + 1)};
  }

  // The split's first step must have been asked for. With `goes_on`, so will the next split's be.
  // This thread's query sees the cells up to `own_last`, or none if that is -1. Steps that a query does not
  // see leave its sums exactly as they are.
  INLINE void attend(CellStream& cells, int split, bool goes_on, int own_last) {
    const int start = split_start(split), end = min(split_start(split + 1), cells.last + 1);
    sums = {};
    softmax = {};
#pragma unroll 1
    for (int first = start; first < end; first += LATENT_STEP) {
      const int buffer = LatentMemory::buffer_of(first), next = first + LATENT_STEP;
      finish_copies();
      __syncthreads();
      if (BUFFERS == 2 && (next < end || goes_on)) cells.ask_for(next);
      score(buffer);
      __syncthreads();
      if (__syncthreads_or(weigh(own_last + 1 - first) && first > start)) {
        LatentSums::each([&](int query, int, auto pair) {
          pair(sums)[0] *= memory.keeps[query];
          pair(sums)[1] *= memory.keeps[query];
        });
      }
      add_values(buffer);
      if (BUFFERS == 1 && (next < end || goes_on)) {
        __syncthreads();
        cells.ask_for(next);
      }
    }
    for (int distance = 1; distance < 8; distance *= 2)
      softmax.sum += __shfl_xor_sync(WHOLE_WARP, softmax.sum, distance);
  }

 private:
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

  // Returns whether the query's peak was raised.
  INLINE bool weigh(int visible) {
    const int query = softmax_query(), first = 4 * (threadIdx.x % 8);
    float scores[4] = {}, largest = NO_PEAK;
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
      const float4 part = load4(memory.scores[quarter][query] + first);
      scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      scores[i] = first + i < visible ? scores[i] : minus_infinity();
      largest = fmaxf(largest, scores[i]);
    }
    for (int distance = 1; distance < 8; distance *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
    const bool lags = softmax.lags(largest);
    const float keep = softmax.raise(lags ? ceilf(largest) : NO_PEAK);
#pragma unroll
    for (int i = 0; i < 4; i++) softmax.sum += scores[i] = weight_of(scores[i], softmax.peak);
    *reinterpret_cast<uint2*>(memory.weights[query] + first) = {pack_halves(scores[0], scores[1]),
                                                                pack_halves(scores[2], scores[3])};
    if (first == 0) memory.keeps[query] = keep;
    return lags;
  }

  INLINE void add_values(int buffer) {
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
