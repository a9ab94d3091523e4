// Attention over paged K and V, on the tensor cores. HEAD_DIM and GROUP (query heads per KV head) are set at
// compile time. Each page gives a partial result, and those are summed in ascending order: in registers for
// prompts, and through memory for decode, whose kernels are here.
#include "kernels/cuda/attention_rows.cuh"
#include "kernels/cuda/kv_resident.cuh"
#include "kernels/cuda/kv_window.cuh"

constexpr int PARTIAL = HEAD_DIM + PARTIAL_TAIL;
constexpr int SIDES = (GROUP + 7) / 8;  // that hold one row's queries
static_assert(PAGE_WARPS == PAGE_PRODUCTS);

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

// The cells of this launch that a block's row reads. Cell `back` is that of the row so many before it.
struct NewCells {
  u8* own_target;  // lane `back` has that cell's block
  int position;    // of the block's row
  u32 needed;      // a bit for each

  INLINE NewCells(const AttentionArgs& args, const Batch& batch, int index, const Row& row,
                  const RowPages& pages)
      : position(row.position) {
    const int back = min(lane_index(), blockIdx.z);
    const Row earlier = batch.row[index - back];
    own_target = own_block(args, batch, index - back, earlier);
    // In a list too, an earlier row's cell lies at most `back` before the last.
    const bool is_read =
        (earlier.slot == row.slot) & (pages.takes(pages.last) | pages.takes(pages.last - back));
    needed = __ballot_sync(WHOLE_WARP, is_read & (back == lane_index()));
  }

  INLINE u8* block(int back) const {
    return reinterpret_cast<u8*>(__shfl_sync(WHOLE_WARP, reinterpret_cast<u64>(own_target), back));
  }
  INLINE int place(int back) const { return u32(position - back) % BLOCK; }
};

// A warp's share of a page: the keys of one product, and an eighth of the dimensions of all values.
struct PageShare {
  static constexpr int SIXTEENTHS = (HEAD_DIM / 16 + PAGE_WARPS - 1) / PAGE_WARPS;
  uint4 keys[HEAD_STEPS], values[SIXTEENTHS][PAGE_STEPS];
  u8 *key_block, *value_blocks[PAGE_STEPS];

  static INLINE int own_dimension(int i) {
    return value_dimension(min(warp_index() * SIXTEENTHS + i, HEAD_DIM / 16 - 1));
  }

  INLINE void load(const AttentionArgs& args, const PageBlocks& blocks, int kv_head) {
    const int cell = key_cell(warp_index());
    key_block = blocks.at(args, cell / BLOCK);
#pragma unroll
    for (int step = 0; step < PAGE_STEPS; step++) value_blocks[step] = blocks.at(args, value_block(step));
#pragma unroll
    for (int i = 0; i < HEAD_STEPS; i++)
      keys[i] = read_keys(keys_in(key_block, kv_head), cell % BLOCK, key_dimension(i));
#pragma unroll
    for (int i = 0; i < SIXTEENTHS * PAGE_STEPS; i++) {
      const int sixteenth = i / PAGE_STEPS, step = i % PAGE_STEPS;
      values[sixteenth][step] = read_values(values_in(value_blocks[step], kv_head), own_dimension(sixteenth));
    }
  }

  // For a cell that was appended after the load.
  INLINE void insert(const CellCopy& cell, const u8* block, int place) {
    if ((key_block == block) & (key_cell(warp_index()) % BLOCK == place)) {
#pragma unroll
      for (int i = 0; i < HEAD_STEPS; i++)
        keys[i] = *reinterpret_cast<const uint4*>(cell.key + key_dimension(i));
    }
    constexpr u32 keep = 0x3210;  // these choose bytes, of a pair of cells and of the new number
    const u32 replace = place % 2 ? 0x5410 : 0x3254;
    const u32 low = place < 2 ? replace : keep, high = place < 2 ? keep : replace;
#pragma unroll
    for (int i = 0; i < SIXTEENTHS; i++) {
      const u32 even = *reinterpret_cast<const u32*>(cell.value + own_dimension(i)), odd = even >> 16;
#pragma unroll
      for (int step = 0; step < PAGE_STEPS; step++) {
        uint4& own = values[i][step];
        if (value_blocks[step] != block) continue;
        own = {__byte_perm(own.x, even, low), __byte_perm(own.y, even, high), __byte_perm(own.z, odd, low),
               __byte_perm(own.w, odd, high)};
      }
    }
  }
};

// Half of the warps make the queries, and the others append the new cells.
INLINE void prepare_inputs(const AttentionArgs& args, int index, int kv_head, int warp, const NewCells& cells,
                           QueryGroup (&queries)[HEAD_STEPS], CellCopy* copies) {
  constexpr int half = PAGE_WARPS / 2, turns = (GROUP + half - 1) / half;
  if (warp >= half) {
#pragma unroll 1
    for (int back = warp - half; cells.needed >> back; back += half) {
      if (cells.needed >> back & 1)
        append_cell(args, index - back, kv_head, cells.block(back), cells.place(back), copies + back);
    }
    return;
  }
  u16 halves[turns][HEAD_STEPS];
#pragma unroll
  for (int turn = 0; turn < turns; turn++) {
    NewQuery query(args, index, kv_head * GROUP + min(warp + half * turn, GROUP - 1));
    query.norm_and_rotate(args.epsilon);
#pragma unroll
    for (int step = 0; step < HEAD_STEPS; step++) halves[turn][step] = query.half(args, step);
  }
#pragma unroll
  for (int i = 0; i < turns * HEAD_STEPS; i++)
    queries[i % HEAD_STEPS].at(warp + half * (i / HEAD_STEPS), lane_index()) =
        halves[i / HEAD_STEPS][i % HEAD_STEPS];
}

// For up to SMALL_BATCH_ROWS rows from first_row on. Grid: [pages, strided][kv_heads][rows].
//
// No kernel prepares its inputs. Each block makes its own queries, and appends the new cells that it needs.
// So several blocks may write one cell, with the same bits. The first page is on its way meanwhile.
KERNEL(32 * PAGE_WARPS, HEAD_DIM <= 128 ? 2 : 1)
attention_pages(const AttentionArgs args, const Batch* batch, int first_row) {
  constexpr int sixteenths = PageShare::SIXTEENTHS;
  constexpr bool loads_early = HEAD_DIM <= 256;  // as registers allow
  __shared__ QueryGroup queries[HEAD_STEPS];
  __shared__ CellCopy copies[SMALL_BATCH_ROWS];
  __shared__ float4 exchange[2][SIDES][PAGE_STEPS][32];
  const int index = first_row + blockIdx.z, kv_head = blockIdx.y;
  const int warp = __shfl_sync(WHOLE_WARP, warp_index(), 0);  // so the compiler knows that lanes agree
  const Row row = batch->row[index];
  const RowPages pages(args, row);
  if ((index >= batch->rows) | (blockIdx.x >= pages.count)) {
    if (blockIdx.x == 0) await_previous_kernel();  // or this kernel could end before that one
    return;
  }
  const float* gain = warp % 2 ? args.key_gain : args.query_gain;
  if (gain && lane_index() < HEAD_STEPS) prefetch_line(reinterpret_cast<const u8*>(gain + 32 * lane_index()));
  const bool waits_first = BUDGET || first_row > 0;  // for the list, or for the cells of earlier launches
  const NewCells cells(args, *batch, index, row, pages);
  if (waits_first) await_inputs(pages.count);
  PageBlocks blocks(args, *batch, index, row, pages.first_page + blockIdx.x);

#pragma unroll 1
  for (int number = blockIdx.x, turn = 0; number < pages.count; number += gridDim.x, turn ^= 1) {
    PageShare page;
    if (loads_early) page.load(args, blocks, kv_head);
    // This stands inside the loop so that the loop's addresses are worked out before the wait.
    if (number == blockIdx.x) {
      if (!loads_early) prefetch_page(args, blocks, kv_head);
      if (!waits_first) await_inputs(pages.count);
      prepare_inputs(args, index, kv_head, warp, cells, queries, copies);
      __syncthreads();
#pragma unroll 1
      for (u32 left = loads_early ? cells.needed : 0; left; left &= left - 1) {
        const int back = __ffs(left) - 1;
        page.insert(copies[back], cells.block(back), cells.place(back));
      }
    }
    if (!loads_early) page.load(args, blocks, kv_head);
    if (number + gridDim.x < pages.count) {
      blocks = {args, *batch, index, row, int(pages.first_page + number + gridDim.x)};
      prefetch_page(args, blocks, kv_head);
    }

    float product[4] = {};
#pragma unroll
    for (int i = 0; i < HEAD_STEPS; i++) QueryFragments(queries[i]).add_scores(page.keys[i], product);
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
        args.partials + ((i64(number) * gridDim.z + blockIdx.z) * KV_HEADS + kv_head) * (GROUP * PARTIAL);
#pragma unroll
    for (int i = 0; i < sixteenths; i++) {
      const int dimension = 16 * (warp * sixteenths + i) + 4 * (lane_index() % 4);
      float4 out[2];
      weights.apply(page.values[i], out);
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
  await_partials();
  if (index >= rows) return;
  const float* partials = args.partials + (blockIdx.y * KV_HEADS * GROUP + head) * PARTIAL;
  const u32 page_bytes = 4 * gridDim.y * KV_HEADS * GROUP * PARTIAL;
  const float value = fold_partials({partials, page_bytes, count, HEAD_DIM}, 32 * blockIdx.z + lane_index(),
                                    args.sinks, head);
  store_lanes(value, (i64(index) * KV_HEADS * GROUP + head) * HEAD_DIM + 32 * blockIdx.z, args.values,
              args.blocks);
}
