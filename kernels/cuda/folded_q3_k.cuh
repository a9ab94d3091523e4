// Q3_K in the trunk, which need not agree with the CPU. A code times its negated scale fits a signed byte.
// Multiplied as integers, two groups become one, which halves the float work.
#pragma once

#include "kernels/quant/formats_k.h"

struct FoldedQ3_K : Q3_K {
  static constexpr int group_weights = 32, code_bits = 8, bias = 128;

  template <class B>
  static INLINE auto run_factor(const B& block, int run) {
    return 32u - six_bits(block, run);
  }
  template <class B>
  static INLINE auto codes(const B& block, int run, int word) {
    const auto factor = run_factor(block, run);
    return Q3_K::codes(block, run, word) * factor + (u32(bias) - factor * u32(Q3_K::bias)) * 0x01010101u;
  }
  template <class B>
  static INLINE auto scale(const B& block, int) {
    return -block.half(108);
  }
};
