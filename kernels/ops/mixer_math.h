// What the CPU and CUDA kernels of mixers.h share. The back end includes elementary.h first.
#pragma once

#include "kernels/ops/mixers.h"

constexpr float UNIT_EPSILON = 1e-6f;

INLINE float sigmoid(float x) { return 1.0f / (exponential(-x) + 1.0f); }

// What predictions assume of a layer's gates: their mean over about the last eight steps. It ignores NaN,
// which would outlast the request that had it.
template <class F>
INLINE F running_mean(F mean, F value) {
  return value == value ? mean + (value - mean) * 0.125f : mean;
}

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

// Row i of a segment, in the batch or, if drafts are being replayed, in the journal.
INLINE const float* journaled_row(const float* rows, const float* journal, int width, const Segment& segment,
                                  int i) {
  return rows ? rows + i64(segment.first + i) * width : journal + (segment.line + i) * width;
}

// Where row i of a segment is saved, if it is a draft.
INLINE float* journal_line(float* journal, int width, const Segment& segment, int i) {
  return i < segment.kept ? nullptr : journal + (segment.line + i - segment.kept) * width;
}

struct DeltaGates {
  float keep;      // what is left of the state, unless each channel has its own decay
  float strength;  // of the new association
};

// A head's decay or strength at row i of a segment.
INLINE float gate_input(const DeltaArgs& args, const float* rows, const float* journal,
                        const Segment& segment, int i, int head) {
  return journaled_row(rows, journal, args.heads, segment, i)[head];
}

// Saves it, if the row is a draft.
INLINE void save_gate_input(const DeltaArgs& args, float* journal, const Segment& segment, int i, int head,
                            float value) {
  if (float* line = journal_line(journal, args.heads, segment, i)) line[head] = value;
}
