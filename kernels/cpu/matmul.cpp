#include "kernels/cpu/matmul.h"

#include <algorithm>

#include "kernels/cpu/grid_lanes.h"

namespace {

// Hardware prefetchers stop at page ends and keep too few lines in flight to fill a core's share of the bus.
// A block's last bytes may be needed first, so the distance grows with the block.
template <class Format>
constexpr int PREFETCH_DISTANCE = std::max(4096, Format::block_bytes * TILE_ROWS + 3072);
constexpr int INTO_L2 = 2;  // which can have more lines in flight than L1

template <class Format, int Bytes>
INLINE void prefetch_ahead(const u8* start) {
#pragma GCC unroll 16
  for (int offset = 0; offset < Bytes; offset += 64) {
    __builtin_prefetch(start + PREFETCH_DISTANCE<Format> + offset, 0, INTO_L2);
  }
}

// The same pointer, but the compiler cannot use it before `sum` is known. Left alone, it gathers all of a
// block's prefetches into one burst, which is more than a core can have in flight.
INLINE const u8* not_before([[maybe_unused]] Floats sum, const u8* pointer) {
#if defined(__AVX2__)
  asm("" : "+r"(pointer) : "v"(sum));
#endif
  return pointer;
}

constexpr bool PORTABLE = LANES == 4;  // there, unrolling would only lengthen the build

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
    Floats sum = fused(to_float(products), scale * input.scale, sums[row][part]);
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
    unrolled<groups>([&](auto group) __attribute__((always_inline)) {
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
    unrolled<Block::at_once>([&](auto index) __attribute__((always_inline)) {
      add_slice<Format>(block, first + index, inputs, rows, column, sums);
    });
  }
}

constexpr int FLOAT_STEP = 8;  // columns of float weights that are widened at a time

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
  constexpr int step = Format::quantized ? Format::block_weights : FLOAT_STEP;
  const int rows = MaxRows == 1 ? 1 : row_count;  // a constant keeps a single row's sums in registers
  Floats sums[MaxRows][PARTS];
  for (int span = 0; span < columns; span += SPAN) {
#pragma GCC unroll 64
    for (int i = 0; i < MaxRows * PARTS; i++) {
      if (i < rows * PARTS) sums[i / PARTS][i % PARTS] = Floats{};  // a plain loop becomes a slow memset
    }
    for (int column = span; column < std::min(span + SPAN, columns); column += step) {
      if constexpr (Format::quantized) {
        add_block<Format>(Slices<Format, Finder>(tile), inputs, rows, column, sums);
      } else {
        add_floats<Format>(tile, inputs, rows, column, sums);
      }
      tile += tile_bytes<Format>(step);
    }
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
    if constexpr (requires {
                    requires Format::levels >
                    0;
                  }) {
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
