// The RMS norm of rows. Several kernels begin or end with it, and it has the same bits in blocks of any size.
#pragma once

#include "kernels/cuda/common.cuh"

// A lane's part of a span of floats.
struct Eight {
  float4 low, high;

  static INLINE Eight at(const float* source) { return {load4(source), load4(source + 4)}; }

  INLINE void store(float* target) const {
    store4(target, low);
    store4(target + 4, high);
  }

  // Writes values[index .. index + 7] in both forms, if they are `inside` the row. The whole warp calls it.
  INLINE void store_both(i64 index, float* values, ActivationBlock* blocks, bool inside) const {
    if (inside) store(values + index);
    const float parts[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    quantize_lanes(parts, blocks + index / 32, WHOLE_WARP, inside);
  }
};

// The block's warps share the spans of some rows, and call action(row, column, inside). A lane past the end
// of its row is not `inside`, and gets the first column of the span.
template <int Rows, class Action>
INLINE void each_eight(int width, Action action) {
#pragma unroll 1
  for (int item = warp_index(); item < Rows * divide_up(width, SPAN); item += blockDim.x / 32) {
    const int start = item / Rows * SPAN, column = start + 8 * lane_index();
    action(item % Rows, column < width ? column : start, column < width);
  }
}

// The whole block calls store(column, the normed Eight, inside), as in each_eight. That may overwrite x.
template <class Store>
INLINE void normalize(const float* x, const float* gain, int width, float epsilon, Store store) {
  constexpr int parts = 16;  // of the row's sum: span s belongs to part s % 16
  __shared__ float4 part_sums[parts / 4];
  const int used = min(parts, divide_up(width, SPAN));
#pragma unroll 1
  for (int part = warp_index(); part < used; part += blockDim.x / 32) {
    float squares = 0;
#pragma unroll 1
    for (int column = part * SPAN + 8 * lane_index(); column < width; column += parts * SPAN) {
      const Eight in = Eight::at(x + column);
      squares = add_products(in.high, in.high, add_products(in.low, in.low, squares));
    }
    squares = warp_sum(squares);
    float* sums = reinterpret_cast<float*>(part_sums);
    if (lane_index() == part) sums[part] = squares;
    if (part == 0 && lane_index() >= used && lane_index() < parts) sums[lane_index()] = 0;
  }
  finish_copies();  // of the gain, if the caller has begun any
  __syncthreads();
  each_eight<1>(width, [&](int, int column, bool inside) {
    const Eight in = inside ? Eight::at(x + column) : Eight{}, own = Eight::at(gain + column);
    const auto sum = [](float4 four) { return (four.x + four.y) + (four.z + four.w); };
    const float squares = sum({sum(part_sums[0]), sum(part_sums[1]), sum(part_sums[2]), sum(part_sums[3])});
    const float factor = rsqrtf(__fdividef(squares, width) + epsilon);
    const auto normed = [&](float4 a, float4 b) {
      return float4{a.x * factor * b.x, a.y * factor * b.y, a.z * factor * b.z, a.w * factor * b.w};
    };
    store(column, Eight{normed(in.low, own.low), normed(in.high, own.high)}, inside);
  });
}

// The whole block norms `x` into row `row` of the op's outputs. x and the gain may lie in shared memory.
INLINE void write_norm(const NormArgs& args, const float* x, const float* gain, i64 row) {
  normalize(x, gain, args.width, args.epsilon, [&](int column, Eight normed, bool inside) {
    const i64 index = row * args.width + column;
    if (!args.accumulate) return normed.store_both(index, args.values, args.blocks, inside);
    if (!inside) return;
    const Eight old = Eight::at(args.values + index);
    const float scale = args.scale ? *args.scale : 1.0f;
    const auto added = [&](float4 a, float4 b) {
      return float4{(a.x + b.x) * scale, (a.y + b.y) * scale, (a.z + b.z) * scale, (a.w + b.w) * scale};
    };
    Eight{added(old.low, normed.low), added(old.high, normed.high)}.store(args.values + index);
  });
}
