// A single input row times some tiles. The tensor cores would spend seven eighths of their scaling on rows
// that are not there, so here a lane takes a whole span of two weight rows by itself, with the same bits.
#pragma once

#include "kernels/cuda/tile_product.cuh"

constexpr int SPAN_LANES = TILE_ROWS / 2;

template <class Format>
INLINE Floats add_lone_group(Floats sums, const BlockPair& block, int group, const ActivationBlock& input,
                             int half) {
  constexpr int runs = Format::group_weights / 16;
  // Codes that fit a signed byte keep their bias, which comes off the sum instead.
  constexpr bool biased = Format::code_bits < 8 && Format::levels == 0;
  const uint4 tail = *reinterpret_cast<const uint4*>(&input.scale);  // scale, scaled_sum, half_sums
  const int low_sum = short(tail.z), high_sum = int(tail.z) >> 16;
  const int input_sum = runs == 2 ? low_sum + high_sum : half ? high_sum : low_sum;
  // Starting from ROUNDER's bits turns the integer sums into floats with one subtraction.
  int upper = bits_of(ROUNDER) - (biased ? Format::bias * input_sum : 0), lower = upper;
#pragma unroll
  for (int run = 0; run < runs; run++) {
    const int4 four = reinterpret_cast<const int4*>(input.codes)[half + run];
    const int words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int word = 0; word < 4; word++) {
      const Words codes = biased ? Format::codes(block, group * runs + run, word)
                                 : signed_codes<Format>(block, group * runs + run, word);
      upper = __dp4a(int(codes.x), words[word], upper);
      lower = __dp4a(int(codes.y), words[word], lower);
    }
  }
  const Floats products = from_bits(Words{u32(upper), u32(lower)}) - ROUNDER;
  const Floats scale = Format::scale(block, group) * from_bits(tail.x);
  sums = {fused(products.x, scale.x, sums.x), fused(products.y, scale.y, sums.y)};
  if constexpr (Format::has_minimum) {
    const Floats minimum = -Format::minimum(block, group);
    const float scaled_sum = runs == 2 ? from_bits(tail.y) : from_bits(tail.x) * float(input_sum);
    sums = {fused(minimum.x, scaled_sum, sums.x), fused(minimum.y, scaled_sum, sums.y)};
  }
  return sums;
}

template <class Format>
INLINE Floats lone_span(const u8* span, int pair, const u8* input, int width) {
  Floats sums = {};
  if constexpr (Format::quantized) {
    constexpr int size = Format::block_weights;
    // A short span repeats its first block and drops the result, since a branch would hold back the loads.
#pragma unroll
    for (int column = 0; column < SPAN; column += size) {
      const int start = column == 0 || column < width ? column : 0;
      const BlockPair block = {span + tile_bytes<Format>(start), pair};
      const ActivationBlock* inputs = reinterpret_cast<const ActivationBlock*>(input) + start / 32;
      Floats next = sums;
#pragma unroll
      for (int i = 0; i < size; i += Format::group_weights) {
        next = add_lone_group<Format>(next, block, i / Format::group_weights, inputs[i / 32], i / 16 % 2);
      }
      if (start == column) sums = next;
    }
  } else {
#pragma unroll 2
    for (int column = 0; column < width; column += 16) {
#pragma unroll
      for (int i = column; i < column + 16; i++) {
        const Floats weights = Format::value(BlockPair{span + tile_bytes<Format>(i), pair});
        const float value = reinterpret_cast<const float*>(input)[i];
        sums = {fused(weights.x, value, sums.x), fused(weights.y, value, sums.y)};
      }
    }
  }
  return sums;
}

// The whole block multiplies. Afterwards any thread may ask for any row's total.
struct LoneProduct {
  float* span_sums;  // [tiles][spans][16], in shared memory
  int spans;

  INLINE explicit LoneProduct(int columns)
      : span_sums(reinterpret_cast<float*>(shared_memory)), spans(divide_up(columns, SPAN)) {}

  template <class Format>
  INLINE void run(const u8* tiles, int count, int columns, const u8* input) const {
    const int pair = threadIdx.x % SPAN_LANES;
#pragma unroll 1
    for (int unit = threadIdx.x / SPAN_LANES; unit < count * spans; unit += blockDim.x / SPAN_LANES) {
      const int column = unit % spans * SPAN;
      const u8* span = tiles + unit / spans * tile_bytes<Format>(columns) + tile_bytes<Format>(column);
      const Floats sums =
          lone_span<Format>(span, pair, input + operand_bytes<Format>(column), min(SPAN, columns - column));
      *reinterpret_cast<float2*>(span_sums + unit * TILE_ROWS + 2 * pair) = {sums.x, sums.y};
    }
    __syncthreads();
  }

  INLINE float total(int row) const {
    float sum = 0;
    for (int span = 0; span < spans; span++)
      sum += span_sums[(row / TILE_ROWS * spans + span) * TILE_ROWS + row % TILE_ROWS];
    return sum;
  }
};

// A warp makes one block from a value each.
INLINE void quantize_warp(float value, ActivationBlock* block) {
  const auto neighbour = [&](int i) { return __shfl_sync(WHOLE_WARP, value, 4 * (lane_index() % 8) + i); };
  const float4 quarter = {neighbour(0), neighbour(1), neighbour(2), neighbour(3)};
  if (lane_index() < 8) quantize_quarters(quarter, block);
}
