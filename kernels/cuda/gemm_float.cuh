// The GEMM's products for weights that are floats.
#pragma once

#include "kernels/cuda/gemm_warp.cuh"

// One weight, in a register.
struct HeldFloat : RowBlock<HeldFloat> {
  u32 bits;

  INLINE u32 word(int) const { return bits; }
  INLINE u32 half_bits(int) const { return bits; }
};

// Half a warp asks L2 for a tile's weights, a span after the stage at `column`. That stage ends at `end`.
template <class Format>
INLINE void prefetch_floats(const u8* end, int column, int columns) {
  constexpr int stage_bytes = tile_bytes<Format>(32);
  const int offset = 128 * (lane_index() % TILE_ROWS);
  if (offset < stage_bytes && column + SPAN < columns)
    prefetch_line(end + tile_bytes<Format>(SPAN) - stage_bytes + offset);
}

// In fp32 and column by column, as the arithmetic contract has it.
template <class Format>
class FloatProduct {
 public:
  static constexpr int stage_columns = 32, input_stride = 4 * stage_columns + 16;

  struct Staged {
    float values[stage_columns][32];
  };

  INLINE FloatProduct(const WarpWeights& weights, int, Staged& staged, const u8* inputs)
      : next_(weights.tile(lane_index() / TILE_ROWS) + lane_index() % TILE_ROWS * Format::block_bytes),
        staged_(staged),
        inputs_(inputs + lane_index() / 4 * input_stride) {
    load();
  }

  INLINE void advance(int column, int columns) {
#pragma unroll
    for (int i = 0; i < stage_columns; i++) staged_.values[i][lane_index()] = Format::value(held_[i]);
    prefetch_floats<Format>(next_, column, columns);
    if (column + stage_columns < columns) load();
  }

  template <int Eights>
  INLINE void multiply(int buffer, int, WarpSums& sums) const {
#pragma unroll 1
    for (int column = 0; column < stage_columns; column += 4) {
      const float* first = &staged_.values[column][4 * (lane_index() % 4)];
      const LaneWeights a(first), b(first + 32), c(first + 64), d(first + 96);
#pragma unroll
      for (int row = 0; row < Eights; row++) {
        const float4 values =
            load4(reinterpret_cast<const float*>(inputs_ + buffer + 8 * row * input_stride) + column);
#pragma unroll
        for (int i = 0; i < 8; i++) {
          float& sum = sums[row][i];
          sum = add_products({a.of[i], b.of[i], c.of[i], d.of[i]}, values, sum);
        }
      }
    }
  }

 private:
  INLINE void load() {
#pragma unroll
    for (int i = 0; i < stage_columns; i++, next_ += tile_bytes<Format>(1)) {
      held_[i].bits = Format::block_bytes == 2 ? *reinterpret_cast<const u16*>(next_)
                                               : *reinterpret_cast<const u32*>(next_);
    }
  }

  HeldFloat held_[stage_columns];
  const u8* next_;
  Staged& staged_;
  const u8* inputs_;
};

// On the tensor cores, with the bits of BfloatWeights::add_to. The weights stay in registers.
class BfloatProduct {
 public:
  static constexpr int stage_columns = 32, input_stride = 2 * stage_columns + 16;

  struct alignas(16) Staged {};

  INLINE BfloatProduct(const WarpWeights& weights, int, Staged&, const u8* inputs)
      : next_(weights),
        inputs_(kept_address(inputs + lane_index() % 16 * input_stride + lane_index() / 16 * 16)) {
    load();
  }

  // Rounds the four columns of a staged row that start at byte `offset` of its floats. They go where the
  // fragments have the weights' columns.
  static INLINE void stage_input(u8* row, int offset, uint4 bits) {
    const uint2 rounded =
        to_bfloats({from_bits(bits.x), from_bits(bits.y), from_bits(bits.z), from_bits(bits.w)});
    u32* words = reinterpret_cast<u32*>(row) + offset / 64 * 8 + offset / 16 % 4;
    words[0] = rounded.x, words[4] = rounded.y;
  }

  INLINE void advance(int column, int columns) {
#pragma unroll
    for (int i = 0; i < 4; i++) weights_[i] = BfloatWeights(held_[i]);
    prefetch_floats<BF16>(next_.tile(lane_index() / TILE_ROWS), column, columns);
    if (column + stage_columns < columns) load();
  }

  template <int Eights>
  INLINE void multiply(int, int, WarpSums& sums) const {
    constexpr int tiles = (Eights + 1) / 2;
#pragma unroll
    for (int i = 0; i < 2 * tiles; i++) {
      const int run = i / tiles, tile = i % tiles;
      u32 inputs[4];
      load_fragments<4>(inputs, inputs_ + 16 * tile * input_stride + 32 * run);
#pragma unroll
      for (int j = 0; j < 4; j++) {  // the even or the odd rows of a tile of weights
        const u32* fragment = weights_[2 * run + j / 2].fragment + j % 2;
        const int own = j / 2 * 4 + j % 2;
        float *upper = sums[2 * tile], *lower = sums[2 * tile + 1];
        multiply_bfloats(inputs, {fragment[0], fragment[2]}, upper[own], upper[own + 2], lower[own],
                         lower[own + 2]);
      }
    }
  }

 private:
  INLINE void load() {
#pragma unroll
    for (int i = 0; i < 4; i++) held_[i] = BfloatWeights::load(next_.tile(i % 2), 16 * (i / 2));
    next_.first += tile_bytes<BF16>(stage_columns);
  }

  uint4 held_[4];  // [run of 16 columns][tile]
  BfloatWeights weights_[4];
  WarpWeights next_;
  u32 inputs_;
};
