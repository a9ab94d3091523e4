// Scores the blocks that sparse attention may read, and chooses. DIM and HEADS are set at compile time.
// A page's keys are [PAGE_BLOCKS][DIM] in fp16.
#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/index_choice.cuh"

constexpr int STEPS = DIM / 32, GROUPS = (HEADS + 7) / 8;

INLINE u16* keys_of(const IndexArgs& args, const Row& row, int page) {
  return reinterpret_cast<u16*>(args.keys + physical_page(args, row, page) * args.index_stride);
}

// A warp norms and rotates the key of the block that row `index` ends.
INLINE void append_key(const IndexArgs& args, i64 index, const Row& row) {
  Head<DIM> head(args.pooled + index * DIM, args.key_gain, args.key_rope.angles, index);
  u16* key = keys_of(args, row, row.position / PAGE) + row.position % PAGE / BLOCK * DIM;
  head.norm_and_rotate(args.epsilon);
#pragma unroll
  for (int step = 0; step < STEPS; step++) key[32 * step + lane_index()] = to_half(head.numbers[step]);
}

// Likewise a query. Its steps go to `target` in fp16, `stride` numbers apart.
INLINE void prepare_query(const IndexArgs& args, i64 index, int head, u16* target, int stride) {
  Head<DIM> query(args.queries + (index * HEADS + head) * DIM, args.query_gain, args.rope.angles, index);
  query.norm_and_rotate(args.epsilon);
  __syncwarp();  // the target may be the source
#pragma unroll
  for (int step = 0; step < STEPS; step++)
    target[stride * step + lane_index()] = to_half(query.numbers[step]);
}

// A warp scores a row's pages. A product takes a page's 16 blocks and a group of 8 heads.
struct PageScorer {
  float weights[2 * GROUPS];  // of the heads whose products this lane gets

  INLINE PageScorer(const IndexArgs& args, i64 index) {
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; i++) {
      const int head = min(8 * (i / 2) + 2 * (lane_index() % 4) + i % 2, HEADS - 1);
      weights[i] = args.weights ? args.weights[index * HEADS + head] : 1.0f;
    }
  }

  // query(group, step) is eight dimensions from 8 * (lane % 4) on, of head lane / 4 of the group.
  template <class Query>
  INLINE void score(const u16* page, Query query, u32* scores) const {
    const u16* keys = page + lane_index() / 4 * DIM + 8 * (lane_index() % 4);
    float dots[GROUPS][4] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const uint4 upper = *reinterpret_cast<const uint4*>(keys + 32 * step);
      const uint4 lower = *reinterpret_cast<const uint4*>(keys + 32 * step + 8 * DIM);
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        const bool exists = HEADS % 8 == 0 || 8 * group + lane_index() / 4 < HEADS;
        const uint4 own = exists ? query(group, step) : uint4{};
        multiply({upper.x, lower.x, upper.y, lower.y}, own.x, own.y, dots[group]);
        multiply({upper.z, lower.z, upper.w, lower.w}, own.z, own.w, dots[group]);
      }
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
      float score = 0;
#pragma unroll
      for (int i = 0; i < 2 * GROUPS; i++)
        score = fused(fmaxf(dots[i / 2][2 * side + i % 2], 0.0f), weights[i], score);
      for (int distance = 1; distance < 4; distance *= 2)
        score += __shfl_xor_sync(WHOLE_WARP, score, distance);
      if (lane_index() % 4 == 0) scores[8 * side + lane_index() / 4] = ordered_key(score);
    }
  }
};

// All of it for a small batch. Each block prepares its own queries and the new keys, and the last of a row's
// blocks to finish chooses. Grid: [pages, strided, a warp each][rows].
KERNEL(CHOOSE_THREADS) index_few_rows(const IndexArgs args, const Batch* batch) {
  constexpr int warps = CHOOSE_THREADS / 32;
  static_assert(SMALL_BATCH_ROWS <= BLOCK * warps, "a warp appends each new key");
  const int index = blockIdx.y, first_page = blockIdx.x * warps + warp_index();
  const Row row = batch->row[index];
  const bool is_row = index < batch->rows, is_sparse = is_row && complete_blocks(row) > args.budget;
  const int pages = is_sparse ? divide_up(complete_blocks(row), PAGE_BLOCKS) : 0;
  const int parts = max(min(divide_up(pages, warps), gridDim.x), 1);
  const int earlier = index - (row.position + 1) % BLOCK - BLOCK * (warps - 1 - warp_index());
  const Row earlier_row = batch->row[max(earlier, 0)];
  if (first_page < pages) prefetch(keys_of(args, row, first_page), 2 * PAGE_BLOCKS * DIM, lane_index(), 32);
  await_previous_kernel();
  if (!is_row || blockIdx.x >= parts) return;
  if (earlier >= 0 && earlier_row.slot == row.slot) append_key(args, earlier, earlier_row);
  if (is_sparse) {
    const PageScorer scorer(args, index);
    u16* queries = reinterpret_cast<u16*>(shared_memory);  // [GROUPS][STEPS][8 heads][32]
    for (int head = warp_index(); head < HEADS; head += warps)
      prepare_query(args, index, head, queries + 32 * (head / 8 * STEPS * 8 + head % 8), 8 * 32);
    __syncthreads();
    const auto query = [](int group, int step) {
      return shared_memory[32 * (group * STEPS + step) + lane_index()];
    };
#pragma unroll 1
    for (int page = first_page; page < pages; page += gridDim.x * warps)
      scorer.score(keys_of(args, row, page), query, scores_of(args, index) + page * PAGE_BLOCKS);
    __threadfence();
    __syncthreads();
    const bool is_last = threadIdx.x == 0 && atomicInc(args.arrivals + index, parts - 1) == parts - 1;
    if (!__syncthreads_or(is_last)) return;
    __threadfence();
  }
  choose_blocks(args, index, row);
}

INLINE u16* prepared_query(const IndexArgs& args, i64 index, int head) {
  return reinterpret_cast<u16*>(args.queries + (index * HEADS + head) * DIM);
}

// Leaves each query in fp16 at the start of its place. Grid: [rows][HEADS + 1, a warp each].
KERNEL(128) index_prepare(const IndexArgs args, const Batch* batch) {
  await_previous_kernel();
  const int index = blockIdx.x, head = 4 * blockIdx.y + warp_index();
  if (index >= batch->rows) return;
  const Row row = batch->row[index];
  if (head == HEADS && row.position % BLOCK == BLOCK - 1) append_key(args, index, row);
  if (head < HEADS && complete_blocks(row) > args.budget)
    prepare_query(args, index, head, prepared_query(args, index, head), 32);
}

// Grid: [pages, strided][rows from first_row, a warp each].
KERNEL(256) index_scores(const IndexArgs args, const Batch* batch, int first_row) {
  await_previous_kernel();
  const int index = first_row + blockIdx.y * (blockDim.x / 32) + warp_index();
  if (index >= batch->rows) return;
  const Row row = batch->row[index];
  const int pages = divide_up(complete_blocks(row), PAGE_BLOCKS);
  if (complete_blocks(row) <= args.budget || blockIdx.x >= pages) return;
  uint4 queries[GROUPS][STEPS];
#pragma unroll
  for (int i = 0; i < GROUPS * STEPS; i++) {
    const u16* head = prepared_query(args, index, min(8 * (i / STEPS) + lane_index() / 4, HEADS - 1));
    queries[i / STEPS][i % STEPS] = reinterpret_cast<const uint4*>(head)[4 * (i % STEPS) + lane_index() % 4];
  }
  const PageScorer scorer(args, index);
  const u16* next = keys_of(args, row, blockIdx.x);
#pragma unroll 1
  for (int page = blockIdx.x; page < pages; page += gridDim.x) {
    const u16* keys = next;
    next = keys_of(args, row, min(page + gridDim.x, pages - 1));
    scorer.score(
        keys, [&](int group, int step) { return queries[group][step]; },
        scores_of(args, index) + page * PAGE_BLOCKS);
  }
}

// Grid: [rows from first_row].
KERNEL(CHOOSE_THREADS) index_choose(const IndexArgs args, const Batch* batch, int first_row) {
  await_previous_kernel();
  const int index = first_row + blockIdx.x;
  if (index >= batch->rows) return;
  const Row row = batch->row[index];
  choose_blocks(args, index, row);
}
