// One input row, or a few, times some tiles. The tensor cores would spend most of their scaling on rows that
// are not there, so here a lane takes a whole span of one weight row by itself, with the same bits.
// Such a kernel spends its time on round trips to memory. So a lane asks for all its weights at once, if it
// can while the kernel before it still runs, and the inputs come through shared memory in one trip.
#pragma once

#include "kernels/cuda/mma_tile.cuh"

// One weight row's block, in registers. Only the fields' own offsets are ever used.
template <class Format>
struct HeldBlock : RowBlock<HeldBlock<Format>> {
  u32 fields[Format::block_bytes];

  INLINE void load(const u8* start, int row) {
    constexpr int halves_begin = Format::block_bytes % 2,
                  words_begin = halves_begin + 2 * Format::leading_halves;
    constexpr int words_end = Format::block_bytes - 2 * Format::trailing_halves;
    each_field<u8>(start, row, 0, halves_begin);
    each_field<u16>(start, row, halves_begin, words_begin);
    each_field<u16>(start, row, words_end, Format::block_bytes);
    each_field<u32>(start, row, words_begin, words_end);
  }

  template <class Field>
  INLINE void each_field(const u8* start, int row, int begin, int end) {
#pragma unroll
    for (int offset = begin; offset < end; offset += sizeof(Field)) {
      fields[offset] = load_weights(reinterpret_cast<const Field*>(start + offset * TILE_ROWS) + row);
    }
  }

  INLINE u32 word(int offset) const { return fields[offset]; }
  INLINE u32 half_bits(int offset) const { return word(offset); }
  INLINE u32 byte(int offset) const { return word(offset); }

  // It is quicker to apply the runs' factors to their sums than to their codes.
  template <int Rows>
  INLINE void add_group(FoldedQ3_K, float (&sums)[Rows], int group, const u8* input, int stride, int) const {
#pragma unroll
    for (int row = 0; row < Rows; row++) {
      const int4* block = reinterpret_cast<const int4*>(input + row * stride);
      const int4 tail = block[2];
      int product = bits_of(ROUNDER);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int run = 2 * group + half;
        const auto codes = [&](int word) { return int(Q3_K::codes(*this, run, word)); };
        const int4 four = block[half];
        int sum = __dp2a_lo(tail.z, (256 - Q3_K::bias) << 8 * half, 0);
        sum = __dp4a(codes(1), four.y, __dp4a(codes(0), four.x, sum));
        sum = __dp4a(codes(3), four.w, __dp4a(codes(2), four.z, sum));
        product += sum * int(FoldedQ3_K::run_factor(*this, run));
      }
      sums[row] =
          fused(scaled_product(product, FoldedQ3_K::scale(*this, group)), from_bits(u32(tail.x)), sums[row]);
    }
  }

  // `input` is the first row's block, and the group takes its `half` or all of it.
  template <int Rows>
  INLINE void add_group(QuantizedFormat, float (&sums)[Rows], int group, const u8* input, int stride,
                        int half) const {
    constexpr int runs = Format::group_weights / 16;
    // Codes that fit a signed byte keep their bias, which comes off the sum instead.
    constexpr bool biased = Format::code_bits < 8 && Format::levels == 0;
    int codes[runs][4];
#pragma unroll
    for (int i = 0; i < 4 * runs; i++) {
      const int run = group * runs + i / 4;
      codes[i / 4][i % 4] =
          biased ? Format::codes(*this, run, i % 4) : signed_codes<Format>(*this, run, i % 4);
    }
#pragma unroll
    for (int row = 0; row < Rows; row++) {
      const int4* block = reinterpret_cast<const int4*>(input + row * stride);
      const int4 tail = block[2];  // scale, scaled_sum, half_sums
      const float scale = from_bits(u32(tail.x));
      const int halves = runs == 2 ? 0x0101 : 1 << 8 * half;
      int product = bits_of(ROUNDER);
      if constexpr (biased && Format::bias)
        product = __dp2a_lo(tail.z, halves * (256 - Format::bias), product);
#pragma unroll
      for (int run = 0; run < runs; run++) {
        const int4 four = block[half + run];
        product = __dp4a(codes[run][0], four.x, product);
        product = __dp4a(codes[run][1], four.y, product);
        product = __dp4a(codes[run][2], four.z, product);
        product = __dp4a(codes[run][3], four.w, product);
      }
      sums[row] = fused(scaled_product(product, Format::scale(*this, group)), scale, sums[row]);
      if constexpr (Format::has_minimum) {
        const float scaled_sum =
            runs == 2 ? from_bits(u32(tail.y)) : scale * float(__dp2a_lo(tail.z, halves, 0));
        sums[row] = fused(-Format::minimum(*this, group), scaled_sum, sums[row]);
      }
    }
  }
};

// A span of one weight row. A short one repeats its first block and drops the results, as branches cost more.
template <class Format, bool Quantized = Format::quantized>
struct GemvSpan {
  static constexpr int size = Format::block_weights;
  static constexpr int registers = SPAN / size * ((Format::block_bytes + 3) / 4);
  HeldBlock<Format> blocks[SPAN / size];
  int width;

  INLINE int start_of(int i) const { return i == 0 || i * size < width ? i * size : 0; }

  GemvSpan() = default;
  INLINE GemvSpan(const u8* span, int row, int width) : width(width) {
#pragma unroll
    for (int i = 0; i < SPAN / size; i++) blocks[i].load(span + int(tile_bytes<Format>(start_of(i))), row);
  }

  template <int Rows>
  INLINE void add_to(float (&sums)[Rows], const u8* input, int stride) const {
#pragma unroll
    for (int i = 0; i < SPAN / size; i++) {
      float next[Rows];
#pragma unroll
      for (int row = 0; row < Rows; row++) next[row] = sums[row];
#pragma unroll
      for (int j = 0; j < size; j += Format::group_weights) {
        blocks[i].add_group(Format{}, next, j / Format::group_weights,
                            input + operand_bytes<Format>(i * size) + operand_bytes<Format>(j), stride,
                            j / 16 % 2);
      }
#pragma unroll
      for (int row = 0; row < Rows; row++) sums[row] = start_of(i) == i * size ? next[row] : sums[row];
    }
  }
};

// Floats are too many to hold, so they come in runs.
template <class Format>
struct GemvSpan<Format, false> {
  static constexpr int registers = 64;
  const u8* span;
  int lane, width;

  template <int Columns, int Rows>
  INLINE void add_run(float (&sums)[Rows], const u8* input, int stride, int first) const {
    HeldBlock<Format> held[Columns];
#pragma unroll
    for (int i = 0; i < Columns; i++) held[i].load(span + (first + i) * int(tile_bytes<Format>(1)), lane);
    __threadfence_block();  // or the compiler would put off each load until it is needed
#pragma unroll
    for (int i = 0; i < Columns; i += 4) {
      const float4 weights = {Format::value(held[i]), Format::value(held[i + 1]), Format::value(held[i + 2]),
                              Format::value(held[i + 3])};
#pragma unroll
      for (int row = 0; row < Rows; row++) {
        const float* values = reinterpret_cast<const float*>(input + row * stride) + first + i;
        sums[row] = add_products(weights, load4(values), sums[row]);
      }
    }
  }

  template <int Rows>
  INLINE void add_to(float (&sums)[Rows], const u8* input, int stride) const {
    constexpr int run = Rows == 1 ? registers : registers / 2;
    int first = 0;
#pragma unroll 1
    for (; first + run <= width; first += run) add_run<run>(sums, input, stride, first);
#pragma unroll 1
    for (; first < width; first += 16) add_run<16>(sums, input, stride, first);
  }
};

// The whole block multiplies. Afterwards any thread may ask for any total.
// Shared memory: [input rows][spans][tiles][16] floats, then the input rows, padded to
// whole spans.
struct Gemv {
  int columns, tiles, units;  // a unit is one span of one tile, and half a warp takes it

  INLINE Gemv(int columns, int tiles)
      : columns(columns), tiles(tiles), units(tiles * divide_up(columns, SPAN)) {}

  INLINE float* sums(int input_row) const {
    return reinterpret_cast<float*>(shared_memory) + input_row * units * TILE_ROWS;
  }
  INLINE u8* staged(int input_rows) const { return reinterpret_cast<u8*>(sums(input_rows)); }

  // Asks for each half-warp's first unit in L2, so that it arrives while the block does something else.
  template <class Format, class Weights>
  INLINE void prefetch_first(Weights weights_of) const {
    const int unit = threadIdx.x / TILE_ROWS, span = divide_small(unit, tiles);
    if (unit >= units) return;
    prefetch(weights_of(unit - span * tiles) + span * int(tile_bytes<Format>(SPAN)),
             tile_bytes<Format>(min(SPAN, columns - span * SPAN)), threadIdx.x % TILE_ROWS, TILE_ROWS);
  }

  // Tile t lies at weights_of(t), and its input rows at inputs_of(t), `stride` bytes apart. All threads call
  // await_inputs() while their first weights are on the way. From then on no warp waits for another.
  // With LoadsAhead, a lane asks for its next span before it multiplies this one.
  template <class Format, int Rows, bool LoadsAhead = false, class Weights, class Inputs, class Await>
  INLINE void multiply(Weights weights_of, Inputs inputs_of, int stride, Await await_inputs) const {
    using Span = GemvSpan<Format>;
    const int lane = threadIdx.x % TILE_ROWS, start = 2 * warp_index(), step = blockDim.x / TILE_ROWS;
    const int half = lane_index() / TILE_ROWS;
    const auto load = [&](int first) {
      const int unit = min(first + half, units - 1), span = divide_small(unit, tiles);
      return Span{weights_of(unit - span * tiles) + span * int(tile_bytes<Format>(SPAN)), lane,
                  min(SPAN, columns - span * SPAN)};
    };
    Span next;
    if (LoadsAhead) {
      next = load(start);
      await_inputs();
    }
    int first = start;
#pragma unroll 1
    do {
      const Span weights = LoadsAhead ? next : load(first);
      if (!LoadsAhead && first == start) await_inputs();
      if (LoadsAhead && first + step < units) next = load(first + step);
      // This branch also keeps the compiler from waiting for `next` halfway through.
      if (const int unit = first + half; unit < units) {
        const int span = divide_small(unit, tiles);
        float own[Rows] = {};
        weights.add_to(own, inputs_of(unit - span * tiles) + span * operand_bytes<Format>(SPAN), stride);
#pragma unroll
        for (int row = 0; row < Rows; row++) sums(row)[unit * TILE_ROWS + lane] = own[row];
      }
      first += step;
    } while (first < units);
    __syncthreads();
  }

  // For adjacent tiles and one input row, which may be read after await_input().
  template <class Format, class Await>
  INLINE void run(const u8* start, const u8* input, Await await_input) const {
    const auto start_loads = [&] { start_copies(staged(1), input, operand_bytes<Format>(columns)); };
    if (INPUTS_FIRST) start_loads();
    multiply<Format, 1>([&](int tile) { return start + tile * tile_bytes<Format>(columns); },
                        [&](int) { return staged(1); }, 0,
                        [&] {
                          await_input();
                          if (!INPUTS_FIRST) start_loads();
                          finish_copies();
                          __syncthreads();
                        });
  }

  INLINE float total(int input_row, int weight_row) const {
    const float* own = sums(input_row) + weight_row;
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < units; first += 8 * tiles) {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const int unit = first + i * tiles;
        sum += unit < units ? own[unit * TILE_ROWS] : 0.0f;
      }
    }
    return sum;
  }
};
