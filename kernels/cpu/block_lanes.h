// How the CPU reads a tiled block (the B of formats.h), with the table lookups of each instruction set.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/formats.h"

template <class Format>
struct alignas(64) Codebook {
  u16 grid[Format::grid_entries + 32];  // a gather reads past its entry
  u8 levels[16];                        // with the format's bias
};

template <class Format>
inline Codebook<Format> codebook;  // filled by set_codebook()

// Each instruction set defines:
//   look_up_bytes(table, numbers)   every byte's entry of 16
//   look_up(table, indexes)         every lane's entry; AVX-512 has look_up_pairs instead
#if defined(__AVX512VNNI__)

INLINE Words look_up_bytes(const u8* table, Words numbers) {
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(table)),
                                    (__m512i)numbers);
}

// The entries of 32 indexes of 16 bits. A permutation covers 64 entries, and the higher bits choose among
// those.
template <int Entries>
INLINE __m512i look_up_pairs(const u16* table, __m512i indexes) {
  if constexpr (Entries == 64) {
    return _mm512_permutex2var_epi16(load<__m512i>(table), indexes, load<__m512i>(table + 32));
  } else {
    constexpr int half = Entries / 2;
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indexes, _mm512_set1_epi16(half)),
                                   look_up_pairs<half>(table, indexes),
                                   look_up_pairs<half>(table + half, indexes));
  }
}

#elif defined(__AVX2__)

INLINE Words look_up_bytes(const u8* table, Words numbers) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)numbers);
}

INLINE Words look_up(const u16* table, Words indexes) {
  return (Words)_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), (__m256i)indexes, 2) & 0xFFFFu;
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

INLINE Words look_up(const u16* table, Words indexes) {
  return Words{table[indexes[0]], table[indexes[1]], table[indexes[2]], table[indexes[3]]};
}

#endif

// Reads one block's fields for the LANES rows of a tile that start at `row`.
struct BlockLanes {
  const u8* start;
  int row;

  INLINE Words word(int offset) const { return load<Words>(start + offset * TILE_ROWS + 4 * row); }
  INLINE Floats half(int offset) const { return load_halves(start + offset * TILE_ROWS + 2 * row); }
  INLINE Floats bfloat(int offset) const { return from_bits(half_bits(offset) << 16); }
  INLINE Words half_bits(int offset) const {
    return __builtin_convertvector(load<Halves>(start + offset * TILE_ROWS + 2 * row), Words);
  }
  INLINE Words byte(int offset) const { return load_bytes(start + offset * TILE_ROWS + row); }

  template <class Format>
  static INLINE Words level(Format, Words numbers) {
    return look_up_bytes(codebook<Format>.levels, numbers);
  }

  // The calls for a group's words repeat lookups, which the compiler merges.
  template <class Format>
  INLINE Words grid_entry(Format, int pair, int which) const {
#if defined(__AVX512VNNI__)
    const Words indexes = Format::index(*this, 2 * pair) | Format::index(*this, 2 * pair + 1) << 16;
    const Words both = (Words)look_up_pairs<Format::grid_entries>(codebook<Format>.grid, (__m512i)indexes);
    return which ? both >> 16 : both & 0xFFFFu;
#else
    return look_up(codebook<Format>.grid, Format::index(*this, 2 * pair + which));
#endif
  }
};
