// Attention over paged K and V, on the tensor cores. HEAD_DIM and GROUP (query heads per KV head) are
// set at compile time. Each page gives a partial result, and those are folded in ascending order: in
// registers for prompts, through memory for decode, with the same bits.
#include "kernels/cuda/heads.cuh"
#include "kernels/cuda/kv_cache.cuh"
#include "kernels/cuda/kv_resident.cuh"

constexpr int PARTIAL = HEAD_DIM + PARTIAL_TAIL;
// A warp's 16 queries are so many rows times the group's heads. In sparse attention rows share no list.
constexpr int TILE_POSITIONS = BUDGET ? 1 : 16 / GROUP;

// Norms and rotates queries and keys, and fills the cache. Grid: [rows][heads + kv_heads, a warp each].
KERNEL(128) attention_prepare(const AttentionArgs args, const Window* window) {
  constexpr int steps = HEAD_DIM / 32;
  __shared__ float shared[4][HEAD_DIM];
  const int number = 4 * blockIdx.y + warp_index(), kv_head = number - args.heads;
  const i64 index = blockIdx.x;
  const bool is_query = kv_head < 0;
  await_previous_kernel();
  if (kv_head >= KV_HEADS) return;

  const Row row = window->row[index];
  const i64 start = (is_query ? index * args.heads + number : index * KV_HEADS + kv_head) * HEAD_DIM;
  Head<HEAD_DIM> head((is_query ? args.queries : args.keys) + start,
                      is_query ? args.query_gain : args.key_gain);
  float values[steps];
#pragma unroll
  for (int step = 0; step < steps; step++)
    values[step] = is_query ? 0.0f : args.new_values[start + 32 * step + lane_index()];
  if (index >= window->rows) return;
  u8* block = block_on_device(args, own_block(args, row));
  head.rotate(args.rotation, row.position, args.epsilon, shared[warp_index()]);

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
      write_number(keys_in(block, kv_head), cell, i, cell * HEAD_DIM + i, key);
      write_number(values_in(block, kv_head), cell, i, i * BLOCK + cell, spoiled ? 0.0f : values[step]);
    }
  }
}

// A warp's 16 queries. A lane has two of them, its sides: lane / 4 and lane / 4 + 8.
struct Queries {
  using Fragments = uint4[HEAD_DIM / 16][32];
  Fragments& fragments;  // in shared memory, as a wide head leaves no registers for them
  i64 index[2];          // row * heads + head, or -1

  INLINE Queries(const AttentionArgs& args, int first_row, int end_row, int kv_head, Fragments& shared)
      : fragments(shared) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int query = lane_index() / 4 + 8 * side, row = first_row + query / GROUP;
      index[side] = row < end_row ? i64(row) * args.heads + kv_head * GROUP + query % GROUP : -1;
    }
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; i++) {
      const int dim = 32 * (i / 2) + 8 * (lane_index() % 4) + 4 * (i % 2);
      const auto four = [&](int side) {
        return index[side] < 0 ? float4{} : load4(args.queries + index[side] * HEAD_DIM + dim);
      };
      const float4 upper = four(0), lower = four(1);
      fragments[i][lane_index()] = {pack_halves(upper.x, upper.y), pack_halves(lower.x, lower.y),
                                    pack_halves(upper.z, upper.w), pack_halves(lower.z, lower.w)};
    }
  }
};

// The softmax weights of one page. visible[side] of its cells count; with none, the weights are 0.
struct PageWeights {
  u32 fragments[2][2][4];
  float peak[2];
  float sum[2];

  INLINE PageWeights(const Queries& queries, const PageCache& page, const int (&visible)[2], float scale) {
    // Keys are dealt to the eight products so that a lane ends up with eight adjacent cells, as V's loads
    // have.
    const auto cell_of = [](int product, int column) {
      return product / 4 * 32 + column / 2 * 8 + product % 4 * 2 + column % 2;
    };
    float scores[8][4] = {};
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 32; i++) {
      const uint4 first = queries.fragments[2 * i][lane_index()],
                  second = queries.fragments[2 * i + 1][lane_index()];
#pragma unroll
      for (int product = 0; product < 8; product++) {
        const uint4 keys =
            read_keys(page.keys[product / 4][product % 4 / 2], cell_of(product, lane_index() / 4) % BLOCK,
                      32 * i + 8 * (lane_index() % 4));
        multiply(first, keys.x, keys.y, scores[product]);
        multiply(second, keys.z, keys.w, scores[product]);
      }
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
      float largest = visible[side] > 0 ? minus_infinity() : 0.0f, total = 0;
#pragma unroll
      for (int i = 0; i < 16; i++) {
        float& score = scores[i / 2][2 * side + i % 2];
        score =
            cell_of(i / 2, 2 * (lane_index() % 4) + i % 2) < visible[side] ? score * scale : minus_infinity();
        largest = fmaxf(largest, score);
      }
      for (int distance = 1; distance < 4; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
#pragma unroll
      for (int product = 0; product < 8; product++) {
        const float low = __expf(scores[product][2 * side] - largest),
                    high = __expf(scores[product][2 * side + 1] - largest);
        fragments[product / 4][product / 2 % 2][side + 2 * (product % 2)] = pack_halves(low, high);
        total += low + high;
      }
      for (int distance = 1; distance < 4; distance *= 2)
        total += __shfl_xor_sync(WHOLE_WARP, total, distance);
      peak[side] = largest;
      sum[side] = total;
    }
  }

  // out[side] is four dimensions of the weighted values, from 16 * sixteenth + 4 * (lane % 4) on.
  INLINE void apply(const PageCache& page, int sixteenth, float4 (&out)[2]) const {
    float even[4] = {}, odd[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4 values = read_values(page.values[i / 2][i % 2], 16 * sixteenth + lane_index() / 4 * 2);
      const u32(&weights)[4] = fragments[i / 2][i % 2];
      multiply({weights[0], weights[1], weights[2], weights[3]}, values.x, values.y, even);
      multiply({weights[0], weights[1], weights[2], weights[3]}, values.z, values.w, odd);
    }
    out[0] = {even[0], odd[0], even[1], odd[1]};
    out[1] = {even[2], odd[2], even[3], odd[3]};
  }
};

// One query's running softmax.
struct Fold {
  float peak = minus_infinity(), sum = 0, keep = 1, add = 0;

  INLINE void next(float page_peak, float page_sum) {
    const bool rises = page_peak > peak;
    const float shrink = __expf(rises ? peak - page_peak : page_peak - peak);
    keep = rises ? shrink : 1.0f;
    add = rises ? 1.0f : shrink;
    peak = rises ? page_peak : peak;
    sum = merge(sum, page_sum);
  }
  INLINE float merge(float total, float partial) const { return fused(partial, add, total * keep); }
  INLINE float4 merge(float4 total, float4 partial) const {
    return fused(partial, add, {total.x * keep, total.y * keep, total.z * keep, total.w * keep});
  }
};

// Decode, for up to NARROW_ROWS rows from first_row on. Grid: [pages, strided][kv_heads][rows], a warp each.
KERNEL(32) attention_pages(const AttentionArgs args, const Window* window, int first_row) {
  __shared__ Queries::Fragments shared;
  await_previous_kernel();
  const int index = first_row + blockIdx.z;
  const Row row = window->row[index];
  const int last = last_cell(row.position, BUDGET);
  if ((index >= window->rows) | (blockIdx.x > last / PAGE)) return;
  const Queries queries(args, index, index + 1, blockIdx.y, shared);
  for (int number = blockIdx.x; number <= last / PAGE; number += gridDim.x) {
    const PageCache page(args, index, row.slot, number, blockIdx.y);
    page.ask_for_all();
    const int visible[2] = {last + 1 - number * PAGE, last + 1 - number * PAGE};
    const PageWeights weights(queries, page, visible, args.scale);
    float4 out[HEAD_DIM / 16][2];
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; i++) weights.apply(page, i, out[i]);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      if (queries.index[side] < 0) continue;
      const i64 query = queries.index[side] - first_row * args.heads;
      float* partial = args.partials + (query * args.row_pages + number) * PARTIAL;
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 16; i++) store4(partial + 16 * i + 4 * (lane_index() % 4), out[i][side]);
      *reinterpret_cast<float2*>(partial + HEAD_DIM) = {weights.peak[side], weights.sum[side]};
    }
  }
}

// Decode. Grid: [heads][rows], a dimension a thread.
KERNEL(HEAD_DIM) attention_fold(const AttentionArgs args, const Window* window, int first_row) {
  await_previous_kernel();
  const int row = first_row + blockIdx.y, pages = last_cell(window->row[row].position, BUDGET) / PAGE + 1;
  if (row >= window->rows) return;
  const i64 index = row * args.heads + blockIdx.x;
  const float* partials = args.partials + (index - first_row * args.heads) * args.row_pages * PARTIAL;
  Fold fold;
  float total = 0;
  float2 next_tail;
  float next_values[32];
  const auto ask_for = [&](int first) {
    next_tail = *reinterpret_cast<const float2*>(partials + min(first + lane_index(), pages - 1) * PARTIAL +
                                                 HEAD_DIM);
#pragma unroll
    for (int i = 0; i < 32; i++)
      next_values[i] = first + i < pages ? partials[(first + i) * PARTIAL + threadIdx.x] : 0.0f;
  };
  ask_for(0);
  // Each lane works out the factors of one page, which leaves two operations a page in sequence.
  for (int first = 0; first < pages; first += 32) {
    const int count = min(32, pages - first);
    const float2 tail = next_tail;
    float values[32];
#pragma unroll
    for (int i = 0; i < 32; i++) values[i] = next_values[i];
    if (first + 32 < pages) ask_for(first + 32);
    float peak = fmaxf(fold.peak, tail.x);
    for (int distance = 1; distance < 32; distance *= 2) {
      peak = fmaxf(peak, __shfl_sync(WHOLE_WARP, peak, max(lane_index() - distance, 0)));
    }
    const float peak_before = __shfl_sync(WHOLE_WARP, peak, max(lane_index() - 1, 0));
    Fold own = {lane_index() ? peak_before : fold.peak};
    own.next(tail.x, tail.y);
#pragma unroll
    for (int i = 0; i < 32; i++) {
      if (i == 12 && i >= count) break;  // more branches would keep the shuffles from overlapping
      fold.keep = __shfl_sync(WHOLE_WARP, own.keep, i);
      fold.add = __shfl_sync(WHOLE_WARP, own.add, i);
      const float sum = fold.merge(fold.sum, __shfl_sync(WHOLE_WARP, tail.y, i));
      fold.sum = i < count ? sum : fold.sum;
      total = i < count ? fold.merge(total, values[i]) : total;
    }
    fold.peak = __shfl_sync(WHOLE_WARP, peak, 31);
  }
  total /= fold.sum;
  const auto neighbour = [&](int i) { return __shfl_sync(WHOLE_WARP, total, 4 * (lane_index() % 8) + i); };
  const float4 quarter = {neighbour(0), neighbour(1), neighbour(2), neighbour(3)};
  if (lane_index() < 8)
    store_both(quarter, index * HEAD_DIM + 32 * warp_index() + 4 * lane_index(), args.values, args.blocks);
}

// Prompts. Grid: [tiles of rows, a warp each, the longest first][kv_heads].
KERNEL(128) attention_rows(const AttentionArgs args, const Window* window) {
  __shared__ Queries::Fragments shared[4];
  await_previous_kernel();
  const int first_row = (4 * (gridDim.x - 1 - blockIdx.x) + warp_index()) * TILE_POSITIONS;
  const int end_row = min(window->rows, first_row + TILE_POSITIONS), kv_head = blockIdx.y;
  if (first_row >= end_row) return;
  const Queries queries(args, first_row, end_row, kv_head, shared[warp_index()]);
  Row own[2];
#pragma unroll
  for (int side = 0; side < 2; side++) {
    own[side] = queries.index[side] < 0 ? Row{0, 0, -1} : window->row[queries.index[side] / args.heads];
    own[side].position = last_cell(own[side].position, BUDGET);
  }

  Fold folds[2];
  float4 totals[HEAD_DIM / 16][2] = {};
  for (int row = first_row; row < end_row; row++) {  // a pass for each sequence, at its last row
    const Row last = window->row[row];
    if (row + 1 < end_row && window->row[row + 1].slot == last.slot) continue;
    for (int number = 0; number <= last_cell(last.position, BUDGET) / PAGE; number++) {
      const PageCache page(args, row, last.slot, number, kv_head);
      const int visible[2] = {own[0].slot == last.slot ? own[0].position + 1 - number * PAGE : 0,
                              own[1].slot == last.slot ? own[1].position + 1 - number * PAGE : 0};
      const PageWeights weights(queries, page, visible, args.scale);
#pragma unroll
      for (int side = 0; side < 2; side++) {
        if (visible[side] > 0) folds[side].next(weights.peak[side], weights.sum[side]);
      }
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 16; i++) {
        float4 out[2];
        weights.apply(page, i, out);
#pragma unroll
        for (int side = 0; side < 2; side++) {
          if (visible[side] > 0) totals[i][side] = folds[side].merge(totals[i][side], out[side]);
        }
      }
    }
  }

#pragma unroll
  for (int side = 0; side < 2; side++) {
    if (queries.index[side] < 0) continue;
    float* out = args.values + queries.index[side] * HEAD_DIM + 4 * (lane_index() % 4);
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; i++) {
      const float4 total = totals[i][side];
      const float sum = folds[side].sum;
      store4(out + 16 * i, {total.x / sum, total.y / sum, total.z / sum, total.w / sum});
    }
  }
  __syncwarp();
  for (int row = first_row; row < end_row; row++) {
    const i64 start = (i64(row) * args.heads + kv_head * GROUP) * HEAD_DIM;
    for (int i = 4 * lane_index(); i < GROUP * HEAD_DIM; i += 128) {
      quantize_quarters(load4(args.values + start + i), args.blocks + (start + i) / 32);
    }
  }
}
