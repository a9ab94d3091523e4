// An activation whose result a GEMV multiplies. Every block computes all of it again, in shared memory, which
// takes less time than a launch of its own.
#pragma once

#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/norm.cuh"

// Shared memory: the quantized rows, the rows of x, and the rows of y.
template <int Rows>
class Prologue {
 public:
  INLINE Prologue(const ActivateArgs& args, u8* shared)
      : args_(args),
        blocks_(reinterpret_cast<ActivationBlock*>(shared)),
        x_(reinterpret_cast<float*>(blocks_ + Rows * args.width / 32)),
        y_(x_ + Rows * args.width) {}

  INLINE bool exists() const { return args_.width > 0; }

  INLINE void start_loads() const {
    if (args_.x) start_copies(x_, args_.x, Rows * args_.width * sizeof(float));
    if (args_.y) start_copies(y_, args_.y, Rows * args_.width * sizeof(float));
  }

  // Afterwards the results have replaced x.
  INLINE void compute() const {
    __shared__ float row_gates[Rows];
    if (threadIdx.x < Rows) row_gates[threadIdx.x] = args_.row_gate ? args_.row_gate[threadIdx.x] : 0;
    finish_copies();
    __syncthreads();
    each_eight<Rows>(args_.width, [&](int row, int column, bool inside) {
      const int index = row * args_.width + column;
      const Eight ones = {{1, 1, 1, 1}, {1, 1, 1, 1}};
      const Eight x = inside && args_.x ? Eight::at(x_ + index) : ones;
      const Eight y = inside && args_.y ? Eight::at(y_ + index) : ones;
      const float factor = row_factor(args_, row_gates[row]);
      const Eight out = {add_activated(args_, x.low, y.low, {}) * factor,
                         add_activated(args_, x.high, y.high, {}) * factor};
      out.store_both(index, x_, blocks_, inside);
    });
  }

  // For the other ops that read the results. The grid's blocks share the work.
  INLINE void write_results() const {
    const auto write = [](void* target, const void* source, int bytes) {
#pragma unroll 1
      for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes / 16; i += gridDim.x * blockDim.x)
        static_cast<uint4*>(target)[i] = static_cast<const uint4*>(source)[i];
    };
    write(args_.values, x_, Rows * args_.width * sizeof(float));
    write(args_.blocks, blocks_, Rows * args_.width / 32 * sizeof(ActivationBlock));
  }

 private:
  const ActivateArgs& args_;
  ActivationBlock* const blocks_;
  float *const x_, *const y_;
};
