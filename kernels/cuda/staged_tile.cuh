// One warp multiplies a tile of any format by input rows that the block has staged in shared memory.
#pragma once

#include "kernels/cuda/mma_tile.cuh"

template <class Format>
constexpr bool IS_BFLOAT = Format::id == BF16::id && ON_TENSOR_CORES<TensorBF16>;

// Input rows in the form that the weights take. The padding keeps eight rows from sharing a bank.
template <class Format, int Columns>
struct Staged {
  static constexpr int bytes = IS_BFLOAT<Format> ? 2 * Columns : operand_bytes<Format>(Columns);
  static constexpr int stride = bytes + (Format::quantized ? 16 : 32);

  // Adjacent lanes store adjacent columns.
  static INLINE void store(u8* row, int column, float4 values) {
    if constexpr (Format::quantized) {
      quantize_quarters(values, reinterpret_cast<ActivationBlock*>(row) + column / 32);
    } else if constexpr (IS_BFLOAT<Format>) {
      const uint2 four = to_bfloats(values);  // in the order of bfloat_weights()
      u16* target = reinterpret_cast<u16*>(row) + column / 16 * 16 + column / 4 % 4;
      target[0] = four.x, target[4] = four.x >> 16, target[8] = four.y, target[12] = four.y >> 16;
    } else {
      store4(reinterpret_cast<float*>(row) + column, values);
    }
  }
};

// Sixteen columns of a tile, of which a lane gets every fourth. So each load of a warp is one whole line.
template <bool Once>
INLINE BfloatWeights bfloat_weights(const u8* tile, int column) {
  const u32* words =
      reinterpret_cast<const u32*>(tile + tile_bytes<BF16>(column + lane_index() % 4)) + lane_index() / 4;
  const auto load = [&](int word) { return Once ? load_weights(words + word) : words[word]; };
  return BfloatWeights(uint4{load(0), load(32), load(64), load(96)});
}

// Up to Columns of a tile. The warp holds BF16 weights in registers, and asks for any others in L2.
// `Once` says that no other block needs them.
template <class Format, int Columns, bool Once, bool Holds = IS_BFLOAT<Format>>
struct TileWeights {
  const u8* start;
  int width;
  BfloatWeights held[Holds ? Columns / 16 : 1];

  INLINE TileWeights(const u8* start, int width) : start(start), width(width) {
    if constexpr (Holds) {
#pragma unroll
      for (int i = 0; i < Columns / 16; i++)
        held[i] = bfloat_weights<Once>(start, 16 * i < width ? 16 * i : 0);
    } else if constexpr (!IS_BFLOAT<Format>) {
      prefetch(start, tile_bytes<Format>(width), lane_index(), 32);
    }
  }

  // `rows` are staged, and those from `count` on repeat the last.
  template <int Batches>
  INLINE void add_to(float (&sums)[Batches][4], const u8* rows, int count = 8 * Batches) const {
    const auto inputs = [&](int batch, int offset) {
      return LaneInputs([&](int i) {
        return rows + (Batches > 1 ? 8 * batch + i : min(i, count - 1)) * Staged<Format, Columns>::stride +
               offset;
      });
    };
    if constexpr (IS_BFLOAT<Format>) {
#pragma unroll
      for (int i = 0; i < Columns / 16; i++) {
        if (16 * i >= width) break;
        const BfloatWeights weights = Holds ? held[Holds ? i : 0] : bfloat_weights<Once>(start, 16 * i);
#pragma unroll
        for (int batch = 0; batch < Batches; batch++) {
          weights.add_to(sums[batch],
                         reinterpret_cast<const uint2*>(inputs(batch, 32 * i).for_codes)[lane_index() % 4]);
        }
      }
    } else {
#pragma unroll 1
      for (int column = 0; column < width; column += SPAN) {
        const u8* span = start + tile_bytes<Format>(column);
        const int offset = operand_bytes<Format>(column), columns = min(SPAN, width - column);
        if constexpr (Format::quantized) {
          each_group<Format>(span, columns, [&](const GroupWeights<Format>& weights) {
#pragma unroll
            for (int batch = 0; batch < Batches; batch++) weights.add_to(sums[batch], inputs(batch, offset));
          });
        } else {
#pragma unroll
          for (int batch = 0; batch < Batches; batch++)
            add_float_span<Format>(span, inputs(batch, offset), columns, sums[batch]);
        }
      }
    }
  }
};

// The input row and the tile's row of a lane's sums[i]; see mma_tile.cuh.
INLINE int input_row_of(int i) { return 2 * (lane_index() % 4) + i % 2; }
INLINE int weight_row_of(int i) { return lane_index() / 4 * 2 + i / 2; }
