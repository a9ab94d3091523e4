// How the CPU reads a tiled block (the B of formats.h), with the table lookups of each instruction set.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/quant/formats.h"

template <class Format>
alignas(64) inline u8 level_table[64];  // with the format's bias, over and over; filled by set_codebook()

// Every byte's entry in a table of 16, by its low nibble.
#if defined(__AVX512VNNI__)

INLINE Words look_up_bytes(const u8* table, Words numbers) {
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(table)),
                                    (__m512i)numbers);
}

#elif defined(__AVX2__)

INLINE Words look_up_bytes(const u8* table, Words numbers) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)numbers);
}

#else

[[gnu::noinline, gnu::pure]] inline Words look_up_bytes(const u8* table, Words numbers) {
  Words found = {};
  for (int shift = 0; shift < 32; shift += 8) {
    const Words own = numbers >> shift & 15u;
    found |= Words{table[own[0]], table[own[1]], table[own[2]], table[own[3]]} << shift;
  }
  return found;
}

#endif

// Reads one block's fields for the LANES rows of a tile that start at `row`.
struct BlockLanes {
  const u8* start;
  int row;

  INLINE const u8* word_address(int offset) const { return start + offset * TILE_ROWS + 4 * row; }
  INLINE Words word(int offset) const { return load<Words>(word_address(offset)); }
  INLINE Floats half(int offset) const { return load_halves(start + offset * TILE_ROWS + 2 * row); }
  INLINE Floats bfloat(int offset) const { return from_bits(half_bits(offset) << 16); }
  INLINE Words half_bits(int offset) const {
    return __builtin_convertvector(load<Halves>(start + offset * TILE_ROWS + 2 * row), Words);
  }
  INLINE Words byte(int offset) const { return load_bytes(start + offset * TILE_ROWS + row); }

  template <class Format>
  static INLINE Words level(Format, Words numbers, int high) {
    return look_up_bytes(level_table<Format>, (numbers >> (4 * high)) & 0x0F0F0F0Fu);
  }
  static INLINE Words top_bit_everywhere(Words word) { return (Words)((Ints)word >> 31); }
};
