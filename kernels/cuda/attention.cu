// Attention over paged K and V, on the tensor cores. HEAD_DIM, GROUP (query heads per KV head) and VALUE_DIMS
// (the part of a head's values that a warp has registers for) are set at compile time. Each page gives a
// partial result, and those are folded in ascending order: in registers for prompts, through memory for
// decode, with the same bits.
#include "kernels/cuda/attention_rows.cuh"
#include "kernels/cuda/kv_resident.cuh"
#include "kernels/cuda/kv_window.cuh"

constexpr int PARTIAL = HEAD_DIM + PARTIAL_TAIL;

// Norms and rotates queries and keys, and fills the cache. Grid: [rows][heads + kv_heads, a warp each].
KERNEL(128) attention_prepare(const AttentionArgs args, const Batch* batch) {
  constexpr int steps = HEAD_DIM / 32;
  __shared__ float shared[4][HEAD_DIM];
  const int number = 4 * blockIdx.y + warp_index(), kv_head = number - args.heads;
  const i64 index = blockIdx.x;
  const bool is_query = kv_head < 0;
  await_previous_kernel();
  if (kv_head >= KV_HEADS) return;

  const Row row = batch->row[index];
  const i64 start = (is_query ? index * args.heads + number : index * KV_HEADS + kv_head) * HEAD_DIM;
  Head<HEAD_DIM> head((is_query ? args.queries : args.keys) + start,
                      is_query ? args.query_gain : args.key_gain);
  float values[steps];
#pragma unroll
  for (int step = 0; step < steps; step++)
    values[step] = is_query ? 0.0f : args.new_values[start + 32 * step + lane_index()];
  if (index >= batch->rows) return;
  u8* block = RESIDENT ? block_on_device(args, block_of(args, row.slot, row.position))
                       : find_page(args, *batch, index, row, row.position / PAGE) +
                             row.position % PAGE / BLOCK * BLOCK_BYTES;
  head.rotate(args.rope, index, args.epsilon, shared[warp_index()]);
  if (args.norm_values) {
    float squares = 0;
#pragma unroll
    for (int step = 0; step < steps; step++) squares = fused(values[step], values[step], squares);
    const float factor = rsqrtf(warp_sum(squares) * (1.0f / HEAD_DIM) + args.epsilon);
#pragma unroll
    for (int step = 0; step < steps; step++) values[step] *= factor;
  }

  // V stays finite, since hidden cells are multiplied by 0. A bad value spoils its key instead.
  bool spoiled = false;
#pragma unroll
  for (int step = 0; step < steps; step++) spoiled |= !(fabsf(values[step]) < 65000.0f);
  spoiled = __any_sync(WHOLE_WARP, spoiled);
  const int cell = row.position % BLOCK;
#pragma unroll
  for (int step = 0; step < steps; step++) {
    const int i = 32 * step + lane_index();
    if (is_query) {
      args.queries[start + i] = head.numbers[step];
    } else {
      const float key = spoiled ? from_bits(0x7FFFFFFFu) : head.numbers[step];
      write_number<INT8>(keys_in(block, kv_head), cell, i, cell * HEAD_DIM + i, key);
      write_number<INT8>(values_in(block, kv_head), cell, i, i * BLOCK + cell, spoiled ? 0.0f : values[step]);
    }
  }
  if (!is_query) clear_later_values(args, *batch, index, row, kv_head);
}

// Decode, for up to SMALL_BATCH_ROWS rows from first_row on. Grid: [pages, strided][kv_heads][rows], a warp
// each.
KERNEL(32) attention_pages(const AttentionArgs args, const Batch* batch, int first_row) {
  __shared__ Queries::Fragments shared;
  await_previous_kernel();
  const int index = first_row + blockIdx.z;
  const Row row = batch->row[index];
  const int last = last_cell(row.position, BUDGET), first_page = first_cell(last, args.window.size) / PAGE;
  if ((index >= batch->rows) | (first_page + blockIdx.x > last / PAGE)) return;
  const Queries queries(args, index, index + 1, blockIdx.y, shared);
  for (int number = first_page + blockIdx.x; number <= last / PAGE; number += gridDim.x) {
    const PageCache page = page_of(args, *batch, index, row, number, blockIdx.y);
    page.ask_for_all();
    const Visible cells = Visible::of(last, args.window.size, number), visible[2] = {cells, cells};
    const PageWeights weights(queries, page, visible, args.scale);
    const i64 first_query = (i64(number - first_page) * gridDim.z - first_row) * args.heads;
#pragma unroll 1
    for (int first_dim = 0; first_dim < HEAD_DIM; first_dim += VALUE_DIMS) {
      float4 out[VALUE_DIMS / 16][2];
#pragma unroll
      for (int i = 0; i < VALUE_DIMS / 16; i++) weights.apply(page, first_dim / 16 + i, out[i]);
#pragma unroll
      for (int side = 0; side < 2; side++) {
        if (queries.index[side] < 0) continue;
        float* partial = args.partials + (first_query + queries.index[side]) * PARTIAL;
#pragma unroll
        for (int i = 0; i < VALUE_DIMS / 16; i++)
          store4(partial + first_dim + 16 * i + 4 * (lane_index() % 4), out[i][side]);
        *reinterpret_cast<float2*>(partial + HEAD_DIM) = {weights.peak[side], weights.sum[side]};
      }
    }
  }
}

constexpr int FOLD_PAGES = 256;

// Decode. A thread works out the factors of one page, which leaves two operations a page in sequence. Those
// fall to the first warp, a dimension a lane. Grid: [heads][rows][HEAD_DIM / 32].
KERNEL(FOLD_PAGES) attention_fold(const AttentionArgs args, const Batch* batch, int first_row) {
  __shared__ float4 values[FOLD_PAGES][8], factors[FOLD_PAGES];  // keep, add, the page's sum
  __shared__ float warp_peaks[FOLD_PAGES / 32];
  await_previous_kernel();
  const int row = first_row + blockIdx.y, last = last_cell(batch->row[row].position, BUDGET);
  const int pages = last / PAGE + 1 - first_cell(last, args.window.size) / PAGE;
  if (row >= batch->rows) return;
  const i64 index = row * args.heads + blockIdx.x;
  const float* partials = args.partials + (index - first_row * args.heads) * PARTIAL;
  const int page_floats = gridDim.y * args.heads * PARTIAL;
  Fold fold;
  float total = 0;
  for (int first = 0; first < pages; first += FOLD_PAGES, partials += i64(FOLD_PAGES) * page_floats) {
    const int count = min(FOLD_PAGES, pages - first);
    const float2 tail = *reinterpret_cast<const float2*>(
        partials + min(int(threadIdx.x), count - 1) * page_floats + HEAD_DIM);
    for (int piece = threadIdx.x; piece < 8 * count; piece += FOLD_PAGES) {
      const float* source = partials + piece / 8 * page_floats + 32 * blockIdx.z + 4 * (piece % 8);
      start_copy(reinterpret_cast<u8*>(values[piece / 8] + piece % 8), reinterpret_cast<const u8*>(source));
    }
    float peak = tail.x;
    for (int distance = 1; distance < 32; distance *= 2) {
      peak = fmaxf(peak, __shfl_sync(WHOLE_WARP, peak, max(lane_index() - distance, 0)));
    }
    if (lane_index() == 31) warp_peaks[warp_index()] = peak;
    peak = __shfl_sync(WHOLE_WARP, peak, max(lane_index() - 1, 0));
    __syncthreads();
    Fold own = {lane_index() ? fmaxf(peak, fold.peak) : fold.peak};
#pragma unroll
    for (int warp = 0; warp < FOLD_PAGES / 32; warp++) {
      own.peak = warp < warp_index() ? fmaxf(own.peak, warp_peaks[warp]) : own.peak;
      fold.peak = fmaxf(fold.peak, warp_peaks[warp]);
    }
    own.next(tail.x, tail.y);
    factors[threadIdx.x] = {own.keep, own.add, tail.y, 0};
    finish_copies();
    __syncthreads();
#pragma unroll 8
    for (int page = 0; page < (warp_index() ? 0 : count); page++) {
      fold.keep = factors[page].x;
      fold.add = factors[page].y;
      fold.sum = fold.merge(fold.sum, factors[page].z);
      total = fold.merge(total, reinterpret_cast<const float*>(values[page])[lane_index()]);
    }
    __syncthreads();
  }
  if (warp_index() > 0) return;
  if (args.sinks) {
    fold.next(args.sinks[blockIdx.x], 1.0f);
    total = fold.merge(total, 0.0f);
  }
  total /= fold.sum;
  const auto neighbour = [&](int i) { return __shfl_sync(WHOLE_WARP, total, 4 * (lane_index() % 8) + i); };
  const float4 quarter = {neighbour(0), neighbour(1), neighbour(2), neighbour(3)};
  if (lane_index() < 8)
    store_both(quarter, index * HEAD_DIM + 32 * blockIdx.z + 4 * lane_index(), args.values, args.blocks);
}
