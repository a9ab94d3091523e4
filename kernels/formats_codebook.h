// The formats whose codes come from tables, which codebooks.py supplies at run time.
//
// B::level(format, numbers) turns four bytes, each under Format::levels, into their codes.
// In a grid format, an index stands for the level numbers of 4 or 8 weights, to which signs add the top bit.
// B::grid_entry(format, pair, which) is the 16-bit entry at Format::index(block, 2 * pair + which).
#pragma once

#include "kernels/formats_plain.h"

struct IQ4_NL : SmallBlock {
  static constexpr int id = 20, block_bytes = 18, code_bits = 8, bias = 128, levels = 16;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return B::level(IQ4_NL{}, split_nibbles(block, 2, run, word));
  }
};

// An fp16 factor, the high and the low bits of eight scales, then the nibbles.
struct IQ4_XS : QuantizedFormat {
  static constexpr int id = 23, block_bytes = 136, code_bits = 8, bias = 128, levels = 16;
  static constexpr int block_weights = 256, group_weights = 32, leading_halves = 2, trailing_halves = 0;

  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return B::level(IQ4_XS{}, split_nibbles(block, 8 + 16 * (run / 2), run % 2, word));
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    const auto high = (block.half_bits(2) >> (2 * group)) & 3u;
    return block.half(0) * (to_float(field<4>(block, 4, group) | (high << 4)) - 32.0f);
  }
};

// An exponent byte, then the nibbles. The levels are doubled, so the scale is 2^(exponent - 128).
struct MXFP4 : QuantizedFormat {
  static constexpr int id = 39, block_bytes = 17, code_bits = 5, bias = 16, levels = 16;
  static constexpr int block_weights = 32, group_weights = 32, leading_halves = 0, trailing_halves = 0;

  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return B::level(MXFP4{}, split_nibbles(block, 1, run, word));
  }
  template <class B>
  static INLINE auto scale(const B& block, int) {
    const auto biased = block.byte(0) + 126u;  // two factors, as the smallest scales are subnormal
    return from_bits(biased >> 1 << 23) * from_bits((biased + 1u) >> 1 << 23);
  }
};

// An fp16 factor comes first. Format::signs(block, run, word, bit) gives the top bits of four level numbers.
template <class Format, int EntryWeights>
struct GridFormat : QuantizedFormat {
  static constexpr int block_weights = 256, leading_halves = 1, trailing_halves = 0;
  static constexpr int levels = EntryWeights == 4 ? 16 : 8;

  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    if constexpr (EntryWeights == 4) {
      const auto entry = block.grid_entry(Format{}, 2 * run + (word >> 1), word & 1);
      return B::level(Format{}, ((entry | (entry << 12)) & 0x07070707u) | Format::signs(block, run, word, 3));
    } else {
      const auto entry = block.grid_entry(Format{}, run, word >> 1);
      const auto numbers = ((entry | (entry << 12)) >> (2 * (word & 1))) & 0x03030303u;
      return B::level(Format{}, numbers | Format::signs(block, run, word, 2));
    }
  }

  // factor * (2 * number + 1) * unit, of which every step is exact
  template <class B, class W>
  static INLINE auto odd_scale(const B& block, W number, float unit) {
    return block.half(0) * unit * to_float((number << 1) + 1u);
  }
};

// Of every eight signs, seven are stored and the last makes their parity even. Tiling turns them into a plane
// whose top nibble, where the four last signs belong, holds another field.
template <class W>
INLINE W with_parity(W plane) {
  W folded = plane ^ (plane << 16);
  folded = folded ^ (folded << 8);
  return plane ^ ((folded ^ (folded << 4)) & 0xF0000000u);
}

// For each 32 weights: a word of indexes, and a plane with the scale on top.
struct IQ2_XXS : GridFormat<IQ2_XXS, 8> {
  static constexpr int id = 16, block_bytes = 66, group_weights = 32, code_bits = 7, bias = 64,
                       grid_entries = 256;

  template <class B>
  static INLINE auto index(const B& block, u32 entry) {
    return field<8>(block, 2 + entry / 4 * 8, entry % 4);
  }
  template <class B>
  static INLINE auto signs(const B& block, int run, int word, int bit) {
    return plane_bits(with_parity(block.word(6 + 8 * (run >> 1))), run, word, bit);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return odd_scale(block, block.word(6 + 8 * group) >> 28, 0.125f);
  }
};

// Tiled like IQ2_XXS, with the indexes' ninth bits on top of the plane. Then 16 scales.
struct IQ2_XS : GridFormat<IQ2_XS, 8> {
  static constexpr int id = 17, block_bytes = 74, group_weights = 16, code_bits = 7, bias = 64,
                       grid_entries = 512;

  template <class B>
  static INLINE auto index(const B& block, u32 entry) {
    return IQ2_XXS::index(block, entry) | ((block.word(6 + entry / 4 * 8) >> (20 + entry % 4)) & 256u);
  }
  template <class B>
  static INLINE auto signs(const B& block, int run, int word, int bit) {
    return IQ2_XXS::signs(block, run, word, bit);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return odd_scale(block, field<4>(block, 66, group), 0.125f);
  }
};

// 32 low bytes of indexes, 8 planes, the indexes' high bit pairs, 16 scales.
struct IQ2_S : GridFormat<IQ2_S, 8> {
  static constexpr int id = 22, block_bytes = 82, group_weights = 16, code_bits = 7, bias = 64,
                       grid_entries = 1024;

  template <class B>
  static INLINE auto index(const B& block, u32 entry) {
    return field<8>(block, 2, entry) | (field<2>(block, 66, entry) << 8);
  }
  template <class B>
  static INLINE auto signs(const B& block, int run, int word, int bit) {
    return plane_bits(block.word(34 + 4 * (run >> 1)), run, word, bit);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return odd_scale(block, field<4>(block, 74, group), 0.125f);
  }
};

// 64 indexes, then 8 planes with the scale on top.
struct IQ3_XXS : GridFormat<IQ3_XXS, 4> {
  static constexpr int id = 18, block_bytes = 98, group_weights = 32, code_bits = 7, bias = 64,
                       grid_entries = 256;

  template <class B>
  static INLINE auto index(const B& block, u32 entry) {
    return field<8>(block, 2, entry);
  }
  template <class B>
  static INLINE auto signs(const B& block, int run, int word, int bit) {
    return plane_bits(with_parity(block.word(66 + 4 * (run >> 1))), run, word, bit);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return odd_scale(block, block.word(66 + 4 * group) >> 28, 0.25f);
  }
};

// 64 low bytes of indexes, their high bits, 8 planes, 8 scales.
struct IQ3_S : GridFormat<IQ3_S, 4> {
  static constexpr int id = 21, block_bytes = 110, group_weights = 32, code_bits = 5, bias = 16,
                       grid_entries = 512;

  template <class B>
  static INLINE auto index(const B& block, u32 entry) {
    return field<8>(block, 2, entry) | (field<1>(block, 66, entry) << 8);
  }
  template <class B>
  static INLINE auto signs(const B& block, int run, int word, int bit) {
    return plane_bits(block.word(74 + 4 * (run >> 1)), run, word, bit);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return odd_scale(block, field<4>(block, 106, group), 1.0f);
  }
};

// In the IQ1 formats a level is 8 * (-1, 0 or 1) + 1, and the sign is that of the last term.
// 32 low bytes of indexes; then for each group 16 bits: four indexes' high bits, the scale and the sign.
struct IQ1_S : GridFormat<IQ1_S, 8> {
  static constexpr int id = 19, block_bytes = 50, group_weights = 32, code_bits = 5, bias = 16,
                       grid_entries = 2048;

  template <class B>
  static INLINE auto index(const B& block, u32 entry) {
    return field<8>(block, 2, entry) | (((field<16>(block, 34, entry / 4) >> (3 * (entry % 4))) & 7u) << 8);
  }
  template <class B>
  static INLINE auto signs(const B& block, int run, int, int bit) {
    return (field<16>(block, 34, run >> 1) >> 15) * (0x01010101u << bit);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return odd_scale(block, (field<16>(block, 34, group) >> 12) & 7u, 0.125f);
  }
};

// As tiled: the factor, which the file scatters; 32 low bytes of indexes; for each a nibble of high bits and
// sign; the low bit pairs of 16 scales; their high bits.
struct IQ1_M : GridFormat<IQ1_M, 8> {
  static constexpr int id = 29, block_bytes = 56, group_weights = 16, code_bits = 5, bias = 16,
                       grid_entries = 2048;
  static constexpr int trailing_halves = 1;

  template <class B>
  static INLINE auto index(const B& block, u32 entry) {
    return field<8>(block, 2, entry) | ((field<4>(block, 34, entry) & 7u) << 8);
  }
  template <class B>
  static INLINE auto signs(const B& block, int run, int word, int bit) {
    return (field<4>(block, 34, 2 * run + (word >> 1)) >> 3) * (0x01010101u << bit);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return odd_scale(block, field<2>(block, 50, group) | (((block.half_bits(54) >> group) & 1u) << 2),
                     0.125f);
  }
};
