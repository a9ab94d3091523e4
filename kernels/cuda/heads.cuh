// What all kinds of attention share: norms and RoPE, cached numbers and fp16 products.
// The shape of RoPE is set at compile time: ROPE_FIRST, ROPE_DIMS and ADJACENT_PAIRS.
#pragma once

#include "kernels/ops/attention.h"
#include "kernels/cuda/common.cuh"

// One warp norms a head, if it has a gain, and rotates it. A lane gets dimensions 32 * step + lane.
// In decode the time is that of the longest chain of loads, so the constructor starts them all.
template <int Dim, bool Rotates = true>
struct Head {
  static constexpr int steps = Dim / 32, PAIRS = ROPE_DIMS / 2;
  float numbers[steps], gains[steps], cosines[steps], sines[steps];
  bool is_normed;

  static INLINE bool turns(int step) {
    return Rotates && ROPE_DIMS && 32 * step >= ROPE_FIRST && 32 * step < ROPE_FIRST + ROPE_DIMS;
  }
  static INLINE int rotated_index(int step) { return 32 * step + lane_index() - ROPE_FIRST; }

  // `angles` are those of the batch's first row.
  INLINE Head(const float* source, const float* gain, const float* angles, i64 row)
      : is_normed(gain != nullptr) {
    static_assert(ROPE_FIRST % 32 == 0);
#pragma unroll
    for (int step = 0; step < steps; step++) {
      numbers[step] = source[32 * step + lane_index()];
      gains[step] = gain ? gain[32 * step + lane_index()] : 1.0f;
      if (!turns(step)) continue;
      const int i = min(rotated_index(step), ROPE_DIMS - 1);
      const int pair = ADJACENT_PAIRS ? i / 2 : i < PAIRS ? i : i - PAIRS;
      cosines[step] = angles[row * ROPE_DIMS + pair];
      sines[step] = angles[row * ROPE_DIMS + PAIRS + pair];
    }
  }

  INLINE void norm_and_rotate(float epsilon) {
    float squares = 0, turned[steps];
#pragma unroll
    for (int step = 0; step < steps; step++) squares = fused(numbers[step], numbers[step], squares);
    const float inverse = rsqrtf(warp_sum(squares) * (1.0f / Dim) + epsilon);
    const float factor = is_normed ? inverse : 1.0f;  // without a branch, a warp's heads overlap
#pragma unroll
    for (int step = 0; step < steps; step++) numbers[step] = numbers[step] * factor * gains[step];
#pragma unroll
    for (int step = 0; step < steps; step++) {
      turned[step] = numbers[step];
      if (!turns(step)) continue;
      const int i = rotated_index(step), distance = ADJACENT_PAIRS ? 1 : PAIRS;
      const float later = at(32 * step + distance), earlier = at(32 * step - distance);
      const float partner = (ADJACENT_PAIRS ? i % 2 == 0 : i < PAIRS) ? -later : earlier;
      if (i < ROPE_DIMS) turned[step] = numbers[step] * cosines[step] + partner * sines[step];
    }
#pragma unroll
    for (int step = 0; step < steps; step++) numbers[step] = turned[step];
  }

  // Dimension first + lane, where `first` is a constant. Anything, outside the head.
  INLINE float at(int first) const {
    const int shift = first & 31, step = first >> 5;
    const float low = numbers[min(max(step, 0), steps - 1)], high = numbers[min(max(step + 1, 0), steps - 1)];
    return shift ? __shfl_sync(WHOLE_WARP, lane_index() < shift ? high : low, (lane_index() + shift) % 32)
                 : low;
  }
};

INLINE u32 pack_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 halves;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(high), "f"(low));
  return halves;
#else
  return to_half(low) | u32(to_half(high)) << 16;
#endif
}

// sums += a (16 x 16) times b (16 x 8)
INLINE void multiply(uint4 a, u32 b_low, u32 b_high, float (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
#else
#pragma unroll
  for (int half = 0; half < 2; half++) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(half ? a.z : a.x), "r"(half ? a.w : a.y), "r"(half ? b_high : b_low));
  }
#endif
}

// A warp writes 32 dimensions of one cell, each lane at its own index. Returns the fp16 that will be read.
template <bool Int8, int Cells>
INLINE u16 write_number(HeadCells<Cells> cache, int cell, int dimension, int index, float value) {
  if (!Int8) return cache.halves()[index] = to_half(value);
  const float amax = from_bits(warp_max(bits_of(value) & 0x7FFFFFFFu));
  const int code = amax >= SMALLEST_AMAX ? __float2int_rn(value * (127.0f / amax)) : 0;
  const u16 scale = to_half(amax / 127.0f);
  cache.codes()[index] = code;
  cache.scales(dimension)[cell] = scale;
  return to_half(code * from_half(scale));
}

// Eight codes as fp16, each pair times its pair of scales.
INLINE uint4 widen(const signed char* codes, uint4 scales) {
  const uint2 words = *reinterpret_cast<const uint2*>(codes);
  const auto pair = [](u32 word, u32 bytes, u32 scale) {
    // Under the exponent of 1024, a biased code is the fp16 number 1152 + code.
    u32 halves = __byte_perm(word ^ 0x80808080u, 0x64646464u, bytes);
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x64806480u));
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(scale));
    return halves;
  };
  return {pair(words.x, 0x4140, scales.x), pair(words.x, 0x4342, scales.y), pair(words.y, 0x4140, scales.z),
          pair(words.y, 0x4342, scales.w)};
}
