// Attention over paged K and V, on the tensor cores. HEAD_DIM and GROUP (query heads per KV head) are set at
// compile time. Each page gives a partial result, and those are summed in ascending order: in registers for
// prompts, and through memory for decode, whose kernels are here.
#include "kernels/cuda/attention_rows.cuh"
#include "kernels/cuda/kv_resident.cuh"
#include "kernels/cuda/kv_window.cuh"

constexpr int PARTIAL = HEAD_DIM + PARTIAL_TAIL;
constexpr int SIDES = (GROUP + 7) / 8;  // that hold one row's queries
static_assert(PAGE_WARPS == PAGE_PRODUCTS && PAGE_WARPS == SMALL_BATCH_ROWS);

// The pages that a row reads. A block of attention_pages takes every gridDim.x-th of them.
struct RowPages {
  int last, first_page, count;  // `last` is a cell

  INLINE RowPages(const AttentionArgs& args, const Row& row)
      : last(last_cell(row.position, BUDGET)),
        first_page(first_cell(last, WINDOW) / PAGE),
        count(last / PAGE + 1 - first_page) {}

  INLINE bool takes(int cell) const { return max(cell / PAGE - first_page, 0) % gridDim.x == blockIdx.x; }
};

INLINE void prefetch_page(const AttentionArgs& args, const PageBlocks& blocks, int kv_head) {
  constexpr int threads = 32 * PAGE_WARPS / PAGE_BLOCKS;
  const u8* start = keys_in(blocks.at(args, threadIdx.x / threads), kv_head).start;
#pragma unroll
  for (int first = 0; first < 2 * HEAD_BYTES; first += 128 * threads)
    prefetch_line(start + min(first + 128 * int(threadIdx.x % threads), 2 * HEAD_BYTES - 1));
}

// For up to SMALL_BATCH_ROWS rows from first_row on. A warp scores one product of a page, and then sums an
// eighth of the dimensions. Grid: [pages, strided][kv_heads][rows].
//
// No kernel prepares its inputs. Each block makes its own queries, and appends the new cells that it is
// about to read. So several blocks may write one cell, with the same bits.
KERNEL(32 * PAGE_WARPS) attention_pages(const AttentionArgs args, const Batch* batch, int first_row) {
  constexpr int sixteenths = (HEAD_DIM / 16 + PAGE_WARPS - 1) / PAGE_WARPS;
  __shared__ QueryGroup queries[HEAD_STEPS];
  __shared__ float4 exchange[2][SIDES][PAGE_STEPS][32];
  const int index = first_row + blockIdx.z, kv_head = blockIdx.y, warp = warp_index();
  const int back = PAGE_WARPS - 1 - warp, earlier = max(index - back, first_row);  // whose cell it appends
  const Row row = batch->row[index], earlier_row = batch->row[earlier];
  const RowPages pages(args, row);
  if ((index >= batch->rows) | (blockIdx.x >= pages.count)) {
    if (blockIdx.x == 0) await_previous_kernel();  // or this kernel could end before that one
    return;
  }
  const float* gain = warp % 2 ? args.key_gain : args.query_gain;
  if (gain && lane_index() < HEAD_STEPS) prefetch_line(reinterpret_cast<const u8*>(gain + 32 * lane_index()));
  // In a list too, an earlier row's cell lies at most `back` before the last.
  const bool appends = (earlier == index - back) & (earlier_row.slot == row.slot) &
                       (pages.takes(pages.last) | pages.takes(pages.last - back));
  u8* target = own_block(args, *batch, earlier, earlier_row);
  if (BUDGET) await_previous_kernel();  // which wrote the list
  PageBlocks blocks(args, *batch, index, row, pages.first_page + blockIdx.x);
  prefetch_page(args, blocks, kv_head);
  if (!BUDGET) await_previous_kernel();

  NewQuery own[2] = {{args, index, kv_head * GROUP + min(warp, GROUP - 1)},
                     {args, index, kv_head * GROUP + min(warp + 8, GROUP - 1)}};
  if (appends) append_cell(args, earlier, kv_head, target, earlier_row.position % BLOCK);
#pragma unroll
  for (int side = 0; side < SIDES; side++) {
    if (warp + 8 * side >= GROUP) break;
    own[side].norm_and_rotate(args.epsilon);
#pragma unroll
    for (int step = 0; step < HEAD_STEPS; step++)
      queries[step].at(warp + 8 * side, lane_index()) = own[side].half(args, step);
  }
  __syncthreads();

#pragma unroll 1
  for (int number = blockIdx.x, turn = 0; number < pages.count; number += gridDim.x, turn ^= 1) {
    uint4 keys[HEAD_STEPS], values[sixteenths][PAGE_STEPS];
    const HeadCache key_block = keys_in(blocks.at(args, key_cell(warp) / BLOCK), kv_head);
#pragma unroll
    for (int i = 0; i < HEAD_STEPS; i++)
      keys[i] = read_keys(key_block, key_cell(warp) % BLOCK, key_dimension(i));
#pragma unroll
    for (int i = 0; i < sixteenths * PAGE_STEPS; i++) {
      const int sixteenth = min(warp * sixteenths + i / PAGE_STEPS, HEAD_DIM / 16 - 1), step = i % PAGE_STEPS;
      values[i / PAGE_STEPS][step] =
          read_values(values_in(blocks.at(args, value_block(step)), kv_head), value_dimension(sixteenth));
    }
    if (number + gridDim.x < pages.count) {
      blocks = {args, *batch, index, row, int(pages.first_page + number + gridDim.x)};
      prefetch_page(args, blocks, kv_head);
    }

    float product[4] = {};
#pragma unroll
    for (int i = 0; i < HEAD_STEPS; i++) QueryFragments(queries[i]).add_scores(keys[i], product);
#pragma unroll
    for (int side = 0; side < SIDES; side++) {
      Visible::of(pages.last, pages.first_page + number).hide_others(warp, product + 2 * side);
      float2* pairs = reinterpret_cast<float2*>(&exchange[turn][side][warp / 2][lane_index()]);
      pairs[warp % 2] = {product[2 * side], product[2 * side + 1]};
    }
    __syncthreads();
    if (warp * sixteenths >= HEAD_DIM / 16) continue;

    PageWeights weights = {};
#pragma unroll
    for (int side = 0; side < SIDES; side++) {
      float scores[PAGE_PRODUCTS][4];
#pragma unroll
      for (int step = 0; step < PAGE_STEPS; step++) {
        const float4 four = exchange[turn][side][step][lane_index()];
        scores[2 * step][2 * side] = four.x, scores[2 * step][2 * side + 1] = four.y;
        scores[2 * step + 1][2 * side] = four.z, scores[2 * step + 1][2 * side + 1] = four.w;
      }
      weights.weigh(side, scores);
    }
    float* partials =
        args.partials + ((i64(number) * gridDim.z + blockIdx.z) * args.heads + kv_head * GROUP) * PARTIAL;
#pragma unroll
    for (int i = 0; i < sixteenths; i++) {
      const int dimension = 16 * (warp * sixteenths + i) + 4 * (lane_index() % 4);
      float4 out[2];
      weights.apply(values[i], out);
#pragma unroll
      for (int side = 0; side < SIDES; side++) {
        const int query = lane_index() / 4 + 8 * side;
        if (query < GROUP && dimension < HEAD_DIM)
          __stcg(reinterpret_cast<float4*>(partials + query * PARTIAL + dimension), out[side]);
      }
    }
#pragma unroll
    for (int side = 0; side < SIDES; side++) {
      const int query = lane_index() / 4 + 8 * side;
      if (query < GROUP && warp == 0 && lane_index() % 4 == 0)
        weights.softmax[side].store(partials + query * PARTIAL + HEAD_DIM);
    }
  }
}

// Grid: [heads][rows from first_row][HEAD_DIM / 32].
KERNEL(32) attention_fold(const AttentionArgs args, const Batch* batch, int first_row) {
  const int index = first_row + blockIdx.y, head = blockIdx.x, rows = batch->rows;
  const int count = RowPages(args, batch->row[index]).count;
  if (args.sinks) prefetch(args.sinks + head, 4);
  await_previous_kernel();
  if (index >= rows) return;
  const float* partials = args.partials + (blockIdx.y * KV_HEADS * GROUP + head) * PARTIAL;
  const u32 page_floats = gridDim.y * KV_HEADS * GROUP * PARTIAL;
  const float value = fold_partials([&](u32 page) { return partials + u64(page) * page_floats; }, count,
                                    HEAD_DIM, 32 * blockIdx.z + lane_index(), args.sinks, head);
  store_lanes(value, (i64(index) * args.heads + head) * HEAD_DIM + 32 * blockIdx.z, args.values, args.blocks);
}
