// Latent attention. The splits' partial results are summed in ascending order: in registers for prompts,
// through memory for decode, with the same bits.
#include "kernels/cuda/latent_tile.cuh"
#include "kernels/cuda/resident.cuh"

constexpr int PARTIAL = RANK + PARTIAL_TAIL;

// Fills the cache, unless another op has. If the pages lie in RAM, the device's copies of the blocks with new
// cells are out of date then. Grid: [rows].
KERNEL(32) latent_prepare(const LatentAttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  if (blockIdx.x >= batch->rows) return;
  const Row row = batch->row[blockIdx.x];
  if (!WINDOWED) append_cell(args, blockIdx.x, cell_at(args, row));
  if (!args.resident.blocks || threadIdx.x) return;
  const int number = block_of(args, row.slot, row.position);
  args.resident.tags[args.resident.line_of(number)] = 0;
  args.resident.tags[args.resident.shared_line(number)] = 0;  // the page may lose its place
}

KERNEL(32) bring_blocks(const LatentAttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  if (args.budget) return bring_listed_blocks(args, batch, args.budget, args.block_bytes);
  bring_all_blocks(args, batch, args.block_bytes);
}

// Decode, for up to SMALL_BATCH_ROWS rows from first_row on. With `appends` it does without latent_prepare,
// as attention_pages does. Grid: [splits, strided][tiles of heads][rows].
KERNEL(LATENT_THREADS)
latent_splits(const LatentAttentionArgs args, const Batch* batch, int first_row, int appends) {
  static_assert(LATENT_THREADS / 32 == SMALL_BATCH_ROWS);
  const int index = first_row + blockIdx.z;
  const int tile_heads = divide_up(HEADS, gridDim.y), first_head = blockIdx.y * tile_heads;
  const int back = warp_index(), earlier = max(index - back, first_row);  // whose cell this warp appends
  const Row row = batch->row[index], earlier_row = batch->row[earlier];
  const int last = last_number(args, row), count = min(tile_heads, HEADS - first_head);
  if ((index >= batch->rows) | (blockIdx.x > split_of(last))) {
    if (blockIdx.x == 0) await_previous_kernel();  // or this kernel could end before that one
    return;
  }
  const auto takes = [&](int number) { return split_of(max(number, 0)) % gridDim.x == blockIdx.x; };
  appends = !WINDOWED && appends && earlier == index - back && earlier_row.slot == row.slot &&
            (takes(last) || takes(last - back));
  const LatentCell target = appends ? cell_at(args, earlier_row) : LatentCell{};
  if (appends) prefetch(args.latent_gain, 4 * RANK, lane_index(), 32);
  if (args.budget) await_inputs(split_of(last) + 1);  // which wrote the list
  CellStream cells = {args, *batch, index, row.slot, last};
  cells.look_up(split_start(blockIdx.x));
  cells.prefetch_known(split_start(blockIdx.x + 1));
  if (!args.budget) await_inputs(split_of(last) + 1);
  if (appends) append_cell(args, earlier, target);
  __syncthreads();
  cells.ask_for(split_start(blockIdx.x));

  LatentTile tile(args, index * HEADS + first_head, count);
  for (int split = blockIdx.x;;) {
    tile.attend(cells, split, false, last);
    float* partials = args.partials + ((i64(split) * gridDim.z + blockIdx.z) * HEADS + first_head) * PARTIAL;
    LatentSums::each([&](int query, int dimension, auto pair) {
      const float* own = pair(tile.sums);
      if (query < count)
        *reinterpret_cast<float2*>(partials + query * PARTIAL + dimension) = {own[0], own[1]};
    });
    if (threadIdx.x % 8 == 0 && tile.softmax_query() < count)
      tile.softmax.store(partials + tile.softmax_query() * PARTIAL + RANK);
    split += gridDim.x;
    if (split > split_of(last)) break;
    cells.look_up(split_start(split));
    __syncthreads();
    cells.ask_for(split_start(split));
  }
}

// With a window the values were rotated along with the keys, so each result is turned back.
INLINE float turned_back(float own, float partner, int dimension, float2 turn) {
  return own * turn.x + (dimension % 2 ? -partner : partner) * turn.y;
}

// Decode. Grid: [heads][rows from first_row][dimensions, a thread each].
KERNEL(128) latent_fold(const LatentAttentionArgs args, const Batch* batch, int first_row) {
  const int index = first_row + blockIdx.y, head = blockIdx.x, dimension = 128 * blockIdx.z + threadIdx.x;
  const int rows = batch->rows, count = split_of(last_number(args, batch->row[index])) + 1;
  if (args.sinks) prefetch(args.sinks + head, 4);
  await_partials();
  if (index >= rows || dimension >= RANK) return;
  const float2 turn = turn_of(args, index, dimension);
  const float* partials = args.partials + (blockIdx.y * HEADS + head) * PARTIAL;
  const u32 split_bytes = 4 * gridDim.y * HEADS * PARTIAL;
  float value = fold_partials({partials, split_bytes, count, RANK}, dimension, args.sinks, head);
  const float partner = __shfl_xor_sync(WHOLE_WARP, value, 1);
  if (WINDOWED && dimension >= FIRST_ROTATED) value = turned_back(value, partner, dimension, turn);
  store_lanes(value, (i64(index) * HEADS + head) * RANK + dimension / 32 * 32, args.values, args.blocks);
}

// Prompts. A tile's queries may span several rows, unless each row has its own list of cells.
// Grid: [tiles, the longest first].
KERNEL(LATENT_THREADS) latent_rows(const LatentAttentionArgs args, const Batch* batch) {
  await_previous_kernel();
  const int number = gridDim.x - 1 - blockIdx.x, row_tiles = divide_up(HEADS, LATENT_QUERIES);
  const bool has_own_list = WINDOWED || args.budget;
  const int first_query = has_own_list ? number / row_tiles * HEADS + number % row_tiles * LATENT_QUERIES
                                       : number * LATENT_QUERIES;
  const int end_row = has_own_list ? min(number / row_tiles + 1, batch->rows) : batch->rows;
  const int count = min(LATENT_QUERIES, end_row * HEADS - first_query);
  if (count <= 0) return;
  const int own_query = LatentTile::softmax_query(), last_row = (first_query + count - 1) / HEADS;
  const Row own = batch->row[(first_query + min(own_query, count - 1)) / HEADS];
  const bool speaks = threadIdx.x % 8 == 0;  // for its query

  // Each sequence gets a pass, over the cells of its last row.
  CellStream cells = {args, *batch, first_query / HEADS - 1};
  const auto start_next_pass = [&] {
    cells.slot = batch->row[++cells.index].slot;
    while (cells.index < last_row && batch->row[cells.index + 1].slot == cells.slot) cells.index++;
    cells.last = last_number(args, batch->row[cells.index]);
    cells.look_up(0);
    cells.ask_for(0);
  };
  start_next_pass();
  LatentTile tile(args, first_query, count);
  LatentMemory& memory = tile.memory;
  Softmax softmax;
  LatentSums totals = {};
  for (;; start_next_pass()) {
    const int own_last = own.slot == cells.slot ? last_number(args, own) : -1;
#pragma unroll 1
    for (int split = 0; split <= split_of(cells.last); split++) {
      tile.attend(cells, split, split < split_of(cells.last), own_last);
      const float keep = softmax.raise(tile.softmax.peak), add = softmax.add(tile.softmax);
      if (speaks) memory.fold_keeps[own_query] = keep;
      if (speaks) memory.fold_adds[own_query] = own_last >= split_start(split) ? add : -1.0f;
      __syncthreads();
      LatentSums::each([&](int query, int, auto pair) {
        const float keep = memory.fold_keeps[query], add = memory.fold_adds[query];
        if (add < 0) return;  // another sequence's cells may be NaN
#pragma unroll
        for (int i = 0; i < 2; i++) pair(totals)[i] = fused(pair(tile.sums)[i], add, pair(totals)[i] * keep);
      });
    }
    if (cells.index == last_row) break;
  }

  const float factor = softmax.finish(args.sinks, (first_query + own_query) % HEADS);
  if (speaks) memory.keeps[own_query] = factor;
  __syncthreads();
  float* values = args.values + i64(first_query) * RANK;
  LatentSums::each([&](int query, int dimension, auto pair) {
    float2 out = {normalized(pair(totals)[0], memory.keeps[query]),
                  normalized(pair(totals)[1], memory.keeps[query])};
    if (WINDOWED && dimension >= FIRST_ROTATED) {
      const float2 turn = turn_of(args, last_row, dimension);
      out = {turned_back(out.x, out.y, 0, turn), turned_back(out.y, out.x, 1, turn)};
    }
    if (query < count) *reinterpret_cast<float2*>(values + query * RANK + dimension) = out;
  });
  __syncthreads();
  quantize_stored(values, args.blocks + i64(first_query) * (RANK / 32), count * (RANK / 32), warp_index(),
                  LATENT_THREADS / 32, [](int block) { return block; });
}
