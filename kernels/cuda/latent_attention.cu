// Latent attention. The splits' partial results are folded in ascending order: in registers for prompts,
// through memory for decode, with the same bits.
#include "kernels/cuda/latent_tile.cuh"
#include "kernels/cuda/resident.cuh"

constexpr int PARTIAL = RANK + PARTIAL_TAIL;

// A warp writes Dims numbers of a row's cell, from dimension `first` on.
template <int Dims>
INLINE void write_cell(const LatentAttentionArgs& args, const Row& row, int first, const Head<Dims>& part) {
  const auto [block, cell] = cell_at(args, row);
#pragma unroll
  for (int step = 0; step < Dims / 32; step++) {
    const int i = first + 32 * step + lane_index();
    write_number<INT8>(block, cell, i, cell * WIDTH + i, part.numbers[step]);
  }
}

// Norms the latent, rotates, and fills the cache. Grid: [rows][the latent, the key, each head: a warp each].
KERNEL(128) latent_prepare(const LatentAttentionArgs args, const Batch* batch) {
  __shared__ float shared[4][RANK + ROPE_DIMS];
  const int head = 4 * blockIdx.y + warp_index() - 2;
  const i64 index = blockIdx.x;
  await_previous_kernel();
  if (index >= batch->rows || head >= args.heads) return;
  const Row row = batch->row[index];
  if (head == -2) {
    Head<RANK> latent(args.latents + index * RANK, args.latent_gain);
    latent.rotate(Rope{}, index, args.epsilon, shared[warp_index()]);
    return write_cell(args, row, 0, latent);
  }
#if ROPE_DIMS
  float* query = args.rotated_queries + (index * args.heads + head) * ROPE_DIMS;
  Head<ROPE_DIMS> part(head < 0 ? args.rotated_keys + index * ROPE_DIMS : query, nullptr);
  part.rotate(args.rope, index, args.epsilon, shared[warp_index()]);
  if (head < 0) return write_cell(args, row, RANK, part);
#pragma unroll
  for (int step = 0; step < ROPE_DIMS / 32; step++) query[32 * step + lane_index()] = part.numbers[step];
#endif
}

// With pages in RAM, new cells are written there, so the device's copies of their blocks are out of date.
// Grid: [rows, a thread each].
KERNEL(128) forget_blocks(const LatentAttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= batch->rows) return;
  args.resident
      .tags[args.resident.line_of(block_of(args, batch->row[index].slot, batch->row[index].position))] = 0;
}

KERNEL(32) bring_blocks(const LatentAttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  bring_listed_blocks(args, batch, args.budget, args.block_bytes);
}

// Decode, for up to SMALL_BATCH_ROWS rows from first_row on. Grid: [splits, strided][tiles of heads][rows].
KERNEL(LATENT_THREADS) latent_splits(const LatentAttentionArgs args, const Batch* batch, int first_row) {
  await_previous_kernel();
  const int index = first_row + blockIdx.z, first_head = blockIdx.y * LATENT_QUERIES;
  const Row row = batch->row[index];
  if ((index >= batch->rows) | (blockIdx.x > last_split(args, row))) return;
  const int count = min(LATENT_QUERIES, args.heads - first_head);
  LatentTile tile(args, *batch, i64(index) * args.heads + first_head, count);
  for (int split = blockIdx.x; split <= last_split(args, row); split += gridDim.x) {
    const int last = last_number(args, row);
    tile.attend(index, row.slot, split, last, last);
    float* partials =
        args.partials + ((i64(split) * gridDim.z + blockIdx.z) * args.heads + first_head) * PARTIAL;
    LatentSums::each([&](int query, int dimension, auto pair) {
      const float* own = pair(tile.sums);
      if (query < count)
        *reinterpret_cast<float2*>(partials + query * PARTIAL + dimension) = {own[0], own[1]};
    });
    if (threadIdx.x % 8 == 0 && tile.softmax_query() < count)
      *reinterpret_cast<float2*>(partials + tile.softmax_query() * PARTIAL + RANK) = {tile.peak, tile.total};
  }
}

// Decode. Grid: [heads][rows][dimensions, four a thread].
KERNEL(32) latent_fold(const LatentAttentionArgs args, const Batch* batch, int first_row) {
  constexpr int in_flight = 16;
  await_previous_kernel();
  const int index = first_row + blockIdx.y, dimension = 4 * (32 * blockIdx.z + threadIdx.x);
  if (index >= batch->rows || dimension >= RANK) return;
  const int last = last_split(args, batch->row[index]);
  const float* partials = args.partials + (blockIdx.y * args.heads + blockIdx.x) * PARTIAL;
  Fold fold;
  float4 total = {};
  for (int first = 0; first <= last; first += in_flight) {
    float4 values[in_flight];
    float2 tails[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      const float* partial = partials + i64(min(first + i, last)) * gridDim.y * args.heads * PARTIAL;
      values[i] = load4(partial + dimension);
      tails[i] = *reinterpret_cast<const float2*>(partial + RANK);
    }
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      if (first + i > last) continue;
      fold.next(tails[i].x, tails[i].y);
      total = fold.merge(total, values[i]);
    }
  }
  if (args.sinks) {
    fold.next(args.sinks[blockIdx.x], 1.0f);
    total = fold.merge(total, float4{});
  }
  total = {total.x / fold.sum, total.y / fold.sum, total.z / fold.sum, total.w / fold.sum};
  store_both(total, (i64(index) * args.heads + blockIdx.x) * RANK + dimension, args.values, args.blocks);
}

// Prompts. A tile's queries may span several rows, unless each row has its own list of cells.
// Grid: [tiles, the longest first].
KERNEL(LATENT_THREADS) latent_rows(const LatentAttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  const int number = gridDim.x - 1 - blockIdx.x, row_tiles = divide_up(args.heads, LATENT_QUERIES);
  const bool has_own_list = WINDOWED || args.budget;
  const int first_query = has_own_list ? number / row_tiles * args.heads + number % row_tiles * LATENT_QUERIES
                                       : number * LATENT_QUERIES;
  const int end_row = has_own_list ? min(number / row_tiles + 1, batch->rows) : batch->rows;
  const int count = min(LATENT_QUERIES, end_row * args.heads - first_query);
  if (count <= 0) return;
  LatentTile tile(args, *batch, first_query, count);
  LatentMemory& memory = tile.memory;
  const int own_query = tile.softmax_query(), last_row = (first_query + count - 1) / args.heads;
  const Row own = batch->row[(first_query + min(own_query, count - 1)) / args.heads];
  const bool speaks = threadIdx.x % 8 == 0;  // for its query

  Fold fold;
  LatentSums totals = {};
  for (int row = first_query / args.heads; row <= last_row;
       row++) {  // a pass for each sequence, at its last row
    const Row last = batch->row[row];
    if (row < last_row && batch->row[row + 1].slot == last.slot) continue;
    const int own_last = own.slot == last.slot ? last_number(args, own) : -1;
#pragma unroll 1
    for (int split = 0; split <= last_split(args, last); split++) {
      tile.attend(row, last.slot, split, last_number(args, last), own_last);
      const bool has_seen = own_last >= split * LATENT_SPLIT;
      if (has_seen) fold.next(tile.peak, tile.total);
      if (speaks) memory.fold_keeps[own_query] = has_seen ? fold.keep : -1.0f;
      if (speaks) memory.fold_adds[own_query] = fold.add;
      __syncthreads();
      LatentSums::each([&](int query, int, auto pair) {
        const Fold factors = {0, 0, memory.fold_keeps[query], memory.fold_adds[query]};
        if (factors.keep < 0) return;
        pair(totals)[0] = factors.merge(pair(totals)[0], pair(tile.sums)[0]);
        pair(totals)[1] = factors.merge(pair(totals)[1], pair(tile.sums)[1]);
      });
    }
  }

  if (args.sinks) fold.next(args.sinks[(first_query + own_query) % args.heads], 1.0f);
  __syncthreads();
  if (speaks) memory.fold_keeps[own_query] = args.sinks ? fold.keep : 1.0f;
  if (speaks) memory.keeps[own_query] = fold.sum;
  __syncthreads();
  float* values = args.values + i64(first_query) * RANK;
  LatentSums::each([&](int query, int dimension, auto pair) {
    // Adding 0 turns -0 into 0, as a merge does.
    const auto finished = [&](float total) {
      return (total * memory.fold_keeps[query] + 0.0f) / memory.keeps[query];
    };
    const float2 out = {finished(pair(totals)[0]), finished(pair(totals)[1])};
    if (query < count) *reinterpret_cast<float2*>(values + query * RANK + dimension) = out;
  });
  __syncthreads();
  for (int i = 4 * threadIdx.x; i < count * RANK; i += 4 * LATENT_THREADS)
    quantize_quarters(load4(values + i), args.blocks + (i64(first_query) * RANK + i) / 32);
}
