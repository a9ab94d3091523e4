// On AVX2: one group of a tile's weights times a few input rows, whose sums all stay in vector registers.
//
// The sums are independent of each other, so the processor always has an instruction whose operands are
// ready. That holds only in the order written here, and keep_order() stops the compiler from changing it.
#pragma once

#include <algorithm>

#include "kernels/cpu/simd.h"

#if defined(__AVXVNNI__)
constexpr bool HAS_VNNI = true;
#else
constexpr bool HAS_VNNI = false;
#endif

// All that the arithmetic depends on. Formats that agree in it share their code.
template <int GroupWeights, int CodeBits, bool HasBias, bool HasMinimum>
struct GroupShape {
  static constexpr int weights = GroupWeights, words = GroupWeights / 4;
  static constexpr bool has_minimum = HasMinimum;
  // Without VNNI, products are summed in shorts for as many words as cannot overflow them. Even one word of
  // 8-bit codes could, so those stay signed and move their sign to the activations.
  static constexpr int words_in_short = HAS_VNNI ? 1 : std::clamp(128 >> CodeBits, 1, words);
  static constexpr bool is_signed = !HAS_VNNI && CodeBits == 8, has_bias = HasBias && !is_signed;
  static constexpr int most_rows = words_in_short == 1 || words_in_short == words ? 4 : 3;
};

template <class Format>
using ShapeOf = GroupShape<Format::group_weights, HAS_VNNI ? 8 : std::max(Format::code_bits, 4),
                           Format::bias != 0, Format::has_minimum>;

template <class Vector>
INLINE void keep_order(Vector& value) {
  asm volatile("" : "+x"(value));
}

// Calls action(row, part) for each sum.
template <int Rows, int Parts, class Action>
INLINE void each_sum(Action action) {
  unrolled<Rows * Parts>([&](auto index) INLINED { action(index / Parts, index % Parts); });
}

// totals[row][part] = the sum of code * activation, with the activations from 16 * half on.
template <class Shape, int Rows, int Parts, class Group>
INLINE void dot(const Group& group, const ActivationBlock* const* inputs, int half,
                Ints (&totals)[Rows][Parts]) {
  [[maybe_unused]] Shorts shorts[Rows][Parts];
  unrolled<Shape::words>([&](auto word) INLINED {
    __m256i codes[Parts];
    unrolled<Parts>([&](auto part) INLINED { codes[part] = (__m256i)group.codes(word, part); });
    unrolled<Rows>([&](auto row) INLINED {
      const auto activations = (__m256i)broadcast_word(inputs[row]->codes + 16 * half + 4 * word);
#if defined(__AVXVNNI__)
      unrolled<Parts>([&](auto part) INLINED {
        Ints& total = totals[row][part];
        total = (Ints)_mm256_dpbusd_avx_epi32(word ? (__m256i)total : __m256i{}, codes[part], activations);
        keep_order(total);
      });
#else
      constexpr int batch = Shape::words_in_short;
      Shorts products[Parts];
      unrolled<Parts>([&](auto part) INLINED {
        products[part] =
            (Shorts)(Shape::is_signed ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes[part]),
                                                             _mm256_sign_epi8(activations, codes[part]))
                                      : _mm256_maddubs_epi16(codes[part], activations));
        keep_order(products[part]);
      });
      unrolled<Parts>([&](auto part) INLINED {
        Shorts& sum = shorts[row][part];
        sum = word % batch ? sum + products[part] : products[part];
        if constexpr (word % batch == batch - 1)
          sum = (Shorts)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
        keep_order(sum);
      });
      if constexpr (word % batch == batch - 1) {
        unrolled<Parts>([&](auto part) INLINED {
          Ints& total = totals[row][part];
          total = (word < batch ? Ints{} : total) + (Ints)shorts[row][part];
          keep_order(total);
        });
      }
#endif
    });
  });
}

// Adds the products to sums[row * PARTS + part]. A Group has codes(word, part), scale(part) and
// negated_minimum(part).
template <class Shape, int Rows, int Parts, class Group>
INLINE void add_group(const Group& group, int bias, const ActivationBlock* const* inputs, int half,
                      Floats* sums) {
  Ints totals[Rows][Parts];
  dot<Shape>(group, inputs, half, totals);
  Floats values[Rows][Parts];
  each_sum<Rows, Parts>([&](int row, int part) INLINED {
    if constexpr (Shape::has_bias) {
      const __m256i factors = _mm256_set1_epi32(bias_factors(bias, Shape::words, half));
      totals[row][part] += (Ints)_mm256_madd_epi16((__m256i)broadcast_word(inputs[row]->half_sums), factors);
    }
    keep_order(values[row][part] = to_float(totals[row][part]));
  });
  each_sum<Rows, Parts>([&](int row, int part) INLINED {
    keep_order(values[row][part] = fused(values[row][part] * group.scale(part),
                                         splat<Floats>(inputs[row]->scale), sums[row * PARTS + part]));
  });
  each_sum<Rows, Parts>([&](int row, int part) INLINED {
    if constexpr (Shape::has_minimum) {
      const ActivationBlock& input = *inputs[row];
      const float scaled_sum =
          Shape::words == 8 ? input.scaled_sum : input.scale * float(input.half_sums[half]);
      values[row][part] = fused(group.negated_minimum(part), splat<Floats>(scaled_sum), values[row][part]);
    }
    sums[row * PARTS + part] = values[row][part];
  });
}
