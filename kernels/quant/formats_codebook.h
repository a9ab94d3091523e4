// The formats whose codes come from tables, which codebooks.py supplies at run time.
//
// B::level(format, numbers, high) turns the low nibbles of four bytes, or the high ones, into their codes.
// In a grid format, an index stands for an entry: the level numbers of 4 or 8 weights, the first four in its
// low nibbles. B::signed_entry(format, slice, entry, signs) is one of the entries of a slice of 32 weights,
// with the Format::sign_bits of `signs` as the numbers' lowest bits.
// B::top_bit_everywhere(word) is an arithmetic shift by 31.
#pragma once

#include "kernels/quant/formats_plain.h"

struct IQ4_NL : SmallBlock {
  static constexpr int id = 20, block_bytes = 18, code_bits = 8, bias = 128, levels = 16;
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return B::level(IQ4_NL{}, block.word(2 + 4 * word), run);
  }
};

// An fp16 factor, the high and the low bits of eight scales, then the nibbles.
struct IQ4_XS : QuantizedFormat {
  static constexpr int id = 23, block_bytes = 136, code_bits = 8, bias = 128, levels = 16;
  static constexpr int block_weights = 256, group_weights = 32, leading_halves = 2, trailing_halves = 0;

  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return B::level(IQ4_XS{}, block.word(8 + 16 * (run / 2) + 4 * word), run % 2);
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
    return B::level(MXFP4{}, block.word(1 + 4 * word), run);
  }
  template <class B>
  static INLINE auto scale(const B& block, int) {
    const auto biased = block.byte(0) + 126u;  // two factors, as the smallest scales are subnormal
    return from_bits(biased >> 1 << 23) * from_bits((biased + 1u) >> 1 << 23);
  }
};

// Four scales in unsigned E4M3, then 8 bytes of nibbles for each. The levels are MXFP4's doubled ones.
struct NVFP4 : QuantizedFormat {
  static constexpr int id = 40, block_bytes = 36, code_bits = 5, bias = 16, levels = 16;
  static constexpr int block_weights = 64, group_weights = 16, leading_halves = 0, trailing_halves = 0;

  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    return B::level(NVFP4{}, block.word(4 + 8 * run + 4 * (word & 1)), word >> 1);
  }
  // The seven bits go into a float, with the exponent's bias moved from 7 to 127, and halved. With an
  // exponent of 0 that adds a leading one, and only then is `without_one` the smaller. No float here is
  // subnormal: Intel's processors multiply those very slowly, and small scales are common.
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    const auto with_one = from_bits((((block.word(0) >> (8 * group)) & 0x7Fu) << 20) + (119u << 23));
    const auto without_one = with_one + with_one - 0x1p-7f;
    return without_one < with_one ? without_one : with_one;
  }
};

// An fp16 factor comes first. Four entries in a row are a quad. Their indexes' low bytes are the word
// Format::low_bytes(block, quad), and tiling has put the rest of each in the same byte of high_bits(block,
// quad). Both those and Format::signs(block, slice, entry) come with stray bits around them.
template <class Format, int EntryWeights>
struct GridFormat : QuantizedFormat {
  static constexpr int block_weights = 256, leading_halves = 1, trailing_halves = 0;
  static constexpr int entry_weights = EntryWeights, levels = EntryWeights == 4 ? 16 : 8;
  static constexpr u32 sign_bits = EntryWeights == 4 ? 0x01010101u : 0x11111111u;

  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    const u32 slice = run >> 1, entry = u32(4 * (run & 1) + word) / (EntryWeights / 4);
    const auto numbers = block.signed_entry(Format{}, slice, entry, Format::signs(block, slice, entry));
    return B::level(Format{}, numbers, EntryWeights == 4 ? 0 : word & 1);
  }

  template <class B>
  static INLINE auto low_bytes(const B& block, u32 quad) {
    return block.word(2 + 4 * quad);
  }

  template <class B>
  static INLINE auto index(const B& block, u32 slice, u32 entry) {
    const u32 quad = EntryWeights == 4 ? 2 * slice + entry / 4 : slice;
    const auto low = (Format::low_bytes(block, quad) >> (8 * (entry % 4))) & 255u;
    if constexpr (Format::grid_entries == 256) {
      return low;
    } else {
      const auto high = Format::high_bits(block, quad) >> (8 * (entry % 4));
      return low | ((high << 8) & u32(Format::grid_entries - 256));
    }
  }

  // factor * (2 * number + 1) * unit, of which every step is exact. The number is `Bits` bits of the word.
  template <int Bits, class B, class W>
  static INLINE auto odd_scale(const B& block, W word, u32 first_bit, float unit) {
    const W doubled = first_bit ? word >> (first_bit - 1) : word << 1;
    return block.half(0) * unit * to_float((doubled & ((2u << Bits) - 1)) | 1u);
  }

  // The number is one of the nibbles that lie in a row from the byte `start` on.
  template <class B>
  static INLINE auto nibble_scale(const B& block, int start, u32 index, float unit) {
    return odd_scale<4>(block, block.word(start + index / 8 * 4), 4 * (index % 8), unit);
  }
};

// Where plane_bits() finds the bits of one of a plane's eight words.
INLINE u32 plane_shift(u32 word) { return 4 * (word & 1) + (word >> 1 & 3); }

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
  static INLINE auto low_bytes(const B& block, u32 quad) {
    return block.word(2 + 8 * quad);
  }
  template <class B>
  static INLINE auto signs(const B& block, u32 slice, u32 entry) {
    return with_parity(block.word(6 + 8 * slice)) >> entry;
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return odd_scale<4>(block, block.word(6 + 8 * group), 28, 0.125f);
  }
};

// Tiled like IQ2_XXS, with the even groups' scales on top of the planes. Then the indexes' ninth bits, and
// the odd groups' scales.
struct IQ2_XS : GridFormat<IQ2_XS, 8> {
  static constexpr int id = 17, block_bytes = 74, group_weights = 16, code_bits = 7, bias = 64,
                       grid_entries = 512;

  template <class B>
  static INLINE auto low_bytes(const B& block, u32 quad) {
    return IQ2_XXS::low_bytes(block, quad);
  }
  template <class B>
  static INLINE auto high_bits(const B& block, u32 quad) {
    return block.word(66) >> quad;
  }
  template <class B>
  static INLINE auto signs(const B& block, u32 slice, u32 entry) {
    return IQ2_XXS::signs(block, slice, entry);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return group & 1 ? nibble_scale(block, 70, group >> 1, 0.125f) : IQ2_XXS::scale(block, group >> 1);
  }
};

// 32 low bytes of indexes, 8 planes, the indexes' high bit pairs, 16 scales.
struct IQ2_S : GridFormat<IQ2_S, 8> {
  static constexpr int id = 22, block_bytes = 82, group_weights = 16, code_bits = 7, bias = 64,
                       grid_entries = 1024;

  template <class B>
  static INLINE auto high_bits(const B& block, u32 quad) {
    return block.word(66 + quad / 4 * 4) >> (2 * (quad % 4));
  }
  template <class B>
  static INLINE auto signs(const B& block, u32 slice, u32 entry) {
    return block.word(34 + 4 * slice) >> entry;
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return nibble_scale(block, 74, group, 0.125f);
  }
};

// 64 indexes, then 8 planes with the scale on top.
struct IQ3_XXS : GridFormat<IQ3_XXS, 4> {
  static constexpr int id = 18, block_bytes = 98, group_weights = 32, code_bits = 7, bias = 64,
                       grid_entries = 256;

  template <class B>
  static INLINE auto signs(const B& block, u32 slice, u32 entry) {
    return with_parity(block.word(66 + 4 * slice)) >> plane_shift(entry);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return odd_scale<4>(block, block.word(66 + 4 * group), 28, 0.25f);
  }
};

// 64 low bytes of indexes, 2 planes of their high bits, 8 planes of signs, 8 scales.
struct IQ3_S : GridFormat<IQ3_S, 4> {
  static constexpr int id = 21, block_bytes = 110, group_weights = 32, code_bits = 5, bias = 16,
                       grid_entries = 512;

  template <class B>
  static INLINE auto high_bits(const B& block, u32 quad) {
    return block.word(66 + quad / 8 * 4) >> plane_shift(quad);
  }
  template <class B>
  static INLINE auto signs(const B& block, u32 slice, u32 entry) {
    return block.word(74 + 4 * slice) >> plane_shift(entry);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    return nibble_scale(block, 106, group, 1.0f);
  }
};

// In the IQ1 formats a level is 8 * (-1, 0 or 1) + 1, and the sign is that of the last term. After 32 low
// bytes of indexes, each index has a nibble: its high bits, and a spare one on top. Two quads share a word.
template <class Format>
struct TernaryFormat : GridFormat<Format, 8> {
  static constexpr int code_bits = 5, bias = 16, grid_entries = 2048;

  template <class B>
  static INLINE auto high_bits(const B& block, u32 quad) {
    return block.word(34 + quad / 2 * 4) >> (4 * (quad % 2));
  }
  // One byte's spare bit, as the sign of a whole entry.
  template <class B>
  static INLINE auto spare_as_signs(const B& block, u32 quad, u32 byte) {
    return B::top_bit_everywhere(block.word(34 + quad / 2 * 4) << (28 - 8 * byte - 4 * (quad % 2)));
  }
};

// A quad's spare bits are its scale and its sign.
struct IQ1_S : TernaryFormat<IQ1_S> {
  static constexpr int id = 19, block_bytes = 50, group_weights = 32;

  template <class B>
  static INLINE auto signs(const B& block, u32 slice, u32) {
    return spare_as_signs(block, slice, 3);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    const auto spare = high_bits(block, group) & 0x00080808u;
    return odd_scale<3>(block, spare | (spare >> 7) | (spare >> 14), 3, 0.125f);
  }
};

// The spare bits are signs. Tiling puts first the factor, which the file scatters, and last 16 scales.
struct IQ1_M : TernaryFormat<IQ1_M> {
  static constexpr int id = 29, block_bytes = 56, group_weights = 16, trailing_halves = 1;

  template <class B>
  static INLINE auto signs(const B& block, u32 slice, u32 entry) {
    return spare_as_signs(block, slice, entry);
  }
  template <class B>
  static INLINE auto scale(const B& block, int group) {
    // The first ten scales fill a word, and the other six begin in its last two bits.
    const auto rest = (block.word(50) >> 30) | (block.half_bits(54) << 2);
    return odd_scale<3>(block, group < 10 ? block.word(50) : rest, 3 * (group % 10), 0.125f);
  }
};
