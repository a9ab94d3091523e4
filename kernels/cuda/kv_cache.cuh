// Reads and writes the KV pages. HEAD_DIM and INT8 are set at compile time.
// In a page K is [PAGE][HEAD_DIM] and V is [HEAD_DIM][PAGE], so that adjacent numbers are matrix fragments.
#pragma once

#include "kernels/cuda/common.cuh"

INLINE PageCache page_of(const AttentionArgs& args, int slot, int page, int kv_head) {
  const i64 number = args.page_table[slot * args.slot_pages + page], bytes = HeadCache::bytes(HEAD_DIM, INT8);
  u8* start = args.cache + number * args.page_stride + kv_head * 2 * bytes;
  return {{start, HEAD_DIM}, {start + bytes, HEAD_DIM}};
}

// A warp writes 32 dimensions of one cell, each lane at its own index.
INLINE void write_number(HeadCache cache, int cell, int dimension, int index, float value) {
  if (!INT8) {
    cache.halves()[index] = to_half(value);
    return;
  }
  const float amax = from_bits(warp_max(bits_of(value) & 0x7FFFFFFFu));
  cache.codes()[index] = amax >= SMALLEST_AMAX ? __float2int_rn(value * (127.0f / amax)) : 0;
  cache.scales(dimension)[cell] = to_half(amax / 127.0f);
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

// Eight dimensions of a cell's key.
INLINE uint4 read_keys(HeadCache keys, int cell, int dimension) {
  if (!INT8) return *reinterpret_cast<const uint4*>(keys.halves() + cell * HEAD_DIM + dimension);
  const u32 scale = keys.scales(dimension)[cell] * 0x10001u;
  return widen(keys.codes() + cell * HEAD_DIM + dimension, {scale, scale, scale, scale});
}

// One dimension of eight cells' values.
INLINE uint4 read_values(HeadCache values, int cell, int dimension) {
  if (!INT8) return *reinterpret_cast<const uint4*>(values.halves() + dimension * PAGE + cell);
  return widen(values.codes() + dimension * PAGE + cell,
               *reinterpret_cast<const uint4*>(values.scales(dimension) + cell));
}
