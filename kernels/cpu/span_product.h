// A span of a quantized tile times input rows, one row after the other. AVX2 has span_product_avx2.h instead.
#pragma once

#include "kernels/cpu/grid_lanes.h"
#include "kernels/cpu/prefetch.h"

// The same pointer, but the compiler cannot use it before `sum` is known. Left alone, it gathers all of a
// block's prefetches into one burst, which is more than a core can have in flight.
INLINE const u8* not_before([[maybe_unused]] Floats sum, const u8* pointer) {
#if defined(__AVX2__)
  asm("" : "+r"(pointer) : "v"(sum));
#endif
  return pointer;
}

// Adds one group of a block's weights to sums[row][part]. It is unpacked once for all rows.
template <class Format, class Lanes>
INLINE void add_group(const Lanes& block, int group, const u8* const* inputs, int rows, int column,
                      Floats (*sums)[PARTS]) {
  constexpr int words = Format::group_weights / 4;
  const int first_run = group * (Format::group_weights / 16), half = first_run & 1, part = block.row / LANES;
  const i64 input_offset = i64(column / 32 + (first_run >> 1)) * sizeof(ActivationBlock);
  Words codes[words];
#pragma GCC unroll 8
  for (int word = 0; word < words; word++) codes[word] = Format::codes(block, first_run + word / 4, word % 4);
  const Floats scale = Format::scale(block, group);
  Floats minimum = {};
  if constexpr (Format::has_minimum) minimum = Format::minimum(block, group);
  for (int row = 0; row < rows; row++) {
    const auto& input = *reinterpret_cast<const ActivationBlock*>(inputs[row] + input_offset);
    const Ints products = dot<Format>(codes, input, half);
    Floats sum = fused(to_float(products) * scale, splat<Floats>(input.scale), sums[row][part]);
    if constexpr (Format::has_minimum) {
      const float scaled_sum = words == 8 ? input.scaled_sum : input.scale * float(input.half_sums[half]);
      sum = fused(-minimum, splat<Floats>(scaled_sum), sum);
    }
    sums[row][part] = sum;
  }
}

template <class Format, class Block>
INLINE void add_slice(const Block& block, int slice, const u8* const* inputs, int rows, int column,
                      Floats (*sums)[PARTS]) {
  constexpr int groups = Block::weights / Format::group_weights;
  constexpr int bytes = Format::block_bytes * TILE_ROWS / Block::count;
  prefetch_ahead<Format, bytes>(not_before(sums[0][0], block.start) + slice * bytes);
#if defined(__AVX2__)
#pragma GCC unroll 2
#else
#pragma GCC unroll 1
#endif
  for (int part = 0; part < PARTS; part++) {
    const auto lanes = block.lanes(slice, part * LANES);
    unrolled<groups>([&](auto group) INLINED {
      add_group<Format>(lanes, slice * groups + group, inputs, rows, column, sums);
    });
  }
}

template <class Format, class Block>
INLINE void add_block(const Block& block, const u8* const* inputs, int rows, int column,
                      Floats (*sums)[PARTS]) {
#pragma GCC unroll 1
  for (int step = 0; step < Block::count / Block::at_once; step++) {
    const int first = Block::at_once == Block::count ? 0 : step * Block::at_once;
    unrolled<Block::at_once>(
        [&](auto index) INLINED { add_slice<Format>(block, first + index, inputs, rows, column, sums); });
  }
}

// Adds the products of `columns` columns, from `first` on, to sums[row][part].
template <class Format, template <class> class Finder, int MaxRows>
INLINE void add_span(const u8* weights, const u8* const* inputs, int rows, int first, int columns,
                     Floats (*sums)[PARTS]) {
  for (int column = first; column < first + columns; column += Format::block_weights) {
    add_block<Format>(Slices<Format, Finder>(weights), inputs, rows, column, sums);
    weights += tile_bytes<Format>(Format::block_weights);
  }
}
