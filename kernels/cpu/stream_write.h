// The pending write of StreamsArgs, and the norm after it.
#pragma once

#include <cmath>

#include "kernels/cpu/machine.h"
#include "kernels/ops/mixer_math.h"

INLINE Floats activation(Floats x, bool silu) {
  return (silu ? x : splat<Floats>(1.0f)) / (exponential(-x) + 1.0f);
}

INLINE int rows_of(const Machine& machine, bool outputs_only) {
  return outputs_only ? machine.batch->outputs : machine.batch->rows;
}

// For one stream of row or output `index`. Its norm goes to row `target` of the results.
INLINE void write_stream(const StreamsArgs& args, const Batch& batch, int index, int stream, i64 target) {
  const i64 row = args.outputs_only ? batch.output[index].row : index, line = row * args.streams + stream;
  float* x = args.x + line * args.width;
  if (args.added) {
    const float* added = args.added + (row * args.added_streams + stream % args.added_streams) * args.width;
    const Floats weight = splat<Floats>(
        args.weights ? args.weight_scale * sigmoid(args.weights[line] * args.input_scale) : 1.0f);
    for (int i = 0; i < args.width; i += LANES)
      store(x + i, fused(load<Floats>(added + i), weight, args.replaces ? Floats{} : load<Floats>(x + i)));
  }
  if (!args.gain) return;
  const i64 start = (target * args.streams + stream) * args.width;
  rms_normalize(x, args.gain + stream * args.width, args.width, args.epsilon, args.values + start);
  quantize(args.values + start, args.width, args.blocks + start / 32);
}
