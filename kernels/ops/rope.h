// Rotary position embedding. The angles of a batch's rows are computed once in a pass, for all its layers.
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"

// How an op rotates `dims` dimensions of a head, from dimension `first` on.
struct Rope {
  const float* angles;  // [rows][cos, sin][dims / 2]
  int first;
  int dims;
  int adjacent_pairs;  // rotate (2i, 2i + 1) rather than (i, i + dims / 2)
};

struct AnglesArgs {
  const double* turns;  // [pairs]: whole turns for each position
  float* angles;        // [rows][cos, sin][pairs]
  int pairs;
  int shift;        // is added to each row's position
  float magnitude;  // multiplies cos and sin
};

// The Taylor series of cos (FirstPower 0) or sin (1), for an angle within a half turn of zero.
template <int FirstPower>
INLINE double taylor_series(double angle) {
  double term = FirstPower ? angle : 1, sum = term;
#ifdef __CUDACC__
#pragma unroll
#else
#pragma GCC unroll 16
#endif
  for (int n = FirstPower + 2; n < 26; n += 2) sum += term *= angle * angle * (-1.0 / (n * (n - 1)));
  return sum;
}

// From IEEE operations alone, since a maths library's results vary with the machine.
INLINE void write_angle(const AnglesArgs& args, i64 row, int position, int pair) {
  const double turns = (position + args.shift) * args.turns[pair];
  const double angle = 6.283185307179586 * (turns - double(i64(turns + 0.5)));
  args.angles[2 * row * args.pairs + pair] = taylor_series<0>(angle) * args.magnitude;
  args.angles[(2 * row + 1) * args.pairs + pair] = taylor_series<1>(angle) * args.magnitude;
}
