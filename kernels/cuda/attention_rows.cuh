// Attention for prompts. STAGED is set at compile time: the warps of a block then share each page through
// shared memory, its values arriving while its keys are in use and the next keys while its values are.
#pragma once

#include "kernels/cuda/page_softmax.cuh"

// A warp's 16 queries are so many rows times the group's heads. In sparse attention rows share no list.
constexpr int TILE_POSITIONS = BUDGET ? 1 : 16 / GROUP;

// The padding and the shift give the eight lanes that read together eight banks. attention.py sizes it.
struct PromptMemory {
  static_assert(!STAGED || HEAD_BYTES % 16 == 0);
  static constexpr int ODD_CELL_SHIFT = !INT8 && HEAD_DIM % 64 == 0 ? 32 : 0;
  Queries::Fragments queries[PROMPT_WARPS];
  u8 cells[2][PAGE_BLOCKS][HEAD_BYTES + 16];  // keys, values

  INLINE void ask_for(int part, const u8* page, int kv_head) {
    constexpr int pieces = HEAD_BYTES / 16, threads = 32 * PROMPT_WARPS;
#pragma unroll
    for (int first = 0; first < PAGE_BLOCKS * pieces; first += threads) {
      const int block = (first + threadIdx.x) / pieces, piece = (first + threadIdx.x) % pieces;
      const int shift = part == 0 ? piece / (HEAD_DIM / 8) % 2 * (ODD_CELL_SHIFT / 8) : 0;
      const u8* source = page + block * BLOCK_BYTES + (2 * kv_head + part) * HEAD_BYTES;
      if (block < PAGE_BLOCKS) start_copy(cells[part][block] + 16 * (piece ^ shift), source + 16 * piece);
    }
  }

  static INLINE void await() {
    finish_copies();
    __syncthreads();
  }

  INLINE PageCache page() {
    return {[&](int i) { return HeadCache{cells[0][i], HEAD_DIM}; },
            [&](int i) { return HeadCache{cells[1][i], HEAD_DIM}; }, ODD_CELL_SHIFT};
  }
};

// Grid: [tiles of rows, a warp each, the longest first][kv_heads][HEAD_DIM / VALUE_DIMS].
KERNEL(32 * PROMPT_WARPS) attention_rows(const AttentionArgs args, const Batch* batch) {
  PromptMemory& memory = *reinterpret_cast<PromptMemory*>(shared_memory);
  await_previous_kernel();
  const int block_row = PROMPT_WARPS * (gridDim.x - 1 - blockIdx.x) * TILE_POSITIONS, kv_head = blockIdx.y;
  const int first_row = block_row + warp_index() * TILE_POSITIONS,
            end_row = min(batch->rows, first_row + TILE_POSITIONS);
  const Queries queries(args, first_row, end_row, kv_head, memory.queries[warp_index()]);
  Row own[2];
#pragma unroll
  for (int side = 0; side < 2; side++) {
    own[side] = queries.index[side] < 0 ? Row{0, 0, -1} : batch->row[queries.index[side] / args.heads];
    own[side].position = last_cell(own[side].position, BUDGET);
  }

  Fold folds[2];
  const int first_dim = VALUE_DIMS < HEAD_DIM ? blockIdx.z * VALUE_DIMS : 0;
  float4 totals[VALUE_DIMS / 16][2] = {};
  const int end = STAGED ? min(batch->rows, block_row + PROMPT_WARPS * TILE_POSITIONS) : end_row;
  // Each sequence among these rows gets a pass over its pages. Its rows run from `start` to `row`.
  for (int start = STAGED ? block_row : first_row, row = start; row < end; row++) {
    const Row last = batch->row[row];
    if (row + 1 < end && batch->row[row + 1].slot == last.slot) continue;
    const int first_page = first_cell(last.position - (row - start), args.window.size) / PAGE;
    const int last_page = last_cell(last.position, BUDGET) / PAGE;
    start = row + 1;
    const u8* source = STAGED ? find_page(args, *batch, row, last, first_page) : nullptr;
    if (STAGED) memory.ask_for(0, source, kv_head);
    for (int number = first_page; number <= last_page; number++) {
      if (STAGED) {
        memory.await();
        memory.ask_for(1, source, kv_head);
        source = find_page(args, *batch, row, last, min(number + 1, last_page));
      }
      const PageCache page = STAGED ? memory.page() : page_of(args, *batch, row, last, number, kv_head);
      const auto cells_of = [&](const Row& query) {
        return Visible::of(query.slot == last.slot ? query.position : -1, args.window.size, number);
      };
      const Visible visible[2] = {cells_of(own[0]), cells_of(own[1])};
      const PageWeights weights(queries, page, visible, args.scale);
#pragma unroll
      for (int side = 0; side < 2; side++) {
        if (visible[side].any()) folds[side].next(weights.peak[side], weights.sum[side]);
      }
      if (STAGED) {
        memory.await();
        if (number < last_page) memory.ask_for(0, source, kv_head);
      }
#pragma unroll
      for (int i = 0; i < VALUE_DIMS / 16; i++) {
        float4 out[2];
        weights.apply(page, first_dim / 16 + i, out);
#pragma unroll
        for (int side = 0; side < 2; side++) {
          if (visible[side].any()) totals[i][side] = folds[side].merge(totals[i][side], out[side]);
        }
      }
    }
  }

#pragma unroll
  for (int side = 0; side < 2; side++) {
    if (queries.index[side] < 0) continue;
    if (args.sinks) folds[side].next(args.sinks[queries.index[side] % args.heads], 1.0f);
    float* out = args.values + queries.index[side] * HEAD_DIM + first_dim + 4 * (lane_index() % 4);
#pragma unroll
    for (int i = 0; i < VALUE_DIMS / 16; i++) {
      const float4 total = args.sinks ? folds[side].merge(totals[i][side], float4{}) : totals[i][side];
      const float sum = folds[side].sum;
      store4(out + 16 * i, {total.x / sum, total.y / sum, total.z / sum, total.w / sum});
    }
  }
  __syncwarp();
  for (int row = first_row; row < end_row; row++) {
    const i64 start = (i64(row) * args.heads + kv_head * GROUP) * HEAD_DIM + first_dim;
    for (int i = 4 * lane_index(); i < GROUP * VALUE_DIMS; i += 128) {
      const i64 at = start + i / VALUE_DIMS * HEAD_DIM + i % VALUE_DIMS;
      quantize_quarters(load4(args.values + at), args.blocks + at / 32);
    }
  }
}
