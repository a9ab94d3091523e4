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

  // Past L1, whose lines may be older than a kernel that has started early.
  template <class Field>
  INLINE void each_field(const u8* start, int row, int begin, int end) {
#pragma unroll
    for (int offset = begin; offset < end; offset += sizeof(Field)) {
      fields[offset] = __ldcg(reinterpret_cast<const Field*>(start + offset * TILE_ROWS) + row);
    }
  }

  INLINE u32 word(int offset) const { return fields[offset]; }
  INLINE u32 half_bits(int offset) const { return word(offset); }
  INLINE u32 byte(int offset) const { return word(offset); }

  // `input` is the first row's block, and the group takes its `half` or all of it.
  template <int Rows>
  INLINE void add_group(float (&sums)[Rows], int group, const u8* input, int stride, int half) const {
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
  HeldBlock<Format> blocks[SPAN / size];
  int width;

  INLINE int start_of(int i) const { return i == 0 || i * size < width ? i * size : 0; }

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
        blocks[i].add_group(next, j / Format::group_weights,
                            input + operand_bytes<Format>(start_of(i)) + operand_bytes<Format>(j), stride,
                            j / 16 % 2);
      }
#pragma unroll
      for (int row = 0; row < Rows; row++) sums[row] = start_of(i) == i * size ? next[row] : sums[row];
    }
  }
};

// Floats are too many to hold.
template <class Format>
struct GemvSpan<Format, false> {
  const u8* span;
  int lane, width;

  template <int Rows>
  INLINE void add_to(float (&sums)[Rows], const u8* input, int stride) const {
#pragma unroll 1
    for (int column = 0; column < width; column += 16) {
#pragma unroll
      for (int i = column; i < column + 16; i++) {
        const Floats pair = Format::value(BlockPair{span + tile_bytes<Format>(i), lane / 2});
#pragma unroll
        for (int row = 0; row < Rows; row++) {
          sums[row] = fused(lane % 2 ? pair.y : pair.x,
                            reinterpret_cast<const float*>(input + row * stride)[i], sums[row]);
        }
      }
    }
  }
};

// The whole block multiplies. Afterwards any thread may ask for any total.
// Shared memory: [input rows][tiles][spans][16] floats, then the quantized input rows.
struct Gemv {
  int columns, spans, units;  // a unit is one span of one tile

  INLINE Gemv(int columns, int tiles)
      : columns(columns), spans(divide_up(columns, SPAN)), units(tiles * spans) {}

  INLINE float* sums(int input_row) const {
    return reinterpret_cast<float*>(shared_memory) + input_row * units * TILE_ROWS;
  }

  // The rows lie at `inputs`, and may be read after await_inputs().
  template <class Format, int Rows = 1, class Await>
  INLINE void run(const u8* tiles, const u8* inputs, Await await_inputs) const {
    const int stride = operand_bytes<Format>(columns), lane = threadIdx.x % TILE_ROWS;
    u8* staged = reinterpret_cast<u8*>(sums(Rows));
#pragma unroll 1
    for (int first = 0; first < units; first += blockDim.x / TILE_ROWS) {
      const int unit = min(first + int(threadIdx.x) / TILE_ROWS, units - 1), column = unit % spans * SPAN;
      const u8* start = tiles + unit / spans * tile_bytes<Format>(columns) + tile_bytes<Format>(column);
      const GemvSpan<Format> span = {start, lane, min(SPAN, columns - column)};
      if (first == 0) await_inputs();
      if (first == 0 && Format::quantized) {
#pragma unroll 1
        for (int i = 16 * threadIdx.x; i < Rows * stride; i += 16 * blockDim.x)
          start_copy(staged + i, inputs + i);
        finish_copies();
        __syncthreads();
      }
      float own[Rows] = {};
      span.add_to(own, (Format::quantized ? staged : inputs) + operand_bytes<Format>(column), stride);
#pragma unroll
      for (int row = 0; row < Rows; row++) sums(row)[unit * TILE_ROWS + lane] = own[row];
    }
    __syncthreads();
  }

  INLINE float total(int input_row, int weight_row) const {
    const float* own = sums(input_row) + weight_row / TILE_ROWS * spans * TILE_ROWS + weight_row % TILE_ROWS;
    float sum = 0;
#pragma unroll 4
    for (int span = 0; span < spans; span++) sum += own[span * TILE_ROWS];
    return sum;
  }
};
