// Rearranges matrices from the file's layout into tiles (see formats.h).
#include <algorithm>
#include <cstring>

#include "kernels/quant/formats.h"

namespace {

template <class Number>
Number read(const u8* source) {
  Number value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class Number>
void write(u8* target, Number value) {
  std::memcpy(target, &value, sizeof value);
}

// Exchanges the bits under the mask with those `distance` above them.
u32 swap_bits(u32 word, u32 mask, int distance) {
  const u32 differences = (word ^ word >> distance) & mask;
  return word ^ differences ^ differences << distance;
}

// From weight i in bit i to the order of plane_bits().
u32 plane(u32 bits) { return swap_bits(swap_bits(bits, 0x00AA00AAu, 7), 0x0000CCCCu, 14); }

// From four times seven signs and a nibble, to the order of with_parity().
u32 plane_of_sevens(u32 bits) {
  const u32 bytes =
      (bits & 0x7Fu) | (bits << 1 & 0x7F00u) | (bits << 2 & 0x7F0000u) | (bits << 3 & 0x7F000000u);
  return plane(bytes) | (bits & 0xF0000000u);
}

u32 transposed_pairs(u32 pairs) { return swap_bits(swap_bits(pairs, 0x00CC00CCu, 6), 0x0000F0F0u, 12); }

// From two quads of nibbles in a row, to one in the low nibbles and one in the high.
u32 interleaved_nibbles(u32 nibbles) { return swap_bits(swap_bits(nibbles, 0x0000FF00u, 8), 0x00F000F0u, 4); }

// In the file, an IQ1_S quad has 16 bits: four times three of index, then the four spare ones.
u32 nibbles_of_threes(u32 bits) {
  u32 nibbles = 0;
  for (int entry = 0; entry < 4; entry++) {
    nibbles |= ((bits >> (3 * entry) & 0x00070007u) | (bits >> (9 + entry) & 0x00080008u)) << (4 * entry);
  }
  return interleaved_nibbles(nibbles);
}

// NVFP4's scale 0x7F is NaN, which ggml reads as 0.
u32 without_nan_scales(u32 scales) {
  for (int shift = 0; shift < 32; shift += 8) {
    if ((scales >> shift & 255) == 0x7F) scales ^= 0x7Fu << shift;
  }
  return scales;
}

// Changes a word of all 16 rows of a tiled block, for the offsets from `begin` to `end`.
template <u32 (*Change)(u32)>
void change_words(u8* block, int begin, int end, int stride = 4) {
  for (int offset = begin; offset < end; offset += stride) {
    u8* words = block + offset * TILE_ROWS;
    for (int row = 0; row < TILE_ROWS; row++) write(words + 4 * row, Change(read<u32>(words + 4 * row)));
  }
}

// Reorders the bits of a tiled block, to what its format reads.
template <class Format>
void reorder(Format, u8*) {}
void reorder(Q2_0, u8* block) { change_words<transposed_pairs>(block, 2, 18); }
void reorder(Q5_0, u8* block) { change_words<plane>(block, 2, 6); }
void reorder(Q5_1, u8* block) { change_words<plane>(block, 4, 8); }
void reorder(NVFP4, u8* block) { change_words<without_nan_scales>(block, 0, 4); }
void reorder(IQ2_XXS, u8* block) { change_words<plane_of_sevens>(block, 6, 66, 8); }
void reorder(IQ3_XXS, u8* block) { change_words<plane_of_sevens>(block, 66, 98); }
void reorder(IQ3_S, u8* block) { change_words<plane>(block, 66, 106); }
void reorder(IQ1_S, u8* block) { change_words<nibbles_of_threes>(block, 34, 50); }
void reorder(IQ1_M, u8* block) { change_words<interleaved_nibbles>(block, 34, 50); }

void reorder(IQ2_S, u8* block) {
  change_words<plane>(block, 34, 66);
  change_words<transposed_pairs>(block, 66, 74);
}

// In the file, an entry is 16 bits: nine of index, then seven signs.
void reorder(IQ2_XS, u8* block) {
  u32 scales[2][TILE_ROWS], last_words[2][TILE_ROWS] = {};  // the ninth bits, and the odd scales
  std::memcpy(scales, block + 66 * TILE_ROWS, sizeof scales);
  for (int quad = 0; quad < 8; quad++) {
    u8 *first = block + (2 + 8 * quad) * TILE_ROWS, *second = first + 4 * TILE_ROWS;
    for (int row = 0; row < TILE_ROWS; row++) {
      // Each word becomes two low bytes and then two high ones.
      const u32 a = swap_bits(read<u32>(first + 4 * row), 0xFF00u, 8),
                b = swap_bits(read<u32>(second + 4 * row), 0xFF00u, 8);
      const u32 high = a >> 16 | (b & 0xFFFF0000u), two_scales = scales[quad / 4][row] >> (8 * (quad % 4));
      write(first + 4 * row, (a & 0xFFFFu) | b << 16);
      write(second + 4 * row, plane(high >> 1 & 0x7F7F7F7Fu) | two_scales << 28);
      last_words[0][row] |= (high & 0x01010101u) << quad;
      last_words[1][row] |= (two_scales >> 4 & 15) << (4 * quad);
    }
  }
  std::memcpy(block + 66 * TILE_ROWS, last_words, sizeof last_words);
}

// In the file, IQ1_M ends with four times 16 bits: four scales of three bits, and a nibble of the factor.
void gather_factor(const u8* source, u8* block) {
  u32 factor = 0;
  u64 scales = 0;
  for (int part = 0; part < 4; part++) {
    const u32 bits = read<u16>(source + 48 + 2 * part);
    factor |= bits >> 12 << (4 * part);
    scales |= u64(bits & 0xFFF) << (12 * part);
  }
  write(block, u16(factor));
  std::memcpy(block + 2, source, 48);
  std::memcpy(block + 50, &scales, 6);
}

template <int Bytes>
void interleave(const u8* source, i64 row_bytes, int rows, int begin, int end, u8* block) {
  for (int offset = begin; offset < end; offset += Bytes) {
    for (int row = 0; row < rows; row++) {
      std::memcpy(block + offset * TILE_ROWS + row * Bytes, source + row * row_bytes + offset, Bytes);
    }
  }
}

template <class Format>
void write_block(const u8* source, i64 row_bytes, int rows, u8* block) {
  constexpr int halves_begin = Format::block_bytes % 2,
                words_begin = halves_begin + 2 * Format::leading_halves;
  constexpr int words_end = Format::block_bytes - 2 * Format::trailing_halves;
  interleave<1>(source, row_bytes, rows, 0, halves_begin, block);
  interleave<2>(source, row_bytes, rows, halves_begin, words_begin, block);
  interleave<4>(source, row_bytes, rows, words_begin, words_end, block);
  interleave<2>(source, row_bytes, rows, words_end, Format::block_bytes, block);
  reorder(Format{}, block);
}

template <class Format>
[[gnu::noinline]] u8* write_tiles(const u8* source, int rows, int columns, u8* target) {
  const i64 row_bytes = tile_bytes<Format>(columns) / TILE_ROWS;
  for (int first = 0; first < rows; first += TILE_ROWS) {
    const int present = std::min(TILE_ROWS, rows - first);
    if (present < TILE_ROWS) std::memset(target, 0, TILE_ROWS * row_bytes);
    for (i64 start = 0; start < row_bytes; start += Format::block_bytes) {
      const u8* blocks = source + first * row_bytes + start;
      if constexpr (Format::id == IQ1_M::id) {
        u8 gathered[TILE_ROWS * Format::block_bytes];
        for (int row = 0; row < present; row++)
          gather_factor(blocks + row * row_bytes, gathered + row * Format::block_bytes);
        write_block<Format>(gathered, Format::block_bytes, present, target);
      } else {
        write_block<Format>(blocks, row_bytes, present, target);
      }
      target += Format::block_bytes * TILE_ROWS;
    }
  }
  return target;
}

}  // namespace

EXPORT void tile_matrix(int type, const u8* source, int rows, int columns, u8* target) {
  with_format(type, [&](auto format) { write_tiles<decltype(format)>(source, rows, columns, target); });
}
