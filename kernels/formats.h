// Weight formats, written once for every instruction set and for CUDA.
//
// A matrix is stored in tiles of 16 rows. A tile holds the same bytes as the file, block by block, but each
// field of a block (a leading or trailing half, or a 4-byte word) stands beside that field of the 15 other
// rows. So one vector load fetches a field for many rows, and a lane is an output row.
//
// B reads fields by their byte offset in the file's block: B::word, B::half, B::bfloat.
// A quantized format gives weight = scale(group) * (code - bias) - minimum(group), where
// codes(block, run, word) is four unsigned codes: weights 16 * run + 4 * word and the next three.
#pragma once

#include "kernels/types.h"

template <int Id, int Bytes>
struct FloatFormat {
  static constexpr bool quantized = false;
  static constexpr int id = Id, block_weights = 1, block_bytes = Bytes;
  static constexpr int leading_halves = Bytes == 2, trailing_halves = 0;
};

struct F32 : FloatFormat<0, 4> {
  template <class B>
  static INLINE auto value(const B& block) { return from_bits(block.word(0)); }
};

struct F16 : FloatFormat<1, 2> {
  template <class B>
  static INLINE auto value(const B& block) { return block.half(0); }
};

struct BF16 : FloatFormat<30, 2> {
  template <class B>
  static INLINE auto value(const B& block) { return block.bfloat(0); }
};

// An fp16 scale, then 32 codes.
struct SmallBlock {
  static constexpr bool quantized = true, has_minimum = false;
  static constexpr int block_weights = 32, group_weights = 32, leading_halves = 1, trailing_halves = 0;
  template <class B>
  static INLINE auto scale(const B& block, int) { return block.half(0); }
};

struct Q8_0 : SmallBlock {
  static constexpr int id = 8, block_bytes = 34, code_bits = 8, bias = 128;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return block.word(2 + 16 * run + 4 * word) ^ 0x80808080u;
  }
};

struct Q4_0 : SmallBlock {
  static constexpr int id = 2, block_bytes = 18, code_bits = 4, bias = 8;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return (block.word(2 + 4 * word) >> (4 * run)) & 0x0F0F0F0Fu;
  }
};

// Two fp16 factors, then eight 6-bit scales and eight 6-bit minimums in three words.
struct BlockWithMinimums {
  static constexpr bool quantized = true, has_minimum = true;
  static constexpr int block_weights = 256, group_weights = 32, leading_halves = 2, trailing_halves = 0;
  static constexpr int bias = 0;

  template <class B>
  static INLINE auto six_bits(const B& block, int which, int group) {
    const auto own = block.word(4 + 4 * which);
    if (group < 4) return to_float((own >> (8 * group)) & 63u);
    const auto four = ((block.word(12) >> (4 * which)) & 0x0F0F0F0Fu) | ((own >> 2) & 0x30303030u);
    return to_float((four >> (8 * (group - 4))) & 63u);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) { return block.half(0) * six_bits(block, 0, group); }
  template <class B>
  static INLINE auto minimum(const B& block, int group) { return block.half(2) * six_bits(block, 1, group); }
  template <class B>
  static INLINE auto nibbles(const B& block, int start, int run, int word) {
    return (block.word(start + 32 * (run / 4) + 16 * (run % 2) + 4 * word) >> (4 * (run / 2 % 2))) & 0x0F0F0F0Fu;
  }
};

struct Q4_K : BlockWithMinimums {
  static constexpr int id = 12, block_bytes = 144, code_bits = 4;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) { return nibbles(block, 16, run, word); }
};

struct Q5_K : BlockWithMinimums {
  static constexpr int id = 13, block_bytes = 176, code_bits = 5;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    const auto fifth = (block.word(16 + 16 * (run % 2) + 4 * word) >> (run / 2)) & 0x01010101u;
    return nibbles(block, 48, run, word) | (fifth << 4);
  }
};

// 128 bytes of low nibbles, 64 of high bit pairs, 16 signed scales, an fp16 factor.
struct Q6_K {
  static constexpr bool quantized = true, has_minimum = false;
  static constexpr int id = 14, block_bytes = 210, code_bits = 6, bias = 32;
  static constexpr int block_weights = 256, group_weights = 16, leading_halves = 0, trailing_halves = 1;

  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    const int side = run / 8, quarter = run / 2 % 4, column = 16 * (run % 2) + 4 * word;
    const auto low = block.word(64 * side + 32 * (quarter % 2) + column) >> (4 * (quarter / 2));
    const auto pairs = block.word(128 + 32 * side + column);
    const auto high = quarter == 3 ? pairs >> 2 : pairs << (4 - 2 * quarter);
    return (low & 0x0F0F0F0Fu) | (high & 0x30303030u);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    const auto biased = block.word(192 + group / 4 * 4) ^ 0x80808080u;
    return block.half(208) * (to_float((biased >> (8 * (group % 4))) & 255u) - 128.0f);
  }
};

// A CUDA module narrows this list to the formats of its model.
#ifndef EACH_FORMAT
#define EACH_FORMAT(X) X(F32) X(F16) X(BF16) X(Q8_0) X(Q4_0) X(Q4_K) X(Q5_K) X(Q6_K)
#endif

template <class Action>
INLINE void with_format(int type, Action action) {
#define TRY_FORMAT(Format) \
  if (type == Format::id) return action(Format{});
  EACH_FORMAT(TRY_FORMAT)
#undef TRY_FORMAT
}

template <class Format>
INLINE i64 tile_bytes(int columns) {
  return i64(columns / Format::block_weights) * Format::block_bytes * TILE_ROWS;
}

// A matmul's input row: activation blocks for quantized weights, floats for the others.
template <class Format>
INLINE int operand_bytes(int columns) {
  return Format::quantized ? columns / 32 * int(sizeof(ActivationBlock)) : columns * int(sizeof(float));
}
