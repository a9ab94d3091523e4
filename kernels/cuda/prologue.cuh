// A norm or an activation whose result a GEMV multiplies. Every block computes all of it again, in shared
// memory, which takes less time than a launch of its own.
#pragma once

#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/norm.cuh"

// At most one of the two ops has a width.
// Shared memory: the quantized rows, the rows of x, and then the gain or the rows of y.
template <int Rows>
class Prologue {
 public:
  INLINE Prologue(const NormArgs& norm, const ActivateArgs& activation, u8* shared)
      : norm_(norm),
        activation_(activation),
        width_(norm.width + activation.width),
        blocks_(reinterpret_cast<ActivationBlock*>(shared)),
        x_(reinterpret_cast<float*>(blocks_ + Rows * width_ / 32)),
        y_(x_ + Rows * width_) {}

  INLINE bool exists() const { return width_ > 0; }

  INLINE void start_loads() const {
    const float *x = norm_.width ? norm_.x : activation_.x, *y = norm_.width ? norm_.gain : activation_.y;
    if (x) start_copies(x_, x, Rows * width_ * sizeof(float));
    if (y) start_copies(y_, y, (norm_.width ? 1 : Rows) * width_ * sizeof(float));
  }

  // Afterwards the results have replaced x.
  INLINE void compute() const {
    __shared__ float row_gates[Rows];
    if (threadIdx.x < Rows)
      row_gates[threadIdx.x] = activation_.row_gate ? activation_.row_gate[threadIdx.x] : 0;
    finish_copies();
    __syncthreads();
    const auto store = [&](int row, int column, Eight values, bool inside) {
      values.store_both(row * width_ + column, x_, blocks_, inside);
    };
    if (norm_.width) return normalize<Rows>(x_, y_, width_, norm_.epsilon, store);
    each_eight<Rows>(width_, [&](int row, int column, bool inside) {
      const Eight ones = {{1, 1, 1, 1}, {1, 1, 1, 1}};
      const Eight x = inside && activation_.x ? Eight::at(x_ + row * width_ + column) : ones;
      const Eight y = inside && activation_.y ? Eight::at(y_ + row * width_ + column) : ones;
      const float factor = row_factor(activation_, row_gates[row]);
      store(row, column,
            {add_activated(activation_, x.low, y.low, {}) * factor,
             add_activated(activation_, x.high, y.high, {}) * factor},
            inside);
    });
  }

  // For the other ops that read the results. The grid's blocks share the work.
  INLINE void write_results() const {
    const auto write = [](void* target, const void* source, int bytes) {
#pragma unroll 1
      for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes / 16; i += gridDim.x * blockDim.x)
        static_cast<uint4*>(target)[i] = static_cast<const uint4*>(source)[i];
    };
    write(norm_.width ? norm_.values : activation_.values, x_, Rows * width_ * sizeof(float));
    write(norm_.width ? norm_.blocks : activation_.blocks, blocks_,
          Rows * width_ / 32 * sizeof(ActivationBlock));
  }

 private:
  const NormArgs& norm_;
  const ActivateArgs& activation_;
  const int width_;
  ActivationBlock* const blocks_;
  float *const x_, *const y_;
};
