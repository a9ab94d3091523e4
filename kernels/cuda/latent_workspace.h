// The shared memory of a block of latent attention, before its cells. All padding spreads rows over the
// banks.
// Python reads this header.
#pragma once

#include "kernels/ops/latent_attention.h"

constexpr int LATENT_THREADS = 256, LATENT_CELL_PADDING = 16;
struct alignas(16) LatentWorkspace {
  float scores[4][LATENT_QUERIES][LATENT_STEP + 8];             // over each quarter of the dimensions
  u16 weights[LATENT_QUERIES][LATENT_STEP + 8];                 // fp16
  float keeps[LATENT_QUERIES];                                  // the factor on the sums so far, in a step
  float fold_keeps[LATENT_QUERIES], fold_adds[LATENT_QUERIES];  // on the totals and on a split's sums
};

// A GPU's first splits are shorter than LATENT_SPLIT, so that a short context keeps many processors busy too.
constexpr int SHORT_SPLITS = 16;  // of a quarter of that, and then as many of a half
constexpr int EXTRA_SPLITS = SHORT_SPLITS * 3 / 4 + SHORT_SPLITS / 2;
