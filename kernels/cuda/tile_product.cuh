// One warp multiplies a tile of 16 weight rows by up to 8 * Batches input rows, to the arithmetic contract.
// Quantized weights run on the int8 tensor cores for any number of rows: their integer sums are exact.
// Lane 4 * pair + column holds sums[batch] = {(2 pair, i), (2 pair, i + 1), (2 pair + 1, i), (2 pair + 1, i + 1)}
// as (weight row, input row), with i = 8 * batch + 2 * column.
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
INLINE Words operator^(Words a, u32 b) { return {a.x ^ b, a.y ^ b}; }
INLINE Words operator+(Words a, u32 b) { return {a.x + b, a.y + b}; }
INLINE Words operator|(Words a, Words b) { return {a.x | b.x, a.y | b.y}; }
INLINE Floats operator*(Floats a, Floats b) { return {a.x * b.x, a.y * b.y}; }
INLINE Floats operator-(Floats a, float b) { return {a.x - b, a.y - b}; }
INLINE Floats from_bits(Words a) { return {from_bits(a.x), from_bits(a.y)}; }
// For values under 2^23. The conversion instruction is several times slower.
INLINE Floats to_float(Words a) { return from_bits(a ^ 0x4B000000u) - 0x1p23f; }

#include "kernels/formats.h"

struct BlockPair {
  const u8* start;
  int pair;

  INLINE Words word(int offset) const {
    const uint2 both = *reinterpret_cast<const uint2*>(start + offset * TILE_ROWS + 8 * pair);
    return {both.x, both.y};
  }
  INLINE u32 halves(int offset) const { return *reinterpret_cast<const u32*>(start + offset * TILE_ROWS + 4 * pair); }
  INLINE Floats half(int offset) const { return {from_half(halves(offset) & 0xFFFF), from_half(halves(offset) >> 16)}; }
  INLINE Floats bfloat(int offset) const { return from_bits(Words{halves(offset) << 16, halves(offset) & 0xFFFF0000u}); }
};

// A stage is the columns that pass through shared memory at a time. launches.py sizes the same.
constexpr int INPUT_STRIDE = 400;  // a stage of one input row, padded so that eight rows share no bank

template <class Format>
struct Stage {
  static constexpr int columns = Format::quantized ? SPAN : 64;
  static constexpr int bytes = columns / Format::block_weights * Format::block_bytes * TILE_ROWS;
  static constexpr int loads = (bytes + 511) / 512;

  // Loading and storing are apart so that other work can hide the loads' latency.
  INLINE void load(const u8* tile, int column, int end) {
    const uint4* source = reinterpret_cast<const uint4*>(tile + tile_bytes<Format>(column));
    const int present = tile_bytes<Format>(min(columns, end - column)) / 16;
#pragma unroll
    for (int i = 0; i < loads; i++) {
      if (32 * i + lane_index() < present) pieces[i] = __ldg(source + 32 * i + lane_index());
    }
  }
  INLINE void store(u8* shared) const {
#pragma unroll
    for (int i = 0; i < loads; i++) {
      if (32 * i + lane_index() < bytes / 16) reinterpret_cast<uint4*>(shared)[32 * i + lane_index()] = pieces[i];
    }
  }

  uint4 pieces[loads];
};

// sums += 16 x 16 weight codes times 16 x 8 activation codes
INLINE void multiply_run(Words weights, u32 inputs, int (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(weights.x), "r"(weights.y), "r"(inputs));
#else
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(weights.x), "r"(inputs));
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+r"(sums[2]), "+r"(sums[3])
      : "r"(weights.y), "r"(inputs));
#endif
}

INLINE void multiply_runs(const Words (&weights)[1], const u32* inputs, int (&sums)[4]) {
  multiply_run(weights[0], inputs[0], sums);
}

INLINE void multiply_runs(const Words (&weights)[2], const u32* inputs, int (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(weights[0].x), "r"(weights[0].y), "r"(weights[1].x), "r"(weights[1].y), "r"(inputs[0]), "r"(inputs[4]));
#else
  multiply_run(weights[0], inputs[0], sums);
  multiply_run(weights[1], inputs[4], sums);
#endif
}

// The staged input rows. With one batch, only `rows` of them exist.
template <int Batches>
struct StagedInputs {
  const u8* start;
  int rows;

  INLINE const u8* row(int index) const { return start + (Batches == 1 ? min(index, rows - 1) : index) * INPUT_STRIDE; }
};

template <class Format, int Batches>
INLINE void add_block(BlockPair block, StagedInputs<Batches> inputs, int first_column, float (&sums)[Batches][4]) {
  constexpr int runs = Format::group_weights / 16;
  const int column = lane_index() % 4;
#pragma unroll
  for (int group = 0; group < Format::block_weights / Format::group_weights; group++) {
    Words codes[runs];
#pragma unroll
    for (int run = 0; run < runs; run++) {
      codes[run] = Format::codes(block, group * runs + run, column);
      if constexpr (Format::bias != 0) codes[run] = (codes[run] + (128 - Format::bias) * 0x01010101u) ^ 0x80808080u;
    }
    const Floats scale = Format::scale(block, group);
    Floats minimum = {};
    if constexpr (Format::has_minimum) minimum = Format::minimum(block, group);
    const int index = first_column / 32 + group * runs / 2;
#pragma unroll
    for (int batch = 0; batch < Batches; batch++) {
      if (batch > 0 && 8 * batch >= inputs.rows) break;
      const auto input = [&](int row) { return reinterpret_cast<const ActivationBlock*>(inputs.row(8 * batch + row)) + index; };
      // Starting from ROUNDER's bits turns the integer sums into floats with one subtraction.
      const int start = bits_of(ROUNDER);
      int products[4] = {start, start, start, start};
      multiply_runs(codes, reinterpret_cast<const u32*>(input(block.pair)->codes) + 4 * (group * runs % 2) + column, products);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float2 factors = *reinterpret_cast<const float2*>(&input(2 * column + i % 2)->scale);
        float& sum = sums[batch][i];
        sum = fused(from_bits(u32(products[i])) - ROUNDER, (i < 2 ? scale.x : scale.y) * factors.x, sum);
        if constexpr (Format::has_minimum) sum = fused(-(i < 2 ? minimum.x : minimum.y), factors.y, sum);
      }
    }
  }
}

template <class Format, int Batches>
INLINE void add_float_column(BlockPair block, StagedInputs<Batches> inputs, int column, float (&sums)[Batches][4]) {
  const Floats weights = Format::value(block);
#pragma unroll
  for (int batch = 0; batch < Batches; batch++) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float* input = reinterpret_cast<const float*>(inputs.row(8 * batch + 2 * (lane_index() % 4) + i % 2));
      sums[batch][i] = fused(i < 2 ? weights.x : weights.y, input[column], sums[batch][i]);
    }
  }
}

template <class Format, int Batches>
INLINE void add_stage(const u8* weights, StagedInputs<Batches> inputs, int columns, float (&sums)[Batches][4]) {
#pragma unroll(Format::block_weights == SPAN ? 1 : 8)
  for (int column = 0; column < columns; column += Format::block_weights) {
    const BlockPair block = {weights + tile_bytes<Format>(column), lane_index() / 4};
    if constexpr (Format::quantized) {
      add_block<Format>(block, inputs, column, sums);
    } else {
      add_float_column<Format>(block, inputs, column, sums);
    }
  }
}
