// The few operations that differ by instruction set. All else is written once over these vectors.
#pragma once

#include <cstring>
#include <utility>

#include "kernels/graph/types.h"

#if defined(__AVX512VNNI__)
#include <immintrin.h>
constexpr int LANES = 16;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#define INLINED __attribute__((always_inline))  // for lambdas

constexpr int PARTS = TILE_ROWS / LANES;  // vectors in 16 logical lanes

using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = u32 __attribute__((vector_size(4 * LANES)));
using Ints = int __attribute__((vector_size(4 * LANES)));
using Shorts = short __attribute__((vector_size(4 * LANES)));
using Halves = u16 __attribute__((vector_size(2 * LANES)));

template <class Vector>
INLINE Vector load(const void* source) {
  Vector value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class Vector>
INLINE void store(void* target, Vector value) {
  std::memcpy(target, &value, sizeof value);
}

// Calls action(0), action(1), ... with constants, so that shifts and offsets fold.
template <int Count, class Action>
INLINE void unrolled(Action action) {
  [&]<int... Index>(std::integer_sequence<int, Index...>) INLINED {
    (action(std::integral_constant<int, Index>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

INLINE Words bits_of(Floats value) { return (Words)value; }
INLINE Floats from_bits(Words bits) { return (Floats)bits; }
INLINE Floats to_float(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Floats to_float(Words value) { return to_float((Ints)value); }

INLINE Words broadcast_word(const void* source) {
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
  // On Zen the float broadcast is a plain load, and the integer one also takes a shuffle unit.
  return (Words)_mm256_broadcast_ss(static_cast<const float*>(source));
#else
  return Words{} + load<u32>(source);
#endif
}

INLINE u32 bits_of(float value) { return load<u32>(&value); }
INLINE float from_bits(u32 bits) { return load<float>(&bits); }
INLINE float to_float(u32 value) { return float(int(value)); }
INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

INLINE Ints lane_numbers() {
  static constexpr int numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Each instruction set defines:
//   fused(a, b, c)       a * b + c, rounded once
//   load_halves(p)       fp16 values, widened
//   load_codes(p)        int8 values, as floats
//   store_codes(p, x)    narrowed to int8, which they fit
//   load_bytes(p)        uint8 values, widened
//   to_half(x)           fp16, rounded to nearest even
//   dot<Format, N>(codes, block, half)
//                        per lane, the exact sum of (code - bias) * activation over N words of codes,
//                        against the block's activations from 16 * half on (AVX2: see register_tile.h)
#if defined(__AVX2__)

INLINE u16 to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

// The factors by which to multiply half_sums, as two shorts, to get -bias * sum(activations).
INLINE int bias_factors(int bias, int words, int half) {
  const u32 factor = u16(-bias);
  return words == 8 ? factor | factor << 16 : factor << (16 * half);
}

#endif
#if defined(__AVX512VNNI__)

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const void* source) { return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(source)); }
INLINE Floats load_codes(const void* source) {
  return to_float((Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, load<__m128i>(source)));
}
INLINE void store_codes(void* target, Ints codes) {
  store(target, _mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)codes));
}
INLINE Words load_bytes(const void* source) {
  return (Words)_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(source));
}

template <class Format, int N>
INLINE Ints dot(const Words (&codes)[N], const ActivationBlock& block, int half) {
  __m512i sum = {};
  if constexpr (Format::bias != 0) {
    sum = _mm512_madd_epi16((__m512i)broadcast_word(block.half_sums),
                            _mm512_set1_epi32(bias_factors(Format::bias, N, half)));
  }
  __m512i second = {};  // two short chains keep more products in flight than one long one
#pragma GCC unroll 8
  for (int word = 0; word < N; word++) {
    // The intrinsic would broadcast the activations with an instruction of its own.
    const auto& activations = *reinterpret_cast<const signed char (*)[4]>(block.codes + 16 * half + 4 * word);
    __m512i& chain = word < 4 ? sum : second;
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(chain) : "v"(codes[word]), "m"(activations));
  }
  return (Ints)sum + (Ints)second;
}

#elif defined(__AVX2__)

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const void* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }
INLINE Floats load_codes(const void* source) {
  return to_float((Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
}
INLINE Words load_bytes(const void* source) { return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(source)); }

INLINE void store_codes(void* target, Ints codes) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)codes), _mm256_extracti128_si256((__m256i)codes, 1));
  _mm_storeu_si64(target, _mm_packs_epi16(shorts, shorts));
}

#else

INLINE Floats fused(Floats a, Floats b, Floats c) {
  return Floats{fused(a[0], b[0], c[0]), fused(a[1], b[1], c[1]), fused(a[2], b[2], c[2]),
                fused(a[3], b[3], c[3])};
}

INLINE Floats load_halves(const void* source) {
  const Words half = __builtin_convertvector(load<Halves>(source), Words);
  const Words magnitude = (half & 0x7FFFu) << 13;
  const Words finite = bits_of(from_bits(magnitude) * 0x1p112f);  // also normalises subnormals
  return from_bits((magnitude >= 0x0F800000u ? magnitude | 0x7F800000u : finite) | (half & 0x8000u) << 16);
}

using Codes = signed char __attribute__((vector_size(LANES)));
INLINE Floats load_codes(const void* source) {
  return to_float(__builtin_convertvector(load<Codes>(source), Ints));
}
INLINE void store_codes(void* target, Ints codes) { store(target, __builtin_convertvector(codes, Codes)); }

INLINE Words load_bytes(const void* source) {
  using Bytes = u8 __attribute__((vector_size(LANES)));
  return __builtin_convertvector(load<Bytes>(source), Words);
}

INLINE u16 to_half(float value) {
  const u32 sign = bits_of(value) >> 16 & 0x8000u, magnitude = bits_of(value) & 0x7FFFFFFFu;
  if (magnitude >= 0x477FF000u) return sign | (magnitude > 0x7F800000u ? 0x7E00u : 0x7C00u);
  // Adding 0.5 leaves exactly a subnormal half's bits in the mantissa.
  if (magnitude < 0x38800000u) return sign | (bits_of(from_bits(magnitude) + 0.5f) - bits_of(0.5f));
  return sign | (magnitude - 0x38000000u + 0xFFFu + (magnitude >> 13 & 1)) >> 13;
}

template <class Format, int N>
INLINE Ints dot(const Words (&codes)[N], const ActivationBlock& block, int half) {
  Ints sum = {};
#pragma GCC unroll 8
  for (int word = 0; word < N; word++) {
    const Words activations = broadcast_word(block.codes + 16 * half + 4 * word);
    const Shorts even = (Shorts)(codes[word] & 0x00FF00FFu) - short(Format::bias);
    const Shorts odd = (Shorts)(codes[word] >> 8 & 0x00FF00FFu) - short(Format::bias);
    const Words pairs = (Words)(even * ((Shorts)(activations << 8) >> 8) + odd * ((Shorts)activations >> 8));
    sum += ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
  }
  return sum;
}

#endif

#include "kernels/ops/elementary.h"
#include "kernels/ops/epilogue.h"

// Applies the epilogue to the products of one tile, whose first weight row is `row`.
INLINE void finish_tile(const Epilogue& epilogue, int row, float* products) {
  if (!epilogue.scale && !epilogue.bias && epilogue.cap == 0) return;
  for (int lane = 0; lane < TILE_ROWS; lane += LANES) {
    store(products + lane,
          apply_epilogue(
              epilogue, row + lane, load<Floats>(products + lane),
              [](const float* at) { return load<Floats>(at); }, [](const float* at) { return *at; }));
  }
}

// A sum over 16 logical lanes and one tree, so that its bits do not depend on LANES.
// term(i, sum) adds the terms i .. i + LANES - 1 to sum. count is a multiple of 16.
template <class Term>
INLINE float sum_of(int count, Term term) {
  Floats sums[PARTS] = {};
  for (int start = 0; start < count; start += 16) {
#pragma GCC unroll 4
    for (int part = 0; part < PARTS; part++) sums[part] = term(start + part * LANES, sums[part]);
  }
  float lanes[16];
  std::memcpy(lanes, sums, sizeof lanes);
#pragma GCC unroll 4
  for (int width = 8; width > 0; width /= 2) {
    for (int lane = 0; lane < width; lane++) lanes[lane] += lanes[lane + width];
  }
  return lanes[0];
}

INLINE float dot_product(const float* a, const float* b, int count) {
  return sum_of(count,
                [&](int i, Floats sum) { return fused(load<Floats>(a + i), load<Floats>(b + i), sum); });
}

// For operations whose order does not matter.
template <class Vector, class Merge>
INLINE auto merge_lanes(Vector values, Merge merge) {
#pragma GCC unroll 4
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    Vector others;
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) others[lane] = values[lane ^ distance];
    values = merge(values, others);
  }
  return values[0];
}

template <class Vector>
INLINE auto largest_lane(Vector values) {
  return merge_lanes(values, [](Vector a, Vector b) { return a > b ? a : b; });
}
