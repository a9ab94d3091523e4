// Chooses the blocks that sparse attention reads. DIM and HEADS are set at compile time.
// A page's keys are [PAGE_BLOCKS][DIM] in fp16.
#include "kernels/cuda/heads.cuh"
#include "kernels/ops/indexer.h"

INLINE int complete_blocks(const Row& row) { return (row.position + 1) / BLOCK; }

INLINE int physical_page(const IndexArgs& args, const Row& row, int page) {
  return args.page_table[row.slot * args.slot_pages + page];
}

INLINE u16* keys_of(const IndexArgs& args, const Row& row, int page) {
  return reinterpret_cast<u16*>(args.keys + physical_page(args, row, page) * args.index_stride);
}

// As ordered_key makes them.
INLINE u32* scores_of(const IndexArgs& args, int row) {
  return reinterpret_cast<u32*>(args.scores) + i64(row % INDEX_ROWS) * args.slot_pages * PAGE_BLOCKS;
}

// Norms and rotates the queries, and the key of a block that ends. Grid: [rows][HEADS + 1, a warp each].
KERNEL(32) index_prepare(const IndexArgs args, const Batch* batch) {
  await_previous_kernel();
  const i64 index = blockIdx.x;
  const Row row = batch->row[index];
  const bool is_query = blockIdx.y < HEADS;
  float* query = args.queries + (index * HEADS + blockIdx.y) * DIM;
  const float* pooled = args.pooled + index * DIM;
  Head<DIM> head(is_query ? query : pooled, is_query ? args.query_gain : args.key_gain,
                 (is_query ? args.rope : args.key_rope).angles, index);
  if (index >= batch->rows || !(is_query || row.position % BLOCK == BLOCK - 1)) return;
  u16* key = keys_of(args, row, row.position / PAGE) + row.position % PAGE / BLOCK * DIM;
  head.norm_and_rotate(args.epsilon);
#pragma unroll
  for (int step = 0; step < DIM / 32; step++) {
    if (is_query) {
      query[32 * step + lane_index()] = head.numbers[step];
    } else {
      key[32 * step + lane_index()] = to_half(head.numbers[step]);
    }
  }
}

// A product takes a page's 16 blocks and 8 heads. Grid: [pages, strided][rows from first_row, a warp each].
KERNEL(256) index_scores(const IndexArgs args, const Batch* batch, int first_row) {
  constexpr int groups = (HEADS + 7) / 8;
  await_previous_kernel();
  const int index = first_row + blockIdx.y * (blockDim.x / 32) + warp_index(),
            dimension = 8 * (lane_index() % 4);
  if (index >= batch->rows) return;
  const Row row = batch->row[index];
  if (complete_blocks(row) <= args.budget) return;
  uint4 queries[groups][DIM / 32];
#pragma unroll
  for (int i = 0; i < groups * (DIM / 32); i++) {
    const int head = 8 * (i % groups) + lane_index() / 4;
    const float* source = args.queries + (i64(index) * HEADS + head) * DIM + 32 * (i / groups) + dimension;
    const float4 low = head < HEADS ? load4(source) : float4{},
                 high = head < HEADS ? load4(source + 4) : float4{};
    queries[i % groups][i / groups] = {pack_halves(low.x, low.y), pack_halves(low.z, low.w),
                                       pack_halves(high.x, high.y), pack_halves(high.z, high.w)};
  }
  float weights[2 * groups];  // of the heads whose products this lane gets
#pragma unroll
  for (int i = 0; i < 2 * groups; i++) {
    const int head = min(8 * (i / 2) + 2 * (lane_index() % 4) + i % 2, HEADS - 1);
    weights[i] = args.weights ? args.weights[i64(index) * HEADS + head] : 1.0f;
  }
  for (int page = blockIdx.x; page * PAGE_BLOCKS < complete_blocks(row); page += gridDim.x) {
    const u16* keys = keys_of(args, row, page) + lane_index() / 4 * DIM + dimension;
    float dots[groups][4] = {};
#pragma unroll
    for (int i = 0; i < DIM / 32; i++) {
      const uint4 upper = *reinterpret_cast<const uint4*>(keys + 32 * i);
      const uint4 lower = *reinterpret_cast<const uint4*>(keys + 32 * i + 8 * DIM);
#pragma unroll
      for (int group = 0; group < groups; group++) {
        const uint4 query = queries[group][i];
        multiply({upper.x, lower.x, upper.y, lower.y}, query.x, query.y, dots[group]);
        multiply({upper.z, lower.z, upper.w, lower.w}, query.z, query.w, dots[group]);
      }
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
      float score = 0;
#pragma unroll
      for (int i = 0; i < 2 * groups; i++)
        score = fused(fmaxf(dots[i / 2][2 * side + i % 2], 0.0f), weights[i], score);
      for (int distance = 1; distance < 4; distance *= 2)
        score += __shfl_xor_sync(WHOLE_WARP, score, distance);
      if (lane_index() % 4 == 0)
        scores_of(args, index)[page * PAGE_BLOCKS + 8 * side + lane_index() / 4] = ordered_key(score);
    }
  }
}

// The sum of `value` over the threads before this one.
INLINE u32 sum_before(u32 value) {
  __shared__ u32 by_warp[CHOOSE_THREADS / 32];
  u32 sum = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_sync(WHOLE_WARP, sum, max(lane_index() - distance, 0));
    sum += lane_index() >= distance ? other : 0;
  }
  __syncthreads();
  if (lane_index() == 31) by_warp[warp_index()] = sum;
  __syncthreads();
  for (int warp = 0; warp < warp_index(); warp++) sum += by_warp[warp];
  return sum - value;
}

struct Threshold {
  u32 score;  // the lowest that is chosen
  u32 ties;   // how many blocks of just that score are
};

// Finds it a byte at a time.
INLINE Threshold find_threshold(const u32* scores, int blocks, int budget) {
  __shared__ u32 counts[CHOOSE_THREADS];
  __shared__ Threshold found;
  Threshold known = {0, u32(budget)};
  for (int shift = 24; shift >= 0; shift -= 8) {
    counts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (int block = threadIdx.x; block < blocks; block += CHOOSE_THREADS) {
      const u32 byte = (scores[block] ^ known.score) >> shift;
      if (byte < 256) atomicAdd(&counts[255 - byte], 1);
    }
    __syncthreads();
    const u32 own = counts[threadIdx.x], higher = sum_before(own);
    if (higher < known.ties && known.ties <= higher + own) {
      found = {known.score | (255 - threadIdx.x) << shift, known.ties - higher};
    }
    __syncthreads();
    known = found;
  }
  return known;
}

// Grid: [rows from first_row].
KERNEL(CHOOSE_THREADS) index_choose(const IndexArgs args, const Batch* batch, int first_row) {
  await_previous_kernel();
  const int index = first_row + blockIdx.x;
  const Row row = batch->row[index];
  if (index >= batch->rows) return;
  int* chosen = args.chosen + i64(index) * list_length(args.budget);
  const int blocks = complete_blocks(row), own = row.position / BLOCK;
  if (blocks > args.budget) {
    const u32* scores = scores_of(args, index);
    const Threshold threshold = find_threshold(scores, blocks, args.budget);
    const int length = divide_up(blocks, CHOOSE_THREADS), begin = threadIdx.x * length,
              end = min(begin + length, blocks);
    u32 above = 0, ties = 0;
    for (int block = begin; block < end; block++) {
      above += scores[block] > threshold.score;
      ties += scores[block] == threshold.score;
    }
    ties = sum_before(ties);
    u32 next = sum_before(above) + min(ties, threshold.ties);
    for (int block = begin; block < end; block++) {
      const u32 score = scores[block];
      if (score > threshold.score || (score == threshold.score && ties++ < threshold.ties))
        chosen[next++] = block;
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < list_length(args.budget); i += CHOOSE_THREADS) {
    const int block = i >= args.budget ? own : blocks > args.budget ? chosen[i] : min(i, own);
    chosen[i] = physical_page(args, row, block / PAGE_BLOCKS) * PAGE_BLOCKS + block % PAGE_BLOCKS;
  }
}
