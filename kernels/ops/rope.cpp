// The RoPE table, from IEEE operations alone: libm's results vary with the machine.
#include <cmath>

#include "kernels/graph/types.h"

namespace {

double power(double base, double fraction) {
  double result = 1;
  for (int bit = 0; bit < 52; bit++) {
    base = std::sqrt(base);
    fraction *= 2;
    if (fraction >= 1) {
      result *= base;
      fraction -= 1;
    }
  }
  return result;
}

// The Taylor series of cos (first_power 0) or sin (1), for an angle within a half turn of zero.
double series(double angle, int first_power) {
  double term = first_power ? angle : 1, sum = term;
  for (int n = first_power + 2; n < 26; n += 2) sum += term *= angle * angle * (-1.0 / (n * (n - 1)));
  return sum;
}

}  // namespace

// table: [positions][cos, sin][head_dim / 2]
EXPORT void fill_rope(double base, int positions, int head_dim, float* table) {
  constexpr double turn = 6.283185307179586;
  const int pairs = head_dim / 2;
  double turns_per_position[MAX_HEAD_DIM / 2];
  for (int pair = 0; pair < pairs; pair++)
    turns_per_position[pair] = 1 / (turn * power(base, double(pair) / pairs));
  for (int position = 0; position < positions; position++, table += head_dim) {
    for (int pair = 0; pair < pairs; pair++) {
      const double turns = position * turns_per_position[pair];
      const double angle = turn * (turns - double(i64(turns + 0.5)));
      table[pair] = series(angle, 0);
      table[pairs + pair] = series(angle, 1);
    }
  }
}
