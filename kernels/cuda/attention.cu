// Attention over paged fp16 K and V, on the tensor cores. HEAD_DIM and GROUP (query heads per KV head) are
// set at compile time. Each page gives a partial result, and those are folded in ascending order: in
// registers for prompts, through memory for decode, with the same bits.
// In a page K is [PAGE][HEAD_DIM] and V is [HEAD_DIM][PAGE], so that 16-byte loads are matrix fragments.
#include "kernels/cuda/common.cuh"

constexpr int PARTIAL = HEAD_DIM + PARTIAL_TAIL;
constexpr int TILE_POSITIONS = 16 / GROUP;  // a warp's 16 queries are these rows times the group's heads

INLINE u16* page_of(const AttentionArgs& args, int slot, int page, int kv_head) {
  const i64 number = args.page_table[slot * args.slot_pages + page];
  return args.cache + number * args.page_stride + kv_head * 2 * PAGE * HEAD_DIM;
}

// Norms and rotates queries and keys, and fills the cache. Grid: [rows][heads + kv_heads, a warp each].
KERNEL(128) attention_prepare(const AttentionArgs args, const Window* window) {
  constexpr int pairs = HEAD_DIM / 2, steps = (pairs + 31) / 32;
  const int head = 4 * blockIdx.y + warp_index(), kv_head = head - args.heads;
  const i64 index = blockIdx.x;
  if (index >= window->rows || kv_head >= args.kv_heads) return;
  const Row row = window->row[index];
  const bool is_query = kv_head < 0;
  const i64 start = (is_query ? index * args.heads + head : index * args.kv_heads + kv_head) * HEAD_DIM;
  const float* source = (is_query ? args.queries : args.keys) + start;
  const float* gain = is_query ? args.query_gain : args.key_gain;
  u16* page = is_query ? nullptr : page_of(args, row.slot, row.position / PAGE, kv_head);
  const int cell = row.position % PAGE;

  // V stays finite, since hidden cells are multiplied by 0. A bad value spoils its key instead.
  bool spoiled = false;
  for (int i = lane_index(); !is_query && i < HEAD_DIM; i += 32) {
    const u16 value = to_half(args.new_values[start + i]);
    const bool finite = (value & 0x7C00) != 0x7C00;
    page[(HEAD_DIM + i) * PAGE + cell] = finite ? value : 0;
    spoiled |= !finite;
  }

  float factor = 1;
  if (gain) {
    float squares = 0;
    for (int i = lane_index(); i < HEAD_DIM; i += 32) squares = fused(source[i], source[i], squares);
    factor = 1.0f / sqrtf(warp_sum(squares) / HEAD_DIM + args.epsilon);
  }
  const float* cosines = args.rotations + i64(row.position) * HEAD_DIM;
  if (__any_sync(WHOLE_WARP, spoiled)) factor = from_bits(0x7FFFFFFFu);
#pragma unroll
  for (int step = 0; step < steps; step++) {
    const int pair = 32 * step + lane_index();
    if (pair >= pairs) break;
    const int first = args.adjacent_pairs ? 2 * pair : pair, second = args.adjacent_pairs ? first + 1 : pair + pairs;
    const float x = source[first] * factor * (gain ? gain[first] : 1.0f);
    const float y = source[second] * factor * (gain ? gain[second] : 1.0f);
    const float cosine = cosines[pair], sine = cosines[pairs + pair];
    const float rotated_x = x * cosine - y * sine, rotated_y = y * cosine + x * sine;
    if (is_query) {
      args.queries[start + first] = rotated_x;
      args.queries[start + second] = rotated_y;
    } else {
      page[cell * HEAD_DIM + first] = to_half(rotated_x);
      page[cell * HEAD_DIM + second] = to_half(rotated_y);
    }
  }
}

INLINE u32 pack_halves(float low, float high) { return to_half(low) | u32(to_half(high)) << 16; }

// sums += a (16 x 16) times b (16 x 8)
INLINE void multiply(const u32 (&a)[4], u32 b_low, u32 b_high, float (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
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
INLINE void multiply(const u32 (&a)[2][4], const u16* b, float (&sums)[4]) {
  const uint4 eight = *reinterpret_cast<const uint4*>(b + 8 * (lane_index() % 4));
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

  INLINE PageWeights(const Queries& queries, const u16* page, const int (&visible)[2], float scale) {
    // Keys are dealt to the eight products so that a lane ends up with eight adjacent cells, as V's loads have.
    const auto cell_of = [](int product, int column) { return product / 4 * 32 + column / 2 * 8 + product % 4 * 2 + column % 2; };
    float scores[8][4] = {};
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 32; i++) {
#pragma unroll
      for (int product = 0; product < 8; product++) {
        multiply(queries.fragments[i], page + cell_of(product, lane_index() / 4) * HEAD_DIM + 32 * i, scores[product]);
      }
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
      float largest = visible[side] > 0 ? minus_infinity() : 0.0f, total = 0;
#pragma unroll
      for (int i = 0; i < 16; i++) {
        float& score = scores[i / 2][2 * side + i % 2];
        score = cell_of(i / 2, 2 * (lane_index() % 4) + i % 2) < visible[side] ? score * scale : minus_infinity();
        largest = fmaxf(largest, score);
      }
      for (int distance = 1; distance < 4; distance *= 2) largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
#pragma unroll
      for (int product = 0; product < 8; product++) {
        const float low = __expf(scores[product][2 * side] - largest), high = __expf(scores[product][2 * side + 1] - largest);
        fragments[product / 4][product / 2 % 2][side + 2 * (product % 2)] = pack_halves(low, high);
        total += low + high;
      }
      for (int distance = 1; distance < 4; distance *= 2) total += __shfl_xor_sync(WHOLE_WARP, total, distance);
      peak[side] = largest;
      sum[side] = total;
    }
  }

  // out[2 * side + i] is dimension 8 * eighth + 2 * (lane % 4) + i of the weighted values.
  INLINE void apply(const u16* page, int eighth, float (&out)[4]) const {
    const u16* values = page + (HEAD_DIM + 8 * eighth + lane_index() / 4) * PAGE;
    out[0] = out[1] = out[2] = out[3] = 0;
    multiply(fragments[0], values, out);
    multiply(fragments[1], values + 32, out);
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

// Decode. Grid: [pages, strided][kv_heads][rows], a warp each.
KERNEL(32) attention_pages(const AttentionArgs args, const Window* window) {
  if (blockIdx.z >= window->rows) return;
  const Row row = window->row[blockIdx.z];
  if (blockIdx.x > row.position / PAGE) return;
  const Queries queries(args, blockIdx.z, blockIdx.z + 1, blockIdx.y);
  for (int number = blockIdx.x; number <= row.position / PAGE; number += gridDim.x) {
    const u16* page = page_of(args, row.slot, number, blockIdx.y);
    for (int line = lane_index(); line < 2 * HEAD_DIM; line += 32) asm volatile("prefetch.global.L2 [%0];" ::"l"(page + line * PAGE));
    const int visible[2] = {row.position + 1 - number * PAGE, row.position + 1 - number * PAGE};
    const PageWeights weights(queries, page, visible, args.scale);
    float out[HEAD_DIM / 8][4];
#pragma unroll
    for (int eighth = 0; eighth < HEAD_DIM / 8; eighth++) weights.apply(page, eighth, out[eighth]);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      if (queries.index[side] < 0) continue;
      float2* partial = reinterpret_cast<float2*>(args.partials + (queries.index[side] * args.slot_pages + number) * PARTIAL);
#pragma unroll
      for (int eighth = 0; eighth < HEAD_DIM / 8; eighth++) {
        partial[4 * eighth + lane_index() % 4] = {out[eighth][2 * side], out[eighth][2 * side + 1]};
      }
      partial[HEAD_DIM / 2] = {weights.peak[side], weights.sum[side]};
    }
  }
}

// Decode. Grid: [heads][rows], four dimensions a thread.
KERNEL(HEAD_DIM / 4) attention_fold(const AttentionArgs args, const Window* window) {
  if (blockIdx.y >= window->rows) return;
  const i64 index = blockIdx.y * args.heads + blockIdx.x;
  const int pages = window->row[blockIdx.y].position / PAGE + 1;
  constexpr int in_flight = 12;
  Fold fold;
  float4 total = {};
  for (int first = 0; first < pages; first += in_flight) {
    float4 values[in_flight];
    float2 tails[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      const float* partial = args.partials + (index * args.slot_pages + min(first + i, pages - 1)) * PARTIAL;
      values[i] = load4(partial + 4 * threadIdx.x);
      tails[i] = *reinterpret_cast<const float2*>(partial + HEAD_DIM);
    }
#pragma unroll
    for (int i = 0; i < in_flight; i++) {
      if (first + i >= pages) break;
      fold.next(tails[i].x, tails[i].y);
      total = {fold.merge(total.x, values[i].x), fold.merge(total.y, values[i].y), fold.merge(total.z, values[i].z),
               fold.merge(total.w, values[i].w)};
    }
  }
  const float4 out = {total.x / fold.sum, total.y / fold.sum, total.z / fold.sum, total.w / fold.sum};
  store_both(out, index * HEAD_DIM + 4 * threadIdx.x, args.values, args.blocks);
}

// Prompts. Grid: [tiles of rows, a warp each, the longest first][kv_heads].
KERNEL(128) attention_rows(const AttentionArgs args, const Window* window) {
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
      const u16* page = page_of(args, last.slot, number, kv_head);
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
      out[4 * eighth] = {totals[eighth][2 * side] / folds[side].sum, totals[eighth][2 * side + 1] / folds[side].sum};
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
