#include "kernels/cpu/matmul.h"

#include <algorithm>

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
#include "kernels/cpu/span_product_avx2.h"
#else
#include "kernels/cpu/span_product.h"
#endif

namespace {

constexpr bool PORTABLE = LANES == 4;  // there, unrolling would only lengthen the build
constexpr int FLOAT_STEP = 8;          // columns of float weights that are widened at a time

template <class Format>
INLINE void add_floats(const u8* weights, const u8* const* inputs, int rows, int column,
                       Floats (*sums)[PARTS]) {
  constexpr int column_bytes = Format::block_bytes * TILE_ROWS;
  prefetch_ahead<Format, FLOAT_STEP * column_bytes>(weights);
#pragma GCC unroll 4
  for (int part = 0; part < PARTS; part++) {
    Floats values[FLOAT_STEP];
#pragma GCC unroll 8
    for (int i = 0; i < FLOAT_STEP; i++)
      values[i] = Format::value(BlockLanes{weights + i * column_bytes, part * LANES});
    for (int row = 0; row < rows; row++) {
      const float* input = reinterpret_cast<const float*>(inputs[row]) + column;
      Floats sum = sums[row][part];
#pragma GCC unroll 8
      for (int i = 0; i < FLOAT_STEP; i++) sum = fused(values[i], splat<Floats>(input[i]), sum);
      sums[row][part] = sum;
    }
  }
}

template <class Format, template <class> class Finder, int MaxRows>
void tile_product(const u8* tile, int columns, const u8* const* inputs, int row_count,
                  float (*out)[TILE_ROWS]) {
  const int rows = MaxRows == 1 ? 1 : row_count;  // a constant keeps a single row's sums in registers
  Floats sums[MaxRows][PARTS];
  for (int span = 0; span < columns; span += SPAN) {
#pragma GCC unroll 64
    for (int i = 0; i < MaxRows * PARTS; i++) {
      if (i < rows * PARTS) sums[i / PARTS][i % PARTS] = Floats{};  // a plain loop becomes a slow memset
    }
    const int length = std::min(SPAN, columns - span);
    if constexpr (Format::quantized) {
      add_span<Format, Finder, MaxRows>(tile, inputs, rows, span, length, sums);
    } else {
      for (int column = 0; column < length; column += FLOAT_STEP) {
        add_floats<Format>(tile + tile_bytes<Format>(column), inputs, rows, span + column, sums);
      }
    }
    tile += tile_bytes<Format>(SPAN);
    for (int row = 0; row < rows; row++) {
#pragma GCC unroll 4
      for (int part = 0; part < PARTS; part++) {
        float* total = out[row] + part * LANES;
        store(total, (span ? load<Floats>(total) : Floats{}) + sums[row][part]);
      }
    }
  }
}

template <class Format, template <class> class Finder>
void any_tile_product(const u8* tile, int columns, const u8* const* inputs, int rows,
                      float (*out)[TILE_ROWS]) {
  if constexpr (!PORTABLE) {
    if (rows == 1) return tile_product<Format, Finder, 1>(tile, columns, inputs, rows, out);
  }
  tile_product<Format, Finder, BATCH_ROWS>(tile, columns, inputs, rows, out);
}

void quantize_block(const float* values, ActivationBlock& block) {
  // Comparing bit patterns lets NaN and infinity win, so that they reach the logits through the scale.
  Ints largest = {};
  for (int i = 0; i < 32; i += LANES) {
    const Ints magnitude = load<Ints>(values + i) & 0x7FFFFFFF;
    largest = magnitude > largest ? magnitude : largest;
  }
  const float amax = from_bits(u32(largest_lane(largest)));
  block = {};
  if (amax < SMALLEST_AMAX) return;
  block.scale = amax / 127.0f;
  if (bits_of(amax) < 0x7F800000u) {
    const float inverse = 127.0f / amax;
    Ints sums = {};  // the first half's in the low 16 bits of each lane, the second half's above
    for (int i = 0; i < 32; i += LANES) {
      const Ints codes = (Ints)(bits_of(load<Floats>(values + i) * inverse + ROUNDER) - bits_of(ROUNDER));
      store_codes(block.codes + i, codes);
      sums += i < 16 ? codes : codes * 65536;
    }
    const int both = merge_lanes(sums, [](Ints a, Ints b) { return a + b; });
    block.half_sums[0] = short(both);
    block.half_sums[1] = (both - short(both)) / 65536;
  }
  block.scaled_sum = block.scale * float(block.half_sums[0] + block.half_sums[1]);
}

template <class Format>
void dequantize_block(const u8* weights, int row, float scale, float* out) {
  const int lane = row % LANES;
  if constexpr (Format::quantized) {
    const Slices<Format, PlainFinder> block(weights);
#pragma GCC unroll 1
    for (int first = 0; first < Format::block_weights; first += 4) {
      const auto lanes = block.lanes(first / block.weights, row - lane);
      const int group = first / Format::group_weights;
      const u32 codes = Format::codes(lanes, first / 16, first / 4 % 4)[lane];
      for (int i = 0; i < 4; i++) {
        float value = Format::scale(lanes, group)[lane] * float(int(codes >> (8 * i) & 255) - Format::bias);
        if constexpr (Format::has_minimum) value -= Format::minimum(lanes, group)[lane];
        out[first + i] = value * scale;
      }
    }
  } else {
    *out = Format::value(BlockLanes{weights, row - lane})[lane] * scale;
  }
}

}  // namespace

void quantize(const float* values, int count, ActivationBlock* blocks) {
  for (int block = 0; block < count / 32; block++) quantize_block(values + 32 * block, blocks[block]);
}

// levels: 16 of them. grid: as many entries as the format has.
EXPORT void set_codebook(int type, const signed char* levels, const u32* grid) {
  with_format(type, [&](auto format) {
    using Format = decltype(format);
    if constexpr (requires { requires Format::levels > 0; }) {
      for (int i = 0; i < 64; i++) level_table<Format>[i] = levels[i % Format::levels] + Format::bias;
      if constexpr (Format::grid_entries > 0) grid_table<Format>.fill(grid);
    }
  });
}

MatrixKernel::MatrixKernel(int type, int columns) {
  with_format(type, [&](auto format) {
    using Format = decltype(format);
    product = any_tile_product<Format, PlainFinder>;
#if defined(__AVX512VNNI__)
    if constexpr (requires { Format::entry_weights; }) {
      if (__builtin_cpu_supports("avx512vbmi")) product = any_tile_product<Format, VbmiFinder>;
    }
#endif
    tile_bytes = ::tile_bytes<Format>(columns);
    operand_bytes = ::operand_bytes<Format>(columns);
    quantized = Format::quantized;
  });
}

void dequantize_row(int type, const u8* matrix, int columns, int row, float scale, float* out) {
  with_format(type, [&](auto format) {
    using Format = decltype(format);
    const u8* tile = matrix + row / TILE_ROWS * tile_bytes<Format>(columns);
    for (int column = 0; column < columns; column += Format::block_weights) {
      dequantize_block<Format>(tile + tile_bytes<Format>(column), row % TILE_ROWS, scale, out + column);
    }
  });
}
