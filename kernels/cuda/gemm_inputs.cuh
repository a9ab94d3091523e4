// Brings a stage of a GEMM's input rows into shared memory. Adjacent threads take adjacent 16 bytes of a row.
// Asynchronous copies take turns with two buffers. Other loads wait in registers until the one is free.
#pragma once

#include "kernels/cuda/gemm_warp.cuh"
#include "kernels/cuda/job.cuh"

template <class Format, class Product>
class InputCopier {
  static constexpr int stage_bytes = operand_bytes<Format>(Product::stage_columns);
  static constexpr int row_threads = Format::quantized ? 4 : 8, piece_bytes = 16 * row_threads;
  static constexpr int row_step = GEMM_THREADS / row_threads, rows = GEMM_ROWS / row_step;
  static constexpr int pieces = (stage_bytes + piece_bytes - 1) / piece_bytes;
  static constexpr int buffer_bytes = GEMM_ROWS * Product::input_stride;

 public:
  static constexpr bool asynchronous = __CUDA_ARCH__ >= 800 && !ON_TENSOR_CORES<Format>;
  static constexpr int shared_bytes = (1 + asynchronous) * buffer_bytes;

  static INLINE int other(int buffer) { return asynchronous ? buffer_bytes - buffer : 0; }

  INLINE InputCopier(const Job& job, u8* shared) : next_(reinterpret_cast<const uint4*>(job.matrix.operand)) {
    const int row = threadIdx.x / row_threads;
#pragma unroll
    for (int i = 0; i < rows; i++) {
      const u8* start = job.input<Format>(min(row + i * row_step, job.count - 1));
      starts_[i] = kept((start - job.matrix.operand + offset()) >> 4);
    }
    target_ = kept_address(shared + row * Product::input_stride + (ON_TENSOR_CORES<Format> ? 0 : offset()));
    count_ = kept(job.count - row);
    left_ = operand_bytes<Format>(job.columns);
    prefetch_span(0);
  }

  // Asks L2 for a span of floats, `stages` after the next stage. Quantized rows are small enough to be there.
  INLINE void prefetch_span(int stages) const {
    if constexpr (!Format::quantized) {
      const int distance = stages * stage_bytes + 7 * offset();
#pragma unroll
      for (int i = 0; i < rows; i++) {
        if (distance + offset() < left_)
          prefetch_line(reinterpret_cast<const u8*>(next_ + starts_[i]) + distance);
      }
    }
  }

  INLINE void start(int buffer) {
    // Only a row's last stage may be short.
    const auto copy = [&](bool is_whole) {
      each_piece([&](int i, int start, u8* target) {
        const uint4* source = next_ + starts_[i] + start / 16;
        if (!is_whole && start + offset() >= left_) return;
        if constexpr (asynchronous) {
          start_copy(target + buffer + start, reinterpret_cast<const u8*>(source));
        } else {
          held_[i][start / piece_bytes] = *source;
        }
      });
    };
    if (left_ >= stage_bytes) {
      copy(true);
    } else if (Format::quantized && Format::block_weights < Product::stage_columns && left_ > 0) {
      copy(false);
    }
    next_ += stage_bytes / 16, left_ -= stage_bytes;
  }

  INLINE void finish() const {
    if constexpr (asynchronous) {
      finish_copies();
    } else {
      __syncthreads();
      each_piece([&](int i, int start, u8* target) {
        if constexpr (ON_TENSOR_CORES<Format>) {
          Product::stage_input(target, offset(), held_[i][0]);
        } else {
          *reinterpret_cast<uint4*>(target + start) = held_[i][start / piece_bytes];
        }
      });
    }
    __syncthreads();
  }

 private:
  static INLINE int offset() { return 16 * (threadIdx.x % row_threads); }

  // Calls action(which of the thread's rows, the piece's first byte, the thread's place in the staged row).
  template <class Action>
  INLINE void each_piece(Action action) const {
#pragma unroll
    for (int i = 0; i < rows * pieces; i++) {
      const int row = i / pieces * row_step, start = i % pieces * piece_bytes;
      if (row < count_ && (start + piece_bytes <= stage_bytes || start + offset() < stage_bytes))
        action(i / pieces, start, in_shared<u8>(target_) + row * Product::input_stride);
    }
  }

  const uint4* next_;
  u32 starts_[rows];  // of the thread's rows in the operand, in units of 16 bytes
  uint4 held_[rows][pieces];
  u32 target_;
  int count_;  // of the rows from the thread's first on
  int left_;   // bytes of a row
};
