// exp and log from IEEE operations alone, so that every device gets the same bits.
// F is a float or a vector of floats, U the matching unsigned type. The back end supplies
// fused(a, b, c), bits_of(F), from_bits(U) and to_float(U) before it includes this file.
#pragma once

#include "kernels/graph/types.h"

constexpr float ROUNDER = 12582912.0f;  // 1.5 * 2^23: adding it rounds to an integer in the low bits
constexpr float SMALLEST_AMAX = 0x1p-60f;

template <class F>
INLINE F splat(float value) {
  return value - F{};
}

// Exactly 0 below -87, and exactly 1 at 0.
template <class F>
INLINE F exponential(F argument) {
  const F x = argument > 88.0f ? splat<F>(88.0f) : argument;
  const F rounded = fused(x, splat<F>(1.44269502f), splat<F>(ROUNDER));
  const F whole = rounded - ROUNDER;
  F rest = fused(whole, splat<F>(-0.693359375f), x);
  rest = fused(whole, splat<F>(2.12194442e-4f), rest);
  F series = fused(rest, splat<F>(1.0f / 720), splat<F>(1.0f / 120));
  series = fused(series, rest, splat<F>(1.0f / 24));
  series = fused(series, rest, splat<F>(1.0f / 6));
  series = fused(series, rest, splat<F>(0.5f));
  series = fused(series, rest, splat<F>(1.0f));
  series = fused(series, rest, splat<F>(1.0f));
  const F power = from_bits((bits_of(rounded) << 23) + 0x3F800000u);
  return x < -87.0f ? F{} : series * power;
}

// For positive normal numbers.
template <class F>
INLINE F logarithm(F x) {
  const auto shifted = bits_of(x) + (0x3F800000u - 0x3F3504F3u);
  const F whole = to_float(shifted >> 23) - 127.0f;
  const F mantissa = from_bits((shifted & 0x007FFFFFu) + 0x3F3504F3u);  // in [sqrt(1/2), sqrt(2))
  const F ratio = (mantissa - 1.0f) / (mantissa + 1.0f);
  const F square = ratio * ratio;
  F series = fused(square, splat<F>(2.0f / 9), splat<F>(2.0f / 7));
  series = fused(series, square, splat<F>(2.0f / 5));
  series = fused(series, square, splat<F>(2.0f / 3));
  series = fused(series, square, splat<F>(2.0f));
  return fused(whole, splat<F>(0.693147182f), series * ratio);
}
