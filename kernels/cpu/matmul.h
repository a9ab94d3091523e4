// Quantizing activations and multiplying by one tile, to the arithmetic contract (see reference.py).
#pragma once

#include "kernels/cpu/simd.h"

constexpr int BATCH_ROWS = 16;  // input rows per pass over a tile: their activations stay in L1

void quantize(const float* values, int count, ActivationBlock* blocks);

// out[i][0:16] = tile * inputs[i], for up to BATCH_ROWS operand rows.
using TileProduct = void (*)(const u8* tile, int columns, const u8* const* inputs, int rows,
                             float (*out)[TILE_ROWS]);

struct MatrixKernel {
  MatrixKernel(int type, int columns);

  TileProduct product;
  i64 tile_bytes;
  int operand_bytes;
  bool quantized;
};

void dequantize_row(int type, const u8* matrix, int columns, int row, float scale, float* out);
