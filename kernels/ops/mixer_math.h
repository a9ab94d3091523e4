// What the CPU and CUDA kernels of mixers.h share. The back end includes elementary.h first.
#pragma once

#include "kernels/ops/mixers.h"

constexpr float UNIT_EPSILON = 1e-6f;

INLINE float sigmoid(float x) { return 1.0f / (exponential(-x) + 1.0f); }

INLINE float signed_root(float dot, int width) {
  const float score = dot / sqrtf(float(width)), size = score < 0 ? -score : score;
  const float root = sqrtf(size < 1e-6f ? 1e-6f : size);
  return score == 0 ? 0.0f : score < 0 ? -root : root;
}

// One segment's inputs to a convolution. Row -1 is the last before the segment.
struct ConvolutionRows {
  const float* inputs;
  float* history;
  int channels;
  int reach;
  bool fresh;  // the sequence starts here, whatever its slot holds

  INLINE ConvolutionRows(const ConvolveArgs& args, const Segment& segment, const Row& first)
      : inputs(args.x ? args.x + i64(segment.first) * args.channels
                      : args.journal + segment.line * args.channels),
        history(reinterpret_cast<float*>(args.history + first.slot * args.state_stride)),
        channels(args.channels),
        reach((TAPS - 1) * args.dilation),
        fresh(first.position == 0) {}

  // Null for zeros.
  INLINE const float* operator[](int row) const {
    if (row >= 0) return inputs + i64(row) * channels;
    return fresh ? nullptr : history + (reach + row) * channels;
  }
};

struct DeltaGates {
  float keep;      // what is left of the state
  float strength;  // of the new association
};

// For row i of a segment. With `saves`, a draft's inputs go to the journal.
INLINE DeltaGates delta_gates(const DeltaArgs& args, const Segment& segment, int i, int head, bool saves) {
  const auto saved = [&](int line) { return args.journal + 2 * line * args.heads + head; };
  const i64 index = i64(segment.first + i) * args.heads + head;
  const float decay = args.decays ? args.decays[index] : saved(segment.line + i)[0];
  const float strength = args.decays ? args.strengths[index] : saved(segment.line + i)[args.heads];
  if (saves && i >= segment.kept) {
    saved(segment.line + i - segment.kept)[0] = decay;
    saved(segment.line + i - segment.kept)[args.heads] = strength;
  }
  const float step = decay + args.biases[head];
  const float softplus = step < 20.0f ? logarithm(1.0f + exponential(step)) : step;
  return {exponential(args.rates[head] * softplus), sigmoid(strength)};
}
