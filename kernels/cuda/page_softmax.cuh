// One warp attends with 16 queries to one page, on the tensor cores.
#pragma once

#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/kv_cache.cuh"

// A warp's 16 queries. A lane has two of them, its sides: lane / 4 and lane / 4 + 8.
struct Queries {
  using Fragments = uint4[HEAD_DIM / 16][32];
  Fragments& fragments;  // in shared memory, as a wide head leaves no registers for them
  i64 index[2];          // row * heads + head, or -1

  INLINE Queries(const AttentionArgs& args, int first_row, int end_row, int kv_head, Fragments& shared)
      : fragments(shared) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int query = lane_index() / 4 + 8 * side, row = first_row + query / GROUP;
      index[side] = row < end_row ? i64(row) * args.heads + kv_head * GROUP + query % GROUP : -1;
    }
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; i++) {
      const int dim = 32 * (i / 2) + 8 * (lane_index() % 4) + 4 * (i % 2);
      const auto four = [&](int side) {
        return index[side] < 0 ? float4{} : load4(args.queries + index[side] * HEAD_DIM + dim);
      };
      const float4 upper = four(0), lower = four(1);
      fragments[i][lane_index()] = {pack_halves(upper.x, upper.y), pack_halves(lower.x, lower.y),
                                    pack_halves(upper.z, upper.w), pack_halves(lower.z, lower.w)};
    }
  }
};

// The cells that a query sees, counted from the start of a page. They may reach beyond it on either side.
struct Visible {
  int first, count;

  // `last` is the query's last cell, or -1 if it is to see none.
  static INLINE Visible of(int last, int window, int page) {
    const int first = first_cell(last, window);
    return {first - page * PAGE, last + 1 - first};
  }
  INLINE bool has(int cell) const { return u32(cell - first) < u32(count); }
  INLINE bool any() const { return first < PAGE && first + count > 0; }
};

// The softmax weights of one page. If a side sees none of its cells, that side's weights are 0.
struct PageWeights {
  u32 fragments[2][2][4];
  float peak[2];
  float sum[2];

  INLINE PageWeights(const Queries& queries, const PageCache& page, const Visible (&visible)[2],
                     float scale) {
    // Keys are dealt to the eight products so that a lane ends up with eight adjacent cells, as V's loads
    // have.
    const auto cell_of = [](int product, int column) {
      return product / 4 * 32 + column / 2 * 8 + product % 4 * 2 + column % 2;
    };
    float scores[8][4] = {};
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 32; i++) {
      const uint4 first = queries.fragments[2 * i][lane_index()],
                  second = queries.fragments[2 * i + 1][lane_index()];
#pragma unroll
      for (int product = 0; product < 8; product++) {
        const int cell = cell_of(product, lane_index() / 4) % BLOCK;
        const int dimension = (32 * i + 8 * (lane_index() % 4)) ^ cell % 2 * page.odd_cell_shift;
        const uint4 keys = read_keys(page.keys[product / 4][product % 4 / 2], cell, dimension);
        multiply(first, keys.x, keys.y, scores[product]);
        multiply(second, keys.z, keys.w, scores[product]);
      }
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
      float largest = visible[side].any() ? minus_infinity() : 0.0f, total = 0;
#pragma unroll
      for (int i = 0; i < 16; i++) {
        float& score = scores[i / 2][2 * side + i % 2];
        score = visible[side].has(cell_of(i / 2, 2 * (lane_index() % 4) + i % 2)) ? score * scale
                                                                                  : minus_infinity();
        largest = fmaxf(largest, score);
      }
      for (int distance = 1; distance < 4; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
#pragma unroll
      for (int product = 0; product < 8; product++) {
        const float low = __expf(scores[product][2 * side] - largest),
                    high = __expf(scores[product][2 * side + 1] - largest);
        fragments[product / 4][product / 2 % 2][side + 2 * (product % 2)] = pack_halves(low, high);
        total += low + high;
      }
      for (int distance = 1; distance < 4; distance *= 2)
        total += __shfl_xor_sync(WHOLE_WARP, total, distance);
      peak[side] = largest;
      sum[side] = total;
    }
  }

  // out[side] is four dimensions of the weighted values, from 16 * sixteenth + 4 * (lane % 4) on.
  INLINE void apply(const PageCache& page, int sixteenth, float4 (&out)[2]) const {
    float even[4] = {}, odd[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4 values = read_values(page.values[i / 2][i % 2], 16 * sixteenth + lane_index() / 4 * 2);
      const u32(&weights)[4] = fragments[i / 2][i % 2];
      multiply({weights[0], weights[1], weights[2], weights[3]}, values.x, values.y, even);
      multiply({weights[0], weights[1], weights[2], weights[3]}, values.z, values.w, odd);
    }
    out[0] = {even[0], odd[0], even[1], odd[1]};
    out[1] = {even[2], odd[2], even[3], odd[3]};
  }
};
