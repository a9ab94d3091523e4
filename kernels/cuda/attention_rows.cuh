// Attention for prompts. A warp keeps the sums of one or two tiles of 16 queries in registers. If a head is
// too wide for that, SLICES is 2: a pair of warps has the same tile, and each takes half of every stage's
// values. SLICES, ROW_TILES and ROW_WARPS are set at compile time.
#pragma once

#include "kernels/cuda/kv_append.cuh"
#include "kernels/cuda/kv_window.cuh"
#include "kernels/cuda/page_stages.cuh"

// Fills the cache, and leaves each query in fp16 at the start of its place.
// Grid: [rows][heads + kv_heads, a warp each].
KERNEL(128) attention_prepare(const AttentionArgs args, const Batch* batch) {
  const int head = 4 * blockIdx.y + warp_index(), kv_head = head - args.heads;
  const i64 index = blockIdx.x;
  await_previous_kernel();
  if (kv_head >= KV_HEADS || index >= batch->rows) return;
  if (kv_head >= 0) {
    const Row row = batch->row[index];
    u8* block = own_block(args, *batch, index, row);
    append_cell(args, index, kv_head, block, row.position % BLOCK);
    if (WINDOW) clear_later_values(args, *batch, index, row, kv_head);
    return;
  }
  NewQuery query(args, index, head);
  query.norm_and_rotate(args.epsilon);
  u16* halves = reinterpret_cast<u16*>(args.queries + (index * args.heads + head) * HEAD_DIM);
#pragma unroll
  for (int step = 0; step < HEAD_STEPS; step++) halves[32 * step + lane_index()] = query.half(args, step);
}

// The queries of one KV head are numbered row * GROUP + the head's place in the group.
INLINE int head_of(u32 query, int kv_head) { return kv_head * GROUP + query % GROUP; }
INLINE i64 start_of(u32 query, int kv_head) {
  return (i64(query / GROUP) * (KV_HEADS * GROUP) + head_of(query, kv_head)) * HEAD_DIM;
}

// Whether a row reads other blocks than all of its sequence's.
INLINE bool has_own_list(const Row& row) { return BUDGET && last_cell(row.position, BUDGET) != row.position; }

// One warp's queries, from `first` up to `end`. The last one fills the rest of the tiles.
template <int Tiles, class Pages>
struct QueryTiles {
  static constexpr int SIXTEENTHS = STAGE_DIMS / 16 / SLICES;  // of a stage's values, for a warp
  static constexpr bool SHARES_SCORES = Pages::IS_SHARED && SLICES > 1;
  using Groups = QueryGroup[Tiles][HEAD_STEPS];

  Groups& queries;
  int first, end, kv_head;
  Softmax softmax[Tiles][2];
  float4 totals[Tiles][KEY_STAGES * SIXTEENTHS][2] = {};

  static INLINE int slice() { return warp_index() % SLICES; }
  INLINE int number(int tile, int side) const { return first + 16 * tile + 8 * side + lane_index() / 4; }
  INLINE int query(int tile, int side) const { return min(number(tile, side), end - 1); }

  INLINE QueryTiles(const AttentionArgs& args, int first, int end, int kv_head)
      : queries(reinterpret_cast<Groups*>(shared_memory)[warp_index() / (SHARES_SCORES ? SLICES : 1)]),
        first(first),
        end(end),
        kv_head(kv_head) {
#pragma unroll
    for (int i = 0; i < Tiles * HEAD_STEPS; i++) {
      if (SHARES_SCORES && i % SLICES != slice()) continue;
      const auto eight = [&](int side) {
        const u16* halves =
            reinterpret_cast<u16*>(args.queries + start_of(query(i / HEAD_STEPS, side), kv_head));
        return *reinterpret_cast<const uint4*>(halves + key_dimension(i % HEAD_STEPS));
      };
      queries[i / HEAD_STEPS][i % HEAD_STEPS].set(eight(0), eight(1));
    }
  }

  // Adds a sequence's pages. The queries of other sequences see none of them, and so stay as they are.
  INLINE void attend(const SequencePages& sequence, int first_page, Pages pages) {
    int lasts[Tiles][2];
#pragma unroll
    for (int i = 0; i < 2 * Tiles; i++) {
      const Row row = sequence.batch.row[query(i / 2, i % 2) / GROUP];
      lasts[i / 2][i % 2] = row.slot == sequence.row.slot ? last_cell(row.position, BUDGET) : -1;
    }
    pages.start(sequence, first_page);
#pragma unroll 1
    for (int page = first_page; page <= sequence.last_page; page++) {
      float scores[Tiles][PAGE_PRODUCTS][4];
      score(sequence, page, pages, scores);
      bool sees_all = true;
#pragma unroll
      for (int i = 0; i < 2 * Tiles; i++) sees_all &= Visible::of(lasts[i / 2][i % 2], page).all();
      if (!__all_sync(WHOLE_WARP, sees_all)) {
#pragma unroll
        for (int i = 0; i < 2 * Tiles * PAGE_PRODUCTS; i++) {
          const int side = i % 2, tile = i / 2 % Tiles, product = i / (2 * Tiles);
          Visible::of(lasts[tile][side], page).hide_others(product, scores[tile][product] + 2 * side);
        }
      }
      PageWeights weights[Tiles];
#pragma unroll
      for (int i = 0; i < 2 * Tiles; i++) weights[i / 2].weigh(i % 2, scores[i / 2]);
      catch_up(weights);
      add_values(sequence, page, pages, weights);
    }
  }

  INLINE void score(const SequencePages& sequence, int page, Pages& pages,
                    float (&scores)[Tiles][PAGE_PRODUCTS][4]) {
    constexpr int products = SHARES_SCORES ? PAGE_PRODUCTS / SLICES : PAGE_PRODUCTS, groups = STAGE_DIMS / 32;
    const int first_product = SHARES_SCORES ? slice() * products : 0;
    float own[Tiles][products][4] = {};
#pragma unroll
    for (int group = 0; group < HEAD_STEPS; group++) {
      if (group % groups == 0) pages.enter(sequence, page, group / groups);
      QueryFragments fragments[Tiles];
#pragma unroll
      for (int tile = 0; tile < Tiles; tile++) fragments[tile] = queries[tile][group];
#pragma unroll
      for (int product = 0; product < products; product++) {
        const uint4 keys = pages.keys(group / groups, first_product + product, group % groups);
#pragma unroll
        for (int tile = 0; tile < Tiles; tile++) fragments[tile].add_scores(keys, own[tile][product]);
      }
    }
    if constexpr (SHARES_SCORES) {  // through the buffer of the last keys
      float* pair =
          reinterpret_cast<float*>(pages.buffer(KEY_STAGES - 1)) + warp_index() / SLICES * 16 * PAGE;
      const auto place = [&](int product) { return pair + 4 * (32 * product + lane_index()); };
      __syncthreads();
#pragma unroll
      for (int i = 0; i < products; i++)
        store4(place(first_product + i), {own[0][i][0], own[0][i][1], own[0][i][2], own[0][i][3]});
      __syncthreads();
#pragma unroll
      for (int i = 0; i < PAGE_PRODUCTS; i++) {
        const float4 four = load4(place(i));
        scores[0][i][0] = four.x, scores[0][i][1] = four.y, scores[0][i][2] = four.z,
        scores[0][i][3] = four.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < Tiles * products * 4; i++)
        scores[i / 4 / products][i / 4 % products][i % 4] = own[i / 4 / products][i / 4 % products][i % 4];
    }
  }

  // Raises the sums' peaks if one lags behind the page's, which is rare after the first page.
  INLINE void catch_up(const PageWeights (&weights)[Tiles]) {
    bool lags = false;
#pragma unroll
    for (int i = 0; i < 2 * Tiles; i++)
      lags |= softmax[i / 2][i % 2].lags(weights[i / 2].softmax[i % 2].peak);
    if (!__any_sync(WHOLE_WARP, lags)) return;
#pragma unroll
    for (int i = 0; i < 2 * Tiles; i++) {
      const float factor = softmax[i / 2][i % 2].raise(weights[i / 2].softmax[i % 2].peak);
#pragma unroll
      for (auto& sides : totals[i / 2]) {
        float4& total = sides[i % 2];
        total = {total.x * factor, total.y * factor, total.z * factor, total.w * factor};
      }
    }
  }

  INLINE void add_values(const SequencePages& sequence, int page, Pages& pages,
                         const PageWeights (&weights)[Tiles]) {
    float factors[Tiles][2];
#pragma unroll
    for (int i = 0; i < 2 * Tiles; i++)
      factors[i / 2][i % 2] = softmax[i / 2][i % 2].add(weights[i / 2].softmax[i % 2]);
#pragma unroll
    for (int i = 0; i < KEY_STAGES * SIXTEENTHS; i++) {
      const int stage = KEY_STAGES + i / SIXTEENTHS;
      if (i % SIXTEENTHS == 0) pages.enter(sequence, page, stage);
      uint4 values[PAGE_STEPS];
#pragma unroll
      for (int step = 0; step < PAGE_STEPS; step++)
        values[step] = pages.values(stage, step, slice() * SIXTEENTHS + i % SIXTEENTHS);
#pragma unroll
      for (int tile = 0; tile < Tiles; tile++) {
        float4 out[2];
        weights[tile].apply(values, out);
#pragma unroll
        for (int side = 0; side < 2; side++)
          totals[tile][i][side] = fused(out[side], factors[tile][side], totals[tile][i][side]);
      }
    }
  }

  INLINE void store(const AttentionArgs& args) {
#pragma unroll
    for (int i = 0; i < 2 * Tiles; i++) {
      const int tile = i / 2, side = i % 2;
      const float factor = softmax[tile][side].finish(args.sinks, head_of(query(tile, side), kv_head));
      float* out = args.values + start_of(query(tile, side), kv_head) + 4 * (lane_index() % 4);
#pragma unroll
      for (int j = 0; j < KEY_STAGES * SIXTEENTHS; j++) {
        const float4 total = totals[tile][j][side];
        if (number(tile, side) >= end) continue;
        store4(out + j / SIXTEENTHS * STAGE_DIMS + 16 * (slice() * SIXTEENTHS + j % SIXTEENTHS),
               {normalized(total.x, factor), normalized(total.y, factor), normalized(total.z, factor),
                normalized(total.w, factor)});
      }
    }
    __syncthreads();
    quantize_stored(
        args.values, args.blocks, max(min(end - first, 16 * Tiles), 0) * HEAD_STEPS, slice(), SLICES,
        [&](u32 block) { return start_of(first + block / HEAD_STEPS, kv_head) / 32 + block % HEAD_STEPS; });
  }
};

// All of a block's queries share each page. Grid: [blocks of queries, the last first][kv_heads], as one.
template <int Tiles, int Warps>
INLINE void attend_together(const AttentionArgs& args, const Batch& batch) {
  using Own = QueryTiles<Tiles, SharedPages<Warps>>;
  constexpr int count = Warps / SLICES * 16 * Tiles;
  await_previous_kernel();
  const int number = gridDim.x - 1 - blockIdx.x, first = number / KV_HEADS * count,
            kv_head = number % KV_HEADS;
  const int end = min(first + count, batch.rows * GROUP), first_row = first / GROUP,
            last_row = (end - 1) / GROUP;
  if (first >= end) return;
  // A sequence's rows with lists of their own come last. attention_lists writes them again.
  if (batch.row[first_row].slot == batch.row[last_row].slot && has_own_list(batch.row[first_row])) return;
  Own tiles(args, first + warp_index() / SLICES * 16 * Tiles, end, kv_head);
#pragma unroll 1
  for (int start = first_row, next; start <= last_row; start = next) {
    const Row row = batch.row[start];
    const auto goes_on = [&](int index) {
      return index <= last_row && batch.row[index].slot == row.slot && !has_own_list(batch.row[index]);
    };
    next = start + 1;
    if (has_own_list(row)) continue;
    for (int run = 32; run == 32; next += run)
      run = __popc(__ballot_sync(WHOLE_WARP, goes_on(next + lane_index())));
    const Row last = batch.row[next - 1];
    tiles.attend({args, batch, next - 1, kv_head, last.position / PAGE, last},
                 first_cell(row.position, WINDOW) / PAGE,
                 {shared_memory + Warps / SLICES * sizeof(typename Own::Groups) / 16});
  }
  tiles.store(args);
}

KERNEL(32 * ROW_WARPS) attention_rows(const AttentionArgs args, const Batch* batch) {
  attend_together<ROW_TILES, ROW_WARPS>(args, *batch);
}

// For a batch that would leave processors idle otherwise.
KERNEL(32 * FEW_ROWS_WARPS) attention_few_rows(const AttentionArgs args, const Batch* batch) {
  attend_together<1, FEW_ROWS_WARPS>(args, *batch);
}

#if BUDGET
// A tile is one row. Grid: [blocks of rows][kv_heads].
KERNEL(32 * FEW_ROWS_WARPS) attention_lists(const AttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  const int number = (blockIdx.x * FEW_ROWS_WARPS + warp_index()) / SLICES,
            index = min(number, batch->rows - 1);
  const Row row = batch->row[index];
  const bool works = index == number && has_own_list(row);
  if (!__syncthreads_or(works)) return;
  QueryTiles<1, OwnPages> tile(args, (index + !works) * GROUP, (index + 1) * GROUP, blockIdx.y);
  if (works)
    tile.attend({args, *batch, index, int(blockIdx.y), last_cell(row.position, BUDGET) / PAGE, row}, 0, {});
  tile.store(args);
}
#endif
