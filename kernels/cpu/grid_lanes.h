// How the CPU looks up the entries of a grid format, for a slice of 32 weights at a time.
//
// A finder is made from a tiled block, and has:
//   find(block, quad, entries)   the quad's four entries, for the block's lanes
//   with_signs(entry, signs)     the level numbers
//   level(numbers)               their codes
//   slices_at_once               how far to unroll: constant shifts are faster, but lengthen the build
#pragma once

#include <array>

#include "kernels/cpu/block_lanes.h"

template <class Format>
struct alignas(64) GridTable {
  // At most half of an entry's bits are in use. So with this shift, one part of it folds into another.
  static constexpr int FOLD = Format::entry_weights == 4 ? 4 : 2;

  void fill(const u32* grid) {
    for (int index = 0; index < Format::grid_entries; index++) {
      const u32 entry = entries[index] = grid[index], bytes = entry >> 1 | entry >> (9 - FOLD);
      folded_halves[index] = entry >> 1 | entry >> (17 - FOLD);
      folded_bytes[0][index] = bytes;
      folded_bytes[1][index] = bytes >> 16;
    }
  }

  u32 margin[16];  // a vector load may reach a little past either end of the entries
  u32 entries[Format::grid_entries];
  u16 folded_halves[Format::grid_entries];
  u8 folded_bytes[2][Format::grid_entries];
};

template <class Format>
inline GridTable<Format> grid_table;  // filled by set_codebook()

template <class Format>
struct FinderBase {
  static INLINE Words with_signs(Words entry, Words signs) { return entry | (signs & Format::sign_bits); }
  static INLINE Words level(Words numbers) { return look_up_bytes(level_table<Format>, numbers); }

  // The indexes of a quad's entries `first` and `first` + 2, in the halves of each lane.
  static INLINE Words index_pair(const BlockLanes& block, int quad, int first) {
    const Words low = Format::low_bytes(block, quad) >> (8 * first) & 0x00FF00FFu;
    if constexpr (Format::grid_entries == 256) {
      return low;
    } else {
      constexpr u32 high_mask = (Format::grid_entries - 256) * 0x00010001u;
      return low | (Format::high_bits(block, quad) << (8 - 8 * first) & high_mask);
    }
  }
};

#if defined(__AVX512VNNI__)

// 32 indexes at once, by permuting halves.
template <class Format>
class PlainFinder : public FinderBase<Format> {
 public:
  static constexpr int slices_at_once = 1;

  explicit PlainFinder(const u8*) {}

  INLINE void find(const BlockLanes& block, int quad, Words* entries) const {
    constexpr int fold = GridTable<Format>::FOLD;
    constexpr u32 used = fold == 4 ? 0x0E0E0E0Eu : 0x66666666u;
    const auto unfolded = [](Words half) { return (half << 1 | half << (17 - fold)) & used; };
    unrolled<2>([&](auto first) INLINED {
      const auto indexes = (__m512i)this->index_pair(block, quad, first);
      const auto both = (Words)halves_at<Format::grid_entries>(grid_table<Format>.folded_halves, indexes);
      entries[first] = unfolded(both & 0xFFFFu);
      entries[first + 2] = unfolded(both >> 16);
    });
  }

 private:
  // A permutation covers 64 entries, and the higher bits choose among those.
  template <int Entries>
  static INLINE __m512i halves_at(const u16* table, __m512i indexes) {
    if constexpr (Entries == 64) {
      return _mm512_permutex2var_epi16(load<__m512i>(table), indexes, load<__m512i>(table + 32));
    } else {
      constexpr int half = Entries / 2;
      return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indexes, _mm512_set1_epi16(half)),
                                     halves_at<half>(table, indexes), halves_at<half>(table + half, indexes));
    }
  }
};

// 64 indexes at once, by permuting bytes. That needs VBMI, which the first processors with VNNI lack. So the
// compiler is not told of it, and its instructions are spelled out.
template <class Format>
class VbmiFinder {
 public:
  static constexpr int slices_at_once = 8;

  explicit VbmiFinder(const u8*) {}

  INLINE void find(const BlockLanes& block, int quad, Words* entries) const {
    Indexes indexes = {(__m512i)Format::low_bytes(block, quad)};
    if constexpr (Format::grid_entries > 256) indexes.high = (__m512i)Format::high_bits(block, quad);
    const __m512i first = bytes_at<Format::grid_entries>(grid_table<Format>.folded_bytes[0], indexes);
    const __m512i second = bytes_at<Format::grid_entries>(grid_table<Format>.folded_bytes[1], indexes);
    // Each half of a lane gets both bytes of an entry: of entries 0 and 2, or of 1 and 3.
    constexpr __mmask64 odd_bytes = 0xAAAAAAAAAAAAAAAA;
    const __m512i neighbours = _mm512_set4_epi32(0x0E0F0C0D, 0x0A0B0809, 0x06070405, 0x02030001);
    const __m512i pairs[2] = {_mm512_mask_shuffle_epi8(first, odd_bytes, second, neighbours),
                              _mm512_mask_shuffle_epi8(second, ~odd_bytes, first, neighbours)};
    unrolled<4>([&](auto entry) INLINED { entries[entry] = unfolded(pairs[entry % 2], entry / 2); });
  }

  // Stray bits stay between the numbers, and level() is blind to them.
  static INLINE Words with_signs(Words entry, Words signs) {
    constexpr int second_where_third = 0xD8;
    const __m512i mask = _mm512_set1_epi32(Format::sign_bits);
    return (Words)_mm512_ternarylogic_epi32((__m512i)entry, (__m512i)signs, mask, second_where_third);
  }

  static INLINE Words level(Words numbers) {
    Words codes;
    asm("vpermb %2, %1, %0" : "=v"(codes) : "v"(numbers), "v"(load<Words>(level_table<Format>)));
    return codes;
  }

 private:
  struct Indexes {
    __m512i low;
    __m512i high;
  };

  // It covers 128 entries, and leaves the index in the bytes that the mask spares.
  static INLINE __m512i permuted(const u8* table, __m512i bytes, __mmask64 mask) {
    asm("vpermi2b %3, %2, %0%{%1%}"
        : "+v"(bytes)
        : "Yk"(mask), "v"(load<__m512i>(table)), "m"(*reinterpret_cast<const __m512i*>(table + 64)));
    return bytes;
  }

  template <int Entries>
  static INLINE __m512i bytes_at(const u8* table, const Indexes& indexes) {
    if constexpr (Entries == 256) {
      const __mmask64 upper = _mm512_movepi8_mask(indexes.low);
      return permuted(table + 128, permuted(table, indexes.low, _knot_mask64(upper)), upper);
    } else {
      constexpr int half = Entries / 2;
      return _mm512_mask_blend_epi8(_mm512_test_epi8_mask(indexes.high, _mm512_set1_epi8(half / 256)),
                                    bytes_at<half>(table, indexes), bytes_at<half>(table + half, indexes));
    }
  }

  // Each byte is taken from any bit of two lanes, modulo 64. It starts one bit low, to leave room for the
  // sign.
  static INLINE Words unfolded(__m512i pair, int half) {
    constexpr u64 fold = GridTable<Format>::FOLD, parts = fold << 8 | 8 << 16 | (8 + fold) << 24;
    const u64 starts = parts + 0x01010101u * (16 * half + 63);
    Words entry;
    asm("vpmultishiftqb %2, %1, %0"
        : "=v"(entry)
        : "v"(_mm512_set1_epi64(starts | (starts + 0x20202020u) << 32)), "v"(pair));
    return entry;
  }
};

#elif defined(__AVXVNNI__)

// The Intel processors that run this build have a fast gather instruction.
template <class Format>
class PlainFinder : public FinderBase<Format> {
 public:
  static constexpr int slices_at_once = 8;

  explicit PlainFinder(const u8*) {}

  INLINE void find(const BlockLanes& block, int quad, Words* entries) const {
    const auto* table = reinterpret_cast<const int*>(grid_table<Format>.entries);
    unrolled<2>([&](auto first) INLINED {
      const Words indexes = this->index_pair(block, quad, first);
      entries[first] = (Words)_mm256_i32gather_epi32(table, (__m256i)(indexes & 0xFFFFu), 4);
      entries[first + 2] = (Words)_mm256_i32gather_epi32(table, (__m256i)(indexes >> 16), 4);
    });
  }
};

#elif defined(__AVX2__)

// A load for each lane, which beats the gather instruction on Zen.
template <class Format>
class PlainFinder : public FinderBase<Format> {
 public:
  static constexpr int slices_at_once = 1;

  INLINE explicit PlainFinder(const u8* weights) {
    if constexpr (WIDE) {
      unrolled<QUADS * PARTS>([&](auto i) INLINED {
        const BlockLanes block = {weights, i % PARTS * LANES};
        constexpr u32 high_mask = (Format::grid_entries / 256 - 1) * 0x01010101u;
        const auto low = (__m256i)Format::low_bytes(block, i / PARTS);
        const auto high = (__m256i)(Format::high_bits(block, i / PARTS) & high_mask);
        store(indexes_[i][0], _mm256_unpacklo_epi8(low, high));
        store(indexes_[i][1], _mm256_unpackhi_epi8(low, high));
      });
      asm("" : "+m"(indexes_));  // else the compiler extracts each from a register
    }
  }

  INLINE void find(const BlockLanes& block, int quad, Words* entries) const {
    const u32* table = grid_table<Format>.entries;
    asm("" : "+r"(table));  // one base register for all the offsets below
    __m128i found[4][2];
    unrolled<LANES>([&](auto lane) INLINED {
      constexpr int place = lane % 4;
      const auto indexes = indexes_of(block, quad, lane);
      unrolled<4>([&](auto entry) INLINED {
        const u32* at = table + indexes[entry];
        __m128i& four = found[entry][lane / 4];
        // The load starts early, so that the entry arrives in its lane.
        four = place ? _mm_blend_epi32(four, load<__m128i>(at - place), 1 << place) : _mm_loadu_si32(at);
      });
    });
    unrolled<4>([&](auto entry)
                    INLINED { entries[entry] = (Words)_mm256_set_m128i(found[entry][1], found[entry][0]); });
  }

 private:
  static constexpr int QUADS = Format::block_weights / Format::entry_weights / 4;
  static constexpr bool WIDE = Format::grid_entries > 256;  // else the tile's own bytes are the indexes

  // A B that tells where a word lies.
  struct Address {
    BlockLanes block;
    INLINE const u8* word(int offset) const { return block.word_address(offset); }
  };

  // A lane's four indexes, from one load.
  INLINE std::array<u64, 4> indexes_of(const BlockLanes& block, int quad, int lane) const {
    u64 rest = WIDE ? load<u64>(indexes_[quad * PARTS + block.row / LANES][lane % 4 / 2][lane / 4][lane % 2])
                    : load<u32>(Format::low_bytes(Address{block}, quad) + 4 * lane);
    const auto next_half = [&](int shift) INLINED {
      rest >>= shift;
      asm("" : "+r"(rest));  // else each index is shifted out of a copy of its own
      return rest;
    };
    const u64 first = next_half(0), second = next_half(16);
    if constexpr (WIDE) return {first & 0xFFFF, second & 0xFFFF, next_half(16) & 0xFFFF, next_half(16)};
    return {first & 0xFF, first >> 8 & 0xFF, second & 0xFF, second >> 8};
  }

  // [quad and part][lane % 4 / 2][lane / 4][lane % 2][entry], as the unpack instructions leave them
  alignas(64) u16 indexes_[QUADS * PARTS][2][2][2][4];
};

#else

template <class Format>
class PlainFinder : public FinderBase<Format> {
 public:
  static constexpr int slices_at_once = 1;

  explicit PlainFinder(const u8*) {}

  INLINE void find(const BlockLanes& block, int quad, Words* entries) const {
    const u32* table = grid_table<Format>.entries;
    unrolled<4>([&](auto entry) INLINED {
      const Words at = this->index_pair(block, quad, entry % 2) >> (16 * (entry / 2)) & 0xFFFFu;
      entries[entry] = Words{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
    });
  }
};

#endif

// The B of formats.h for one slice of a grid format.
template <class Format, class Finder>
struct GridLanes : BlockLanes {
  static constexpr int QUADS = 8 / Format::entry_weights;

  INLINE GridLanes(const BlockLanes& block, const Finder& finder, int slice) : BlockLanes(block) {
    unrolled<QUADS>([&](auto quad) INLINED { finder.find(block, slice * QUADS + quad, entries + 4 * quad); });
  }

  INLINE Words signed_entry(Format, u32, u32 entry, Words signs) const {
    return Finder::with_signs(entries[entry], signs);
  }
  static INLINE Words level(Format, Words numbers, int high) { return Finder::level(numbers >> (4 * high)); }

  Words entries[4 * QUADS];
};

// Reads a tiled block slice by slice. Without a grid, a slice is one group.
template <class Format, template <class> class Finder>
struct Slices {
  static constexpr int weights = Format::group_weights, count = Format::block_weights / weights;
  static constexpr int at_once = LANES == 4 ? 1 : count;

  INLINE explicit Slices(const u8* block) : start(block) {}
  INLINE BlockLanes lanes(int, int row) const { return {start, row}; }

  const u8* start;
};

template <class Format, template <class> class Finder>
  requires(Format::grid_entries > 0)
struct Slices<Format, Finder> {
  static constexpr int weights = 32, count = Format::block_weights / weights;
  static constexpr int at_once = Finder<Format>::slices_at_once;

  INLINE explicit Slices(const u8* block) : start(block), finder(block) {}
  INLINE GridLanes<Format, Finder<Format>> lanes(int slice, int row) const {
    return {{start, row}, finder, slice};
  }

  const u8* start;
  Finder<Format> finder;
};
