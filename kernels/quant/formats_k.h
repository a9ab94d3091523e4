// The K formats: blocks of 256 weights, whose groups have small integer scales.
#pragma once

#include "kernels/quant/formats_plain.h"

// Two fp16 factors, then eight 6-bit scales and eight 6-bit minimums in three words.
struct BlockWithMinimums : QuantizedFormat {
  static constexpr bool has_minimum = true;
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
  static INLINE auto scale(const B& block, int group) {
    return block.half(0) * six_bits(block, 0, group);
  }
  template <class B>
  static INLINE auto minimum(const B& block, int group) {
    return block.half(2) * six_bits(block, 1, group);
  }
  template <class B>
  static INLINE auto nibbles(const B& block, int start, int run, int word) {
    return (block.word(start + 32 * (run / 4) + 16 * (run % 2) + 4 * word) >> (4 * (run / 2 % 2))) &
           0x0F0F0F0Fu;
  }
};

struct Q4_K : BlockWithMinimums {
  static constexpr int id = 12, block_bytes = 144, code_bits = 4;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return nibbles(block, 16, run, word);
  }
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
struct Q6_K : QuantizedFormat {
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

// 64 bytes hold 256 pairs of bits, in two sides of 128.
template <class B>
INLINE auto bit_pairs(const B& block, int start, int run, int word) {
  return (block.word(start + 32 * (run / 8) + 16 * (run % 2) + 4 * word) >> (2 * (run / 2 % 4))) &
         0x03030303u;
}

// 16 bytes with a scale and a minimum each, 64 of bit pairs, two fp16 factors.
struct Q2_K : QuantizedFormat {
  static constexpr bool has_minimum = true;
  static constexpr int id = 10, block_bytes = 84, code_bits = 2, bias = 0;
  static constexpr int block_weights = 256, group_weights = 16, leading_halves = 0, trailing_halves = 2;

  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return bit_pairs(block, 16, run, word);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return block.half(80) * to_float(field<4>(block, 0, 2 * group));
  }
  template <class B>
  static INLINE auto minimum(const B& block, int group) {
    return block.half(82) * to_float(field<4>(block, 0, 2 * group + 1));
  }
};

// 32 bytes of high bits, 64 of low bit pairs, 16 six-bit scales in three words, an fp16 factor.
struct Q3_K : QuantizedFormat {
  static constexpr int id = 11, block_bytes = 110, code_bits = 3, bias = 4;
  static constexpr int block_weights = 256, group_weights = 16, leading_halves = 0, trailing_halves = 1;

  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    const auto bits = block.word(16 * (run % 2) + 4 * word);
    const auto high = run < 4 ? bits << (2 - run / 2) : bits >> (run / 2 - 2);
    return bit_pairs(block, 32, run, word) | (high & 0x04040404u);
  }
  template <class B>
  static INLINE auto six_bits(const B& block, int group) {
    const auto low = (block.word(96 + group / 4 % 2 * 4) >> (4 * (group / 8))) & 0x0F0F0F0Fu;
    const auto four = low | (((block.word(104) >> (2 * (group / 4))) & 0x03030303u) << 4);
    return (four >> (8 * (group % 4))) & 63u;
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return block.half(108) * (to_float(six_bits(block, group)) - 32.0f);
  }
};
