// Quantizing activations and multiplying by one tile, to the arithmetic contract (see reference.py).
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/formats.h"

constexpr int BATCH_ROWS = 16;  // input rows per pass over a tile: their activations stay in L1

// Reads one block's fields for the LANES rows of a tile that start at `row`.
struct BlockLanes {
  const u8* start;
  int row;

  INLINE Words word(int offset) const { return load<Words>(start + offset * TILE_ROWS + 4 * row); }
  INLINE Floats half(int offset) const { return load_halves(start + offset * TILE_ROWS + 2 * row); }
  INLINE Floats bfloat(int offset) const {
    return from_bits(__builtin_convertvector(load<Halves>(start + offset * TILE_ROWS + 2 * row), Words) << 16);
  }
};

void quantize(const float* values, int count, ActivationBlock* blocks);

// out[i][0:16] = tile * inputs[i], for up to BATCH_ROWS operand rows.
using TileProduct = void (*)(const u8* tile, int columns, const u8* const* inputs, int rows, float (*out)[TILE_ROWS]);

struct MatrixKernel {
  MatrixKernel(int type, int columns);

  TileProduct product;
  i64 tile_bytes;
  int operand_bytes;
  bool quantized;
};

void dequantize_row(int type, const u8* matrix, int columns, int row, float scale, float* out);
