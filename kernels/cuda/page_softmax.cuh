// The partial result of 16 queries over one page, on the tensor cores. Prompts and decode share out these
// same operations in different ways.
//
// A lane has two of the queries, its sides: lane / 4 and lane / 4 + 8. The scores of a page are eight
// products of eight cells, and its values are summed in four steps of 16 cells.
#pragma once

#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/softmax.cuh"

constexpr int PAGE_PRODUCTS = PAGE / 8, PAGE_STEPS = PAGE / 16;

// Cells are dealt to the products so that in each step a lane has the weights of one block of values.
INLINE int product_cell(int product, int column) {
  return product / 2 * 16 + column / 2 * BLOCK + product % 2 * 2 + column % 2;
}

// What a lane loads: of keys, 8 dimensions in every 32 of one cell; of values, 2 in every 16 of one block.
INLINE int key_cell(int product) { return product_cell(product, lane_index() / 4); }
INLINE int key_dimension(int group) { return 32 * group + 8 * (lane_index() % 4); }
INLINE int value_block(int step) { return 4 * step + lane_index() % 4; }
INLINE int value_dimension(int sixteenth) { return 16 * sixteenth + lane_index() / 4 * 2; }

// 32 dimensions of 16 queries in fp16. A lane has those that it loads of the keys.
struct QueryGroup {
  uint4 halves[2][32];

  // Eight dimensions of each of this lane's sides.
  INLINE void set(uint4 upper, uint4 lower) {
    halves[0][lane_index()] = {upper.x, lower.x, upper.y, lower.y};
    halves[1][lane_index()] = {upper.z, lower.z, upper.w, lower.w};
  }

  INLINE u16& at(int query, int dimension) {
    u16* own = reinterpret_cast<u16*>(&halves[dimension % 8 / 4][query % 8 * 4 + dimension / 8]);
    return own[dimension % 4 / 2 * 4 + query / 8 * 2 + dimension % 2];
  }
};

struct QueryFragments {
  uint4 first, second;

  INLINE QueryFragments() {}
  INLINE QueryFragments(const QueryGroup& group)
      : first(group.halves[0][lane_index()]), second(group.halves[1][lane_index()]) {}

  INLINE void add_scores(uint4 keys, float (&scores)[4]) const {
    multiply(first, keys.x, keys.y, scores);
    multiply(second, keys.z, keys.w, scores);
  }
};

// The cells that a query sees, counted from the start of a page. They may reach beyond it on either side.
struct Visible {
  int first, count;

  // `last` is the query's last cell, or -1 if it is to see none.
  static INLINE Visible of(int last, int page) {
    const int first = first_cell(last, WINDOW);
    return {first - page * PAGE, last + 1 - first};
  }
  INLINE bool all() const { return first <= 0 && first + count >= PAGE; }

  // Takes this lane's two scores of one side of a product.
  INLINE void hide_others(int product, float* scores) const {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (u32(product_cell(product, i) + (BLOCK * (lane_index() % 4) - first)) >= u32(count))
        scores[i] = minus_infinity();
    }
  }
};

struct PageWeights {
  u32 fragments[PAGE_STEPS][4];
  Softmax softmax[2];

  INLINE void weigh(int side, const float (&scores)[PAGE_PRODUCTS][4]) {
    float peak = NO_PEAK, sums[2] = {};
#pragma unroll
    for (int product = 0; product < PAGE_PRODUCTS; product++)
      peak = fmaxf(peak, fmaxf(scores[product][2 * side], scores[product][2 * side + 1]));
    for (int distance = 1; distance < 4; distance *= 2)
      peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, distance));
    peak = ceilf(peak);
#pragma unroll
    for (int product = 0; product < PAGE_PRODUCTS; product++) {
      const float low = weight_of(scores[product][2 * side], peak),
                  high = weight_of(scores[product][2 * side + 1], peak);
      fragments[product / 2][side + 2 * (product % 2)] = pack_halves(low, high);
      sums[0] = product ? sums[0] + low : low;
      sums[1] = product ? sums[1] + high : high;
    }
    float sum = sums[0] + sums[1];
    for (int distance = 1; distance < 4; distance *= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    softmax[side] = {peak, sum};
  }

  // Of 16 dimensions of the weighted values, out[side] is the four from 4 * (lane % 4) on.
  INLINE void apply(const uint4 (&values)[PAGE_STEPS], float4 (&out)[2]) const {
    float even[4] = {}, odd[4] = {};
#pragma unroll
    for (int step = 0; step < PAGE_STEPS; step++) {
      const uint4 weights = {fragments[step][0], fragments[step][1], fragments[step][2], fragments[step][3]};
      multiply(weights, values[step].x, values[step].y, even);
      multiply(weights, values[step].z, values[step].w, odd);
    }
    out[0] = {even[0], odd[0], even[1], odd[1]};
    out[1] = {even[2], odd[2], even[3], odd[3]};
  }
};
