// Attention over paged K and V, on the tensor cores. HEAD_DIM and GROUP (query heads per KV head) are
// set at compile time. Each page gives a partial result, and those are folded in ascending order: in
// registers for prompts, through memory for decode, with the same bits.
#include "kernels/cuda/kv_cache.cuh"

constexpr int PARTIAL = HEAD_DIM + PARTIAL_TAIL;
constexpr int TILE_POSITIONS = 16 / GROUP;  // a warp's 16 queries are these rows times the group's heads

// Norms and rotates queries and keys, and fills the cache. Grid: [rows][heads + kv_heads, a warp each].
KERNEL(128) attention_prepare(const AttentionArgs args, const Window* window) {
  constexpr int pairs = HEAD_DIM / 2, steps = HEAD_DIM / 32;
  __shared__ float normed_by_warp[4][HEAD_DIM];
  float* normed = normed_by_warp[warp_index()];
  const int head = 4 * blockIdx.y + warp_index(), kv_head = head - args.heads;
  const i64 index = blockIdx.x;
  const bool is_query = kv_head < 0;
  const float* gain = is_query ? args.query_gain : args.key_gain;
  await_previous_kernel();
  if (kv_head >= args.kv_heads) return;

  // The time is that of the longest chain of loads, so every load starts as soon as its address is known.
  const Row row = window->row[index];
  const i64 start = (is_query ? index * args.heads + head : index * args.kv_heads + kv_head) * HEAD_DIM;
  float inputs[steps], gains[steps], values[steps], cosines[steps], sines[steps];
#pragma unroll
  for (int step = 0; step < steps; step++) {
    const int i = 32 * step + lane_index();
    inputs[step] = (is_query ? args.queries : args.keys)[start + i];
    gains[step] = gain ? gain[i] : 1.0f;
    values[step] = is_query ? 0.0f : args.new_values[start + i];
  }
  if (index >= window->rows) return;
  const PageCache page = page_of(args, row.slot, row.position / PAGE, kv_head);
  float squares = 0;
  bool spoiled = false;
#pragma unroll
  for (int step = 0; step < steps; step++) {
    const int i = 32 * step + lane_index(), pair = args.adjacent_pairs ? i / 2 : i % pairs;
    cosines[step] = args.rotations[i64(row.position) * HEAD_DIM + pair];
    sines[step] = args.rotations[i64(row.position) * HEAD_DIM + pairs + pair];
    squares = fused(inputs[step], inputs[step], squares);
    spoiled |= !(fabsf(values[step]) < 65000.0f);
  }
  // V stays finite, since hidden cells are multiplied by 0. A bad value spoils its key instead.
  spoiled = __any_sync(WHOLE_WARP, spoiled);
  float factor = gain ? rsqrtf(warp_sum(squares) * (1.0f / HEAD_DIM) + args.epsilon) : 1.0f;
  if (spoiled) factor = from_bits(0x7FFFFFFFu);
#pragma unroll
  for (int step = 0; step < steps; step++)
    normed[32 * step + lane_index()] = inputs[step] * factor * gains[step];
  __syncwarp();

  const int cell = row.position % PAGE;
#pragma unroll
  for (int step = 0; step < steps; step++) {
    const int i = 32 * step + lane_index(), partner = args.adjacent_pairs ? i ^ 1 : (i + pairs) % HEAD_DIM;
    const float rotated =
        normed[i] * cosines[step] + (partner > i ? -normed[partner] : normed[partner]) * sines[step];
    if (is_query) {
      args.queries[start + i] = rotated;
    } else {
      write_number(page.keys, cell, i, cell * HEAD_DIM + i, rotated);
      write_number(page.values, cell, i, i * PAGE + cell, spoiled ? 0.0f : values[step]);
    }
  }
}

INLINE u32 pack_halves(float low, float high) { return to_half(low) | u32(to_half(high)) << 16; }

// sums += a (16 x 16) times b (16 x 8)
INLINE void multiply(const u32 (&a)[4], u32 b_low, u32 b_high, float (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
#else
#pragma unroll
  for (int half = 0; half < 2; half++) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b_high : b_low));
  }
#endif
}

// sums += two fragments of a, times the 32 halves of which each lane holds eight
INLINE void multiply(const u32 (&a)[2][4], uint4 eight, float (&sums)[4]) {
  multiply(a[0], eight.x, eight.y, sums);
  multiply(a[1], eight.z, eight.w, sums);
}

// A warp's 16 queries. A lane has two of them, its sides: lane / 4 and lane / 4 + 8.
struct Queries {
  u32 fragments[HEAD_DIM / 32][2][4];
  i64 index[2];  // row * heads + head, or -1

  INLINE Queries(const AttentionArgs& args, int first_row, int end_row, int kv_head) {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int query = lane_index() / 4 + 8 * side, row = first_row + query / GROUP;
      index[side] = row < end_row ? i64(row) * args.heads + kv_head * GROUP + query % GROUP : -1;
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 16; i++) {
        const int dim = 32 * (i / 2) + 8 * (lane_index() % 4) + 4 * (i % 2);
        const float4 four = index[side] < 0 ? float4{} : load4(args.queries + index[side] * HEAD_DIM + dim);
        fragments[i / 2][i % 2][side] = pack_halves(four.x, four.y);
        fragments[i / 2][i % 2][side + 2] = pack_halves(four.z, four.w);
      }
    }
  }
};

// The softmax weights of one page. visible[side] of its cells count; with none, the weights are 0.
struct PageWeights {
  u32 fragments[2][2][4];
  float peak[2];
  float sum[2];

  INLINE PageWeights(const Queries& queries, PageCache page, const int (&visible)[2], float scale) {
    // Keys are dealt to the eight products so that a lane ends up with eight adjacent cells, as V's loads
    // have.
    const auto cell_of = [](int product, int column) {
      return product / 4 * 32 + column / 2 * 8 + product % 4 * 2 + column % 2;
    };
    float scores[8][4] = {};
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 32; i++) {
#pragma unroll
      for (int product = 0; product < 8; product++) {
        const uint4 keys =
            read_keys(page.keys, cell_of(product, lane_index() / 4), 32 * i + 8 * (lane_index() % 4));
        multiply(queries.fragments[i], keys, scores[product]);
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

  // out[2 * side + i] is dimension 8 * eighth + 2 * (lane % 4) + i of the weighted values.
  INLINE void apply(PageCache page, int eighth, float (&out)[4]) const {
    out[0] = out[1] = out[2] = out[3] = 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int cell = 32 * half + 8 * (lane_index() % 4);
      multiply(fragments[half], read_values(page.values, cell, 8 * eighth + lane_index() / 4), out);
    }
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
};

// Decode, for up to NARROW_ROWS rows from first_row on. Grid: [pages, strided][kv_heads][rows], a warp each.
KERNEL(32) attention_pages(const AttentionArgs args, const Window* window, int first_row) {
  await_previous_kernel();
  const int index = first_row + blockIdx.z;
  const Row row = window->row[index];
  if ((index >= window->rows) | (blockIdx.x > row.position / PAGE)) return;
  const Queries queries(args, index, index + 1, blockIdx.y);
  for (int number = blockIdx.x; number <= row.position / PAGE; number += gridDim.x) {
    const PageCache page = page_of(args, row.slot, number, blockIdx.y);
    prefetch(page.keys.start, 2 * HeadCache::bytes(HEAD_DIM, INT8));
    const int visible[2] = {row.position + 1 - number * PAGE, row.position + 1 - number * PAGE};
    const PageWeights weights(queries, page, visible, args.scale);
    float out[HEAD_DIM / 8][4];
#pragma unroll
    for (int eighth = 0; eighth < HEAD_DIM / 8; eighth++) weights.apply(page, eighth, out[eighth]);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      if (queries.index[side] < 0) continue;
      const i64 query = queries.index[side] - first_row * args.heads;
      float2* partial =
          reinterpret_cast<float2*>(args.partials + (query * args.slot_pages + number) * PARTIAL);
#pragma unroll
      for (int eighth = 0; eighth < HEAD_DIM / 8; eighth++) {
        partial[4 * eighth + lane_index() % 4] = {out[eighth][2 * side], out[eighth][2 * side + 1]};
      }
      partial[HEAD_DIM / 2] = {weights.peak[side], weights.sum[side]};
    }
  }
}

// Decode. Grid: [heads][rows], a dimension a thread.
KERNEL(HEAD_DIM) attention_fold(const AttentionArgs args, const Window* window, int first_row) {
  await_previous_kernel();
  const int row = first_row + blockIdx.y, pages = window->row[row].position / PAGE + 1;
  if (row >= window->rows) return;
  const i64 index = row * args.heads + blockIdx.x;
  const float* partials = args.partials + (index - first_row * args.heads) * args.slot_pages * PARTIAL;
  Fold fold;
  float total = 0;
  // Each lane works out the factors of one page, which leaves two operations a page in sequence.
  for (int first = 0; first < pages; first += 32) {
    const int count = min(32, pages - first);
    const float2 tail = *reinterpret_cast<const float2*>(
        partials + (first + min(lane_index(), count - 1)) * PARTIAL + HEAD_DIM);
    float values[32];
#pragma unroll
    for (int i = 0; i < 32; i++) values[i] = i < count ? partials[(first + i) * PARTIAL + threadIdx.x] : 0.0f;
    float peak = fmaxf(fold.peak, tail.x);
    for (int distance = 1; distance < 32; distance *= 2) {
      peak = fmaxf(peak, __shfl_sync(WHOLE_WARP, peak, max(lane_index() - distance, 0)));
    }
    const float peak_before = __shfl_sync(WHOLE_WARP, peak, max(lane_index() - 1, 0));
    Fold own = {lane_index() ? peak_before : fold.peak};
    own.next(tail.x, tail.y);
#pragma unroll
    for (int i = 0; i < 32; i++) {
      if (i % 4 == 0 && i >= count) break;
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
  await_previous_kernel();
  const int first_row = (4 * (gridDim.x - 1 - blockIdx.x) + warp_index()) * TILE_POSITIONS;
  const int end_row = min(window->rows, first_row + TILE_POSITIONS), kv_head = blockIdx.y;
  if (first_row >= end_row) return;
  const Queries queries(args, first_row, end_row, kv_head);
  Row own[2];
#pragma unroll
  for (int side = 0; side < 2; side++) {
    own[side] = queries.index[side] < 0 ? Row{0, 0, -1} : window->row[queries.index[side] / args.heads];
  }

  Fold folds[2];
  float totals[HEAD_DIM / 8][4] = {};
  for (int row = first_row; row < end_row; row++) {  // a pass for each sequence, at its last row
    const Row last = window->row[row];
    if (row + 1 < end_row && window->row[row + 1].slot == last.slot) continue;
    for (int number = 0; number <= last.position / PAGE; number++) {
      const PageCache page = page_of(args, last.slot, number, kv_head);
      const int visible[2] = {own[0].slot == last.slot ? own[0].position + 1 - number * PAGE : 0,
                              own[1].slot == last.slot ? own[1].position + 1 - number * PAGE : 0};
      const PageWeights weights(queries, page, visible, args.scale);
#pragma unroll
      for (int side = 0; side < 2; side++) {
        if (visible[side] > 0) folds[side].next(weights.peak[side], weights.sum[side]);
      }
#pragma unroll
      for (int eighth = 0; eighth < HEAD_DIM / 8; eighth++) {
        float out[4];
        weights.apply(page, eighth, out);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          if (visible[i / 2] > 0) totals[eighth][i] = folds[i / 2].merge(totals[eighth][i], out[i]);
        }
      }
    }
  }

#pragma unroll
  for (int side = 0; side < 2; side++) {
    if (queries.index[side] < 0) continue;
    float2* out = reinterpret_cast<float2*>(args.values + queries.index[side] * HEAD_DIM) + lane_index() % 4;
#pragma unroll
    for (int eighth = 0; eighth < HEAD_DIM / 8; eighth++) {
      out[4 * eighth] = {totals[eighth][2 * side] / folds[side].sum,
                         totals[eighth][2 * side + 1] / folds[side].sum};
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
