// Floats, and the formats whose block has one scale. formats.h says what a format is.
#pragma once

#include "kernels/graph/types.h"

template <int Id, int Bytes>
struct FloatFormat {
  static constexpr bool quantized = false;
  static constexpr int id = Id, block_weights = 1, block_bytes = Bytes;
  static constexpr int leading_halves = Bytes == 2, trailing_halves = 0;
};

struct F32 : FloatFormat<0, 4> {
  template <class B>
  static INLINE auto value(const B& block) {
    return from_bits(block.word(0));
  }
};

struct F16 : FloatFormat<1, 2> {
  template <class B>
  static INLINE auto value(const B& block) {
    return block.half(0);
  }
};

struct BF16 : FloatFormat<30, 2> {
  template <class B>
  static INLINE auto value(const B& block) {
    return block.bfloat(0);
  }
};

struct QuantizedFormat {
  static constexpr bool quantized = true, has_minimum = false;
  static constexpr int levels = 0, grid_entries = 0, entry_weights = 0;  // see formats_codebook.h
};

// One of the fields of `Bits` bits that lie in a row from the byte `start` on.
template <int Bits, class B>
INLINE auto field(const B& block, int start, u32 index) {
  return (block.word(start + index / (32 / Bits) * 4) >> (index % (32 / Bits) * Bits)) & ((1u << Bits) - 1);
}

// 16 bytes hold 32 weights: the first run in their low nibbles, the second in their high ones.
template <class B>
INLINE auto split_nibbles(const B& block, int start, int run, int word) {
  return (block.word(start + 4 * word) >> (4 * run)) & 0x0F0F0F0Fu;
}

// A plane is a bit for each of 32 weights. Tiling reorders it so that a shift brings a word's four bits to
// the same place, `bit`, in the four bytes.
template <class W>
INLINE W plane_bits(W plane, int run, int word, int bit) {
  return (plane >> (4 * (word & 1) + 2 * (run & 1) + (word >> 1)) << bit) & (0x01010101u << bit);
}

// An fp16 scale, then 32 codes.
struct SmallBlock : QuantizedFormat {
  static constexpr int block_weights = 32, group_weights = 32, leading_halves = 1, trailing_halves = 0;
  template <class B>
  static INLINE auto scale(const B& block, int) {
    return block.half(0);
  }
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
    return split_nibbles(block, 2, run, word);
  }
};

struct Q5_0 : SmallBlock {
  static constexpr int id = 6, block_bytes = 22, code_bits = 5, bias = 16;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return split_nibbles(block, 6, run, word) | plane_bits(block.word(2), run, word, 4);
  }
};

// Tiling transposes each word of 16 codes, so that a byte holds every fourth.
struct Q2_0 : SmallBlock {
  static constexpr int id = 42, block_weights = 64, block_bytes = 18, code_bits = 2, bias = 1;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return (block.word(2 + 4 * run) >> (2 * word)) & 0x03030303u;
  }
};

// An fp16 scale, an fp16 offset that is added, then 32 codes.
struct SmallBlockWithOffset : SmallBlock {
  static constexpr bool has_minimum = true;
  static constexpr int leading_halves = 2, bias = 0;
  template <class B>
  static INLINE auto minimum(const B& block, int) {
    return -block.half(2);
  }
};

struct Q4_1 : SmallBlockWithOffset {
  static constexpr int id = 3, block_bytes = 20, code_bits = 4;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return split_nibbles(block, 4, run, word);
  }
};

struct Q5_1 : SmallBlockWithOffset {
  static constexpr int id = 7, block_bytes = 24, code_bits = 5;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return split_nibbles(block, 8, run, word) | plane_bits(block.word(4), run, word, 4);
  }
};
