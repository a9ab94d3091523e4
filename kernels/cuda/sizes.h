// The sizes that the CUDA kernels and their launches must agree on. Python reads this header.
#pragma once

#include "kernels/graph/types.h"

constexpr int ROW_THREADS = 512;  // fixed, since the order of a row's sum depends on it
constexpr int SAMPLE_THREADS = 1024;
constexpr int CHOOSE_THREADS = 512;

constexpr int GEMV_THREADS = 640;  // at most
constexpr int GATED_TILES = 4;     // 32 rows of gate and 32 of up, which make one block of activations

constexpr int GEMM_TILES = 8, GEMM_THREADS = 128;  // of a block of gemm.cuh
constexpr int GATE_TILE = 8, GATE_WARPS = 4;       // likewise of gate_gemm.cu

// A span of one quantized input row in shared memory, padded so that eight rows share no bank.
constexpr int INPUT_STRIDE = 400;
constexpr int BFLOAT_STRIDE = 2 * SPAN + 32;  // likewise for BF16

// The largest BF16 matrix whose spans several blocks may share; see SharedTiles.
constexpr int MOST_SHARED_TILES = 64, MOST_SHARED_SPANS = 64;
struct SharedTileSums {
  u32 arrivals[MOST_SHARED_TILES];
  float span_sums[MOST_SHARED_TILES][MOST_SHARED_SPANS * SMALL_BATCH_ROWS * TILE_ROWS];
};
constexpr int SHARED_TILES_BYTES = sizeof(SharedTileSums);

constexpr int PAGE_WARPS = 8, FEW_ROWS_WARPS = 4;  // of a block of attention_pages, and of attention_few_rows

constexpr int CONVOLUTION_TILE = 16;
constexpr int DELTA_THREADS = 128, DELTA_COLUMNS = 32;
constexpr int FUSED_DELTA_ROWS = 16;  // up to here the delta rule is one launch

constexpr int GATE_DOWN_ROWS = 48, GATE_DOWN_TILES = 11;  // of a block of gated_read.cu's down_large
