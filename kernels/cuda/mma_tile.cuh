// One warp multiplies a span of 16 weight rows by 8 input rows, to the arithmetic contract.
// Quantized weights run on the int8 tensor cores for any number of rows: their integer sums are exact.
// Lane 4 * pair + column holds sums = {(2 pair, i), (2 pair, i + 1), (2 pair + 1, i), (2 pair + 1, i + 1)}
// as (weight row, input row), with i = 2 * column.
#pragma once

#include "kernels/cuda/common.cuh"

// A field of two adjacent weight rows.
template <class T>
struct Pair {
  T x, y;
};
using Words = Pair<u32>;
using Floats = Pair<float>;

INLINE Words operator>>(Words a, int shift) { return {a.x >> shift, a.y >> shift}; }
INLINE Words operator<<(Words a, int shift) { return {a.x << shift, a.y << shift}; }
INLINE Words operator&(Words a, u32 b) { return {a.x & b, a.y & b}; }
INLINE Words operator|(Words a, u32 b) { return {a.x | b, a.y | b}; }
INLINE Words operator^(Words a, u32 b) { return {a.x ^ b, a.y ^ b}; }
INLINE Words operator+(Words a, u32 b) { return {a.x + b, a.y + b}; }
INLINE Words operator^(Words a, Words b) { return {a.x ^ b.x, a.y ^ b.y}; }
INLINE Words operator|(Words a, Words b) { return {a.x | b.x, a.y | b.y}; }
INLINE Words operator+(Words a, Words b) { return {a.x + b.x, a.y + b.y}; }
INLINE Words operator-(u32 a, Words b) { return {a - b.x, a - b.y}; }
INLINE Words operator*(Words a, u32 b) { return {a.x * b, a.y * b}; }
INLINE Words operator*(Words a, Words b) { return {a.x * b.x, a.y * b.y}; }
INLINE Floats operator*(Floats a, Floats b) { return {a.x * b.x, a.y * b.y}; }
INLINE Floats operator*(Floats a, float b) { return {a.x * b, a.y * b}; }
INLINE Floats operator-(Floats a) { return {-a.x, -a.y}; }
INLINE Floats operator-(Floats a, float b) { return {a.x - b, a.y - b}; }
INLINE Floats from_bits(Words a) { return {from_bits(a.x), from_bits(a.y)}; }
// For values under 2^23. The conversion instruction is several times slower.
INLINE Floats to_float(Words a) { return from_bits(a ^ 0x4B000000u) - 0x1p23f; }

#include "kernels/cuda/folded_q3_k.cuh"
#include "kernels/quant/formats.h"

// modules.py lists the codebooks: four words of signed levels, then the grid.
#define CODEBOOK(Format, a, b, c, d, ...)                     \
  __device__ const u32 Format##_GRID[] = {__VA_ARGS__};       \
  INLINE const u32* grid_of(Format) { return Format##_GRID; } \
  INLINE uint4 levels_of(Format) { return {a, b, c, d}; }
CODEBOOKS

// The bytes that the four low nibbles name. Unlike __byte_perm, it spends nothing on clearing their top bits.
INLINE u32 pick_bytes(u32 low, u32 high, u32 nibbles) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(nibbles));
  return picked;
}

// These levels have no bias, as the products take signed codes. The calls for a word's low and high nibbles
// share all but the last step.
template <class Format>
INLINE u32 look_up_levels(Format format, u32 numbers, int high) {
  if constexpr (Format::entry_weights == 4) return numbers;  // see with_signs()
  const uint4 table = levels_of(format);
  const u32 low_bits = numbers & 0x77777777u, choices = 0x32103210u | (numbers >> 1 & 0x44444444u);
  const auto four = [&](int shift) {
    if constexpr (Format::levels == 8) return pick_bytes(table.x, table.y, numbers >> shift);
    return pick_bytes(pick_bytes(table.x, table.y, low_bits >> shift),
                      pick_bytes(table.z, table.w, low_bits >> shift), choices >> shift);
  };
  return pick_bytes(four(0), four(16), high ? 0x7531 : 0x6420);
}

// An entry of four weights has room for their levels, so a GPU's grid holds those. None is zero.
template <class Format>
INLINE u32 with_signs(u32 entry, u32 signs) {
  signs &= Format::sign_bits;
  if constexpr (Format::entry_weights == 4) return (entry ^ signs * 255) + signs;
  return entry | signs;
}

// Completes the B of formats.h for one weight row. Block has word, half_bits and byte.
template <class Block>
struct RowBlock {
  INLINE const Block& self() const { return *static_cast<const Block*>(this); }
  INLINE float half(int offset) const { return from_half(self().half_bits(offset)); }
  INLINE float bfloat(int offset) const { return from_bits(self().half_bits(offset) << 16); }

  template <class Format>
  static INLINE u32 level(Format format, u32 numbers, int high) {
    return look_up_levels(format, numbers, high);
  }
  template <class Format>
  INLINE u32 signed_entry(Format format, u32 slice, u32 entry, u32 signs) const {
    return with_signs<Format>(Block::grid_entry(format, Format::index(self(), slice, entry)), signs);
  }
  template <class Format>
  static INLINE u32 grid_entry(Format format, u32 index) {
    return __ldg(grid_of(format) + index);
  }
  static INLINE u32 top_bit_everywhere(u32 word) { return int(word) >> 31; }
};

struct BlockPair {
  const u8* start;
  int pair;

  INLINE Words word(int offset) const {
    const uint2 both = *reinterpret_cast<const uint2*>(start + offset * TILE_ROWS + 8 * pair);
    return {both.x, both.y};
  }
  INLINE u32 halves(int offset) const {
    return *reinterpret_cast<const u32*>(start + offset * TILE_ROWS + 4 * pair);
  }
  INLINE Floats half(int offset) const {
    return {from_half(halves(offset) & 0xFFFF), from_half(halves(offset) >> 16)};
  }
  INLINE Floats bfloat(int offset) const {
    return from_bits(Words{halves(offset) << 16, halves(offset) & 0xFFFF0000u});
  }
  INLINE Words half_bits(int offset) const { return {halves(offset) & 0xFFFF, halves(offset) >> 16}; }
  INLINE Words byte(int offset) const {
    const u32 both = *reinterpret_cast<const u16*>(start + offset * TILE_ROWS + 2 * pair);
    return {both & 255, both >> 8};
  }

  template <class Format>
  static INLINE Words level(Format format, Words numbers, int high) {
    return {look_up_levels(format, numbers.x, high), look_up_levels(format, numbers.y, high)};
  }
  template <class Format>
  INLINE Words signed_entry(Format format, u32 slice, u32 entry, Words signs) const {
    const Words index = Format::index(*this, slice, entry);
    return {with_signs<Format>(__ldg(grid_of(format) + index.x), signs.x),
            with_signs<Format>(__ldg(grid_of(format) + index.y), signs.y)};
  }
  static INLINE Words top_bit_everywhere(Words word) {
    return {u32(int(word.x) >> 31), u32(int(word.y) >> 31)};
  }
};

template <class Format, class Block>
INLINE auto signed_codes(const Block& block, int run, int word) {
  const auto codes = Format::codes(block, run, word);
  if constexpr (Format::bias == 0 || Format::levels > 0) return codes;
  return (codes + (128 - Format::bias) * 0x01010101u) ^ 0x80808080u;
}

// sums += a 16-row matrix of codes times one of 8 columns, over one or two runs of 16.
// The fragments are tall[run][upper or lower eight rows] and narrow[run].
template <int Runs>
INLINE void multiply_runs(const u32* tall, const u32* narrow, int (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Runs == 2) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(tall[0]), "r"(tall[1]), "r"(tall[2]), "r"(tall[3]), "r"(narrow[0]), "r"(narrow[1]));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(tall[0]), "r"(tall[1]), "r"(narrow[0]));
  }
#else
#pragma unroll
  for (int i = 0; i < 2 * Runs; i++) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
        : "r"(tall[i]), "r"(narrow[i / 2]));
  }
#endif
}

// A group's integer sum times the weights' scale, rounded once. The sum has started from ROUNDER's bits, so
// it needs no conversion. No format's scale has over 22 bits, so its product with ROUNDER is exact.
INLINE float scaled_product(int sum, float scale) {
  return fused(from_bits(u32(sum)), scale, scale * -ROUNDER);
}

// The three of the eight input rows that a lane reads.
struct LaneInputs {
  const u8* for_codes;
  const u8* for_sums[2];

  template <class RowAt>
  INLINE explicit LaneInputs(RowAt row_at)
      : for_codes(row_at(lane_index() / 4)),
        for_sums{row_at(2 * (lane_index() % 4)), row_at(2 * (lane_index() % 4) + 1)} {}
};

// One group of a span, unpacked to signed codes.
template <class Format>
struct GroupWeights {
  static constexpr int runs = Format::group_weights / 16;

  // The block starts at `block_column` of the span.
  INLINE GroupWeights(const u8* span, int block_column, int group)
      : input_block(block_column / 32 + group * runs / 2), half(group * runs % 2) {
    const BlockPair block = {span + tile_bytes<Format>(block_column), lane_index() / 4};
#pragma unroll
    for (int run = 0; run < runs; run++) {
      const Words both = signed_codes<Format>(block, group * runs + run, lane_index() % 4);
      codes[2 * run] = both.x, codes[2 * run + 1] = both.y;
    }
    scale = Format::scale(block, group);
    if constexpr (Format::has_minimum) minimum = Format::minimum(block, group);
  }

  INLINE void add_to(float (&sums)[4], const LaneInputs& inputs) const {
    const auto block_of = [&](const u8* row) {
      return reinterpret_cast<const ActivationBlock*>(row) + input_block;
    };
    const int start = bits_of(ROUNDER);
    int products[4] = {start, start, start, start};
    const u32* input_words = reinterpret_cast<const u32*>(block_of(inputs.for_codes)->codes);
    u32 input_codes[runs];
#pragma unroll
    for (int run = 0; run < runs; run++) input_codes[run] = input_words[4 * (half + run) + lane_index() % 4];
    multiply_runs<runs>(codes, input_codes, products);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const ActivationBlock* input = block_of(inputs.for_sums[i % 2]);
      float2 factors = *reinterpret_cast<const float2*>(&input->scale);
      if constexpr (Format::has_minimum && runs == 1) factors.y = factors.x * float(input->half_sums[half]);
      sums[i] = fused(scaled_product(products[i], i < 2 ? scale.x : scale.y), factors.x, sums[i]);
      if constexpr (Format::has_minimum)
        sums[i] = fused(-(i < 2 ? minimum.x : minimum.y), factors.y, sums[i]);
    }
  }

  int input_block, half;
  u32 codes[2 * runs];
  Floats scale;
  Floats minimum;
};

// Calls action(weights) for each group of a span of `width` columns. Only small blocks make short spans.
// A branch between groups would keep their latencies from overlapping, so a whole span has none.
template <class Format, class Action>
INLINE void each_group(const u8* span, int width, Action action) {
  constexpr int size = Format::block_weights;
  const auto whole_block = [&](int column) {
#pragma unroll
    for (int group = 0; group < size / Format::group_weights; group++)
      action(GroupWeights<Format>(span, column, group));
  };
  if (size == SPAN || width == SPAN) {
#pragma unroll
    for (int column = 0; column < SPAN; column += size) whole_block(column);
  } else {
#pragma unroll 1
    for (int column = 0; column < width; column += size) whole_block(column);
  }
}

template <class Format>
INLINE void add_float_span(const u8* span, const LaneInputs& inputs, int width, float (&sums)[4]) {
#pragma unroll 4
  for (int column = 0; column < width; column += 4) {
    float4 values[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
      values[i] = load4(reinterpret_cast<const float*>(inputs.for_sums[i]) + column);
    Floats weights[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      weights[i] = Format::value(BlockPair{span + tile_bytes<Format>(column + i), lane_index() / 4});
    const float4 rows[2] = {{weights[0].x, weights[1].x, weights[2].x, weights[3].x},
                            {weights[0].y, weights[1].y, weights[2].y, weights[3].y}};
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = add_products(rows[i / 2], values[i % 2], sums[i]);
  }
}

// The trunk's BF16 weights run on the tensor cores, with their inputs rounded to BF16. The experts' cannot,
// as they must agree with the CPU, and older cards lack the instruction.
struct TensorBF16 : BF16 {};

template <class Format>
constexpr bool ON_TENSOR_CORES = false;
template <>
constexpr bool ON_TENSOR_CORES<TensorBF16> = __CUDA_ARCH__ >= 800;

INLINE uint2 to_bfloats(float4 values) {
  uint2 packed = {};
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed.x) : "f"(values.y), "f"(values.x));
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed.y) : "f"(values.w), "f"(values.z));
#endif
  return packed;
}

// Like multiply_runs, for one run of BF16.
INLINE void multiply_bfloats(const u32 (&tall)[4], uint2 narrow, float& a, float& b, float& c, float& d) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(a), "+f"(b), "+f"(c), "+f"(d)
      : "r"(tall[0]), "r"(tall[1]), "r"(tall[2]), "r"(tall[3]), "r"(narrow.x), "r"(narrow.y));
#endif
}

// Sixteen columns of a tile. A lane has four of them, from 4 * (lane % 4) on.
struct BfloatWeights {
  u32 fragment[4];

  // Each word is a column of the lane's two rows.
  static INLINE uint4 load(const u8* span, int column) {
    const BlockPair block = {span + tile_bytes<BF16>(column + 4 * (lane_index() % 4)), lane_index() / 4};
    return {block.halves(0), block.halves(2), block.halves(4), block.halves(6)};
  }

  BfloatWeights() = default;
  INLINE explicit BfloatWeights(uint4 columns)
      : fragment{__byte_perm(columns.x, columns.y, 0x5410), __byte_perm(columns.x, columns.y, 0x7632),
                 __byte_perm(columns.z, columns.w, 0x5410), __byte_perm(columns.z, columns.w, 0x7632)} {}
  INLINE BfloatWeights(const u8* span, int column) : BfloatWeights(load(span, column)) {}

  // `inputs` are the same columns of input row lane / 4.
  INLINE void add_to(float (&sums)[4], uint2 inputs) const {
    multiply_bfloats(fragment, inputs, sums[0], sums[1], sums[2], sums[3]);
  }
};
