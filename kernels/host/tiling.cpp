// Rearranges matrices from the file's layout into tiles (see formats.h).
#include <algorithm>
#include <cstring>

#include "kernels/formats.h"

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
void reorder(IQ2_XXS, u8* block) { change_words<plane_of_sevens>(block, 6, 66, 8); }
void reorder(IQ2_S, u8* block) { change_words<plane>(block, 34, 66); }
void reorder(IQ3_XXS, u8* block) { change_words<plane_of_sevens>(block, 66, 98); }
void reorder(IQ3_S, u8* block) { change_words<plane>(block, 74, 106); }

// In the file, an entry is 16 bits: nine of index, then seven signs.
void reorder(IQ2_XS, u8* block) {
  for (int offset = 2; offset < 66; offset += 8) {
    u8 *first = block + offset * TILE_ROWS, *second = first + 4 * TILE_ROWS;
    for (int row = 0; row < TILE_ROWS; row++) {
      // Each word becomes two low bytes and then two high ones.
      const u32 a = swap_bits(read<u32>(first + 4 * row), 0xFF00u, 8),
                b = swap_bits(read<u32>(second + 4 * row), 0xFF00u, 8);
      const u32 high = a >> 16 | (b & 0xFFFF0000u);
      write(first + 4 * row, (a & 0xFFFFu) | b << 16);
      write(second + 4 * row, plane((high >> 1 & 0x7F7F7F7Fu) | (high << 7 & 0x80808080u)));
    }
  }
}

// In the file, IQ1_M ends with four times 16 bits: four scales of three bits, and a nibble of the factor.
void gather_factor(const u8* source, u8* block) {
  u32 factor = 0, low = 0, high = 0;
  for (int part = 0; part < 4; part++) {
    const u32 bits = read<u16>(source + 48 + 2 * part);
    factor |= bits >> 12 << (4 * part);
    for (int i = 0; i < 4; i++) {
      low |= (bits >> (3 * i) & 3) << (2 * (4 * part + i));
      high |= (bits >> (3 * i + 2) & 1) << (4 * part + i);
    }
  }
  write(block, u16(factor));
  std::memcpy(block + 2, source, 48);
  write(block + 50, low);
  write(block + 54, u16(high));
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

EXPORT void tile_expert(const ExpertLayer* layer, const u8* gate, const u8* up, const u8* down, u8* target) {
  with_format(layer->gate_up_type, [&](auto format) {
    using Format = decltype(format);
    const i64 row_bytes = tile_bytes<Format>(layer->hidden) / TILE_ROWS;
    for (int first = 0; first < layer->width; first += 32) {
      target = write_tiles<Format>(gate + first * row_bytes, 32, layer->hidden, target);
      target = write_tiles<Format>(up + first * row_bytes, 32, layer->hidden, target);
    }
  });
  tile_matrix(layer->down_type, down, layer->hidden, layer->width, target);
}
