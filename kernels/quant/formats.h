// Weight formats, written once for every instruction set and for CUDA.
//
// A matrix is stored in tiles of 16 rows. A tile holds the same bytes as the file, block by block, but each
// field of a block (an odd first byte, a leading or trailing half, or a 4-byte word) stands beside that field
// of the 15 other rows. So one vector load fetches a field for many rows, and a lane is an output row. Where
// the file's order of bits is slow to unpack, tiling.cpp first reorders them within the block.
//
// B reads fields by their byte offset in the block: B::word, B::half, B::bfloat, B::half_bits, B::byte.
// A quantized format gives weight = scale(group) * (code - bias) - minimum(group), where
// codes(block, run, word) is four unsigned codes: weights 16 * run + 4 * word and the next three.
#pragma once

#ifndef __CUDACC__
#include <cstdio>
#include <cstdlib>
#endif

#include "kernels/quant/formats_codebook.h"
#include "kernels/quant/formats_k.h"
#include "kernels/quant/formats_plain.h"

// A CUDA module narrows this list to the formats of its model.
#ifndef EACH_FORMAT
// clang-format off
#define EACH_FORMAT(X) \
  X(F32) X(F16) X(BF16) X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q2_0) \
  X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) \
  X(IQ4_NL) X(IQ4_XS) X(MXFP4) X(NVFP4) \
  X(IQ3_S) X(IQ3_XXS) X(IQ2_S) X(IQ2_XS) X(IQ2_XXS) X(IQ1_S) X(IQ1_M)
// clang-format on
#endif

template <class Action>
INLINE void with_format(int type, Action action) {
#define TRY_FORMAT(Format) \
  if (type == Format::id) return action(Format{});
  EACH_FORMAT(TRY_FORMAT)
#undef TRY_FORMAT
  // Python knows a format that this build lacks. Going on would compute with garbage.
#ifdef __CUDACC__
  __trap();
#else
  std::fprintf(stderr, "strata: the kernels have no weight type %d\n", type);
  std::abort();
#endif
}

template <class Format>
INLINE constexpr i64 tile_bytes(int columns) {
  return i64(columns / Format::block_weights) * Format::block_bytes * TILE_ROWS;
}

// A matmul's input row: activation blocks for quantized weights, floats for the others.
template <class Format>
INLINE constexpr int operand_bytes(int columns) {
  return Format::quantized ? columns / 32 * int(sizeof(ActivationBlock)) : columns * int(sizeof(float));
}
