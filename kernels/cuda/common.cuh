// What every CUDA module needs: scalar helpers, warp reductions and the activation quantizer.
#pragma once

#include "kernels/cuda/sizes.h"
#include "kernels/ops/dense.h"

// The most threads of a block, and optionally how many such blocks a multiprocessor must have registers for.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

extern __shared__ uint4 shared_memory[];

constexpr u32 WHOLE_WARP = 0xFFFFFFFFu;

INLINE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
INLINE u32 bits_of(float value) { return __float_as_uint(value); }
INLINE float from_bits(u32 bits) { return __uint_as_float(bits); }
INLINE float to_float(u32 value) { return float(value); }
INLINE float minus_infinity() { return from_bits(0xFF800000u); }

#include "kernels/ops/elementary.h"
#include "kernels/ops/epilogue.h"

// An expert's scales and biases are read past L1, like its weights: a copy may just have brought them.
INLINE float finish_product(const Epilogue& epilogue, int row, float product) {
  const auto load = [](const float* at) { return __ldcg(at); };
  return apply_epilogue(epilogue, row, product, load, load);
}

INLINE int lane_index() { return threadIdx.x % 32; }
INLINE int warp_index() { return threadIdx.x / 32; }
INLINE int divide_up(int amount, int size) { return (amount + size - 1) / size; }

// For amounts from 0 to 2^20, in a fifth of the instructions of an integer division.
INLINE int divide_small(int amount, int size) { return __fdividef(amount + 0.5f, size); }

// From Hopper on, a kernel may start while the one before it runs.
constexpr bool KERNELS_OVERLAP = __CUDA_ARCH__ >= 900;

// A processor answers loads in order. So a kernel that cannot start early asks for its inputs before its
// weights, if it can do so without waiting for them.
constexpr bool INPUTS_FIRST = __CUDA_ARCH__ >= 800 && !KERNELS_OVERLAP;

INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel starts once every block has called this, or has ended.
INLINE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Every kernel calls this before it reads what the one before it writes. Weights and the batch may be read
// earlier, and past L1 so may what older kernels wrote: none releases the next before its own wait is over.
// Attention's folds do, but only they read what the kernel before them writes. So does a gated read's first.
INLINE void await_previous_kernel() {
  wait_for_previous_kernel();
  release_next_kernel();
}

INLINE void prefetch_line(const u8* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Some threads, by default the whole block, ask for these bytes in L2.
INLINE void prefetch(const void* start, int bytes, int thread = threadIdx.x, int threads = blockDim.x) {
#pragma unroll 1
  for (int offset = 128 * thread; offset < bytes; offset += 128 * threads) {
    prefetch_line(static_cast<const u8*>(start) + offset);
  }
}

// For weights that a step reads once. They leave L2 first, so code, parameters and activations stay there.
// They pass L1, whose lines may be older than a kernel that has started early.
template <class Field>
INLINE u32 load_weights(const Field* field) {
#if __CUDA_ARCH__ >= 800
  u64 policy;
  u32 value;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  if constexpr (sizeof(Field) == 1) {
    asm volatile("ld.global.cg.L2::cache_hint.L2::128B.u8 %0, [%1], %2;"
                 : "=r"(value)
                 : "l"(field), "l"(policy));
  } else if constexpr (sizeof(Field) == 2) {
    asm volatile("ld.global.cg.L2::cache_hint.L2::128B.u16 %0, [%1], %2;"
                 : "=r"(value)
                 : "l"(field), "l"(policy));
  } else {
    asm volatile("ld.global.cg.L2::cache_hint.L2::128B.u32 %0, [%1], %2;"
                 : "=r"(value)
                 : "l"(field), "l"(policy));
  }
  return value;
#else
  return __ldcg(field);
#endif
}

// Copies 16 bytes to shared memory. They are there after finish_copies().
INLINE void start_copy(u8* shared, const u8* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(shared))),
               "l"(global));
#else
  *reinterpret_cast<uint4*>(shared) = *reinterpret_cast<const uint4*>(global);
#endif
}

// Likewise for a float. Unlike a load, it holds no register that a later instruction could wait for.
INLINE void start_copy(float* shared, const float* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(u32(__cvta_generic_to_shared(shared))),
               "l"(global));
#else
  *shared = *global;
#endif
}

// The whole block starts to copy a multiple of 16 bytes.
INLINE void start_copies(void* shared, const void* global, int bytes) {
#pragma unroll 1
  for (int i = 16 * threadIdx.x; i < bytes; i += 16 * blockDim.x)
    start_copy(static_cast<u8*>(shared) + i, static_cast<const u8*>(global) + i);
}

INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

INLINE float from_half(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

INLINE u16 to_half(float value) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

INLINE float4 load4(const float* source) { return *reinterpret_cast<const float4*>(source); }
INLINE void store4(float* target, float4 values) { *reinterpret_cast<float4*>(target) = values; }

INLINE float4 fused(float4 a, float b, float4 c) {
  return {fused(a.x, b, c.x), fused(a.y, b, c.y), fused(a.z, b, c.z), fused(a.w, b, c.w)};
}

INLINE float add_products(float4 a, float4 b, float sum) {
  return fused(a.w, b.w, fused(a.z, b.z, fused(a.y, b.y, fused(a.x, b.x, sum))));
}

INLINE float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}

INLINE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(WHOLE_WARP, value);
#else
  for (int distance = 16; distance > 0; distance /= 2)
    value = max(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  return value;
#endif
}

// Every thread gets the sum. `scratch` has a float per warp.
INLINE float block_sum(float value, float* scratch) {
  value = warp_sum(value);
  if (lane_index() == 0) scratch[warp_index()] = value;
  __syncthreads();
  return warp_sum(lane_index() < blockDim.x / 32 ? scratch[lane_index()] : 0.0f);
}

// Unsigned keys in the order of their floats, none of them 0. NaN comes last.
INLINE u32 ordered_key(float value) {
  const u32 bits = bits_of(value + 0.0f);
  return max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u);
}

// 32 / Count adjacent lanes, from a multiple of that, make one block from Count values each. All of `lanes`
// call it together, which is quickest if those are the whole warp.
template <int Count>
INLINE void quantize_lanes(const float (&values)[Count], ActivationBlock* block, u32 lanes, bool stores) {
  constexpr int sharing = 32 / Count;
  // Comparing bit patterns lets NaN and infinity win, so that they reach the logits through the scale.
  u32 largest = 0;
  for (int i = 0; i < Count; i++) largest = max(largest, bits_of(values[i]) & 0x7FFFFFFFu);
  for (int distance = sharing / 2; distance > 0; distance /= 2)
    largest = max(largest, __shfl_xor_sync(lanes, largest, distance));
  const float amax = from_bits(largest), inverse = 127.0f / amax;
  const bool has_codes = amax >= SMALLEST_AMAX && largest < 0x7F800000u;
  u32 words[Count / 4] = {};
  int sum = 0;
#pragma unroll
  for (int i = 0; i < Count; i++) {
    const int code = has_codes ? __float2int_rn(values[i] * inverse) : 0;
    words[i / 4] |= u32(code & 255) << (8 * (i % 4));
    sum += code;
  }
  for (int distance = 1; distance < sharing / 2; distance *= 2) sum += __shfl_xor_sync(lanes, sum, distance);
  const int other_half = __shfl_xor_sync(lanes, sum, sharing / 2);
  if (!stores) return;
  for (int i = 0; i < Count / 4; i++)
    reinterpret_cast<u32*>(block->codes)[lane_index() % sharing * (Count / 4) + i] = words[i];
  if (lane_index() % sharing == 0) {
    const float scale = amax < SMALLEST_AMAX ? 0.0f : amax / 127.0f;
    const u32 half_sums = u32(sum & 0xFFFF) | u32(other_half) << 16;
    *reinterpret_cast<uint4*>(&block->scale) = {bits_of(scale), bits_of(scale * float(sum + other_half)),
                                                half_sums, 0};
  }
}

// Eight adjacent lanes, from a multiple of eight, make one block from four values each.
INLINE void quantize_quarters(float4 values, ActivationBlock* block) {
  const float parts[4] = {values.x, values.y, values.z, values.w};
  quantize_lanes(parts, block, 0xFFu << (lane_index() & 24), true);
}

// Writes values[index .. index + 3] in both forms.
INLINE void store_both(float4 quarter, i64 index, float* values, ActivationBlock* blocks) {
  store4(values + index, quarter);
  quantize_quarters(quarter, blocks + index / 32);
}
