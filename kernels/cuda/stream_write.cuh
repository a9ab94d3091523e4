// The pending write of StreamsArgs. STREAMS and WIDTH are set at compile time.
#pragma once

#include "kernels/cuda/mixers.cuh"

// The row of the streams that becomes row `index` of the results.
INLINE int source_row(const StreamsArgs& args, const Batch* batch, int index) {
  return args.outputs_only ? batch->output[index].row : index;
}

// How much of `added` a stream gains.
INLINE float write_share(const StreamsArgs& args, float logit) {
  return args.weights ? args.weight_scale * activation(logit * args.input_scale, false) : 1.0f;
}

// Four columns of one stream, from each of column_of(0) to column_of(Parts - 1) on.
// Loading is apart from using, so that the loads of several can be in flight together.
template <int Parts>
struct StreamWrite {
  float4 x[Parts], added[Parts];
  float logit;

  template <class ColumnOf>
  INLINE void load(const StreamsArgs& args, int row, int stream, ColumnOf column_of) {
    const int line = row * STREAMS + stream;
    const float* own = args.x + i64(line) * WIDTH;
    const float* other = args.added + i64(args.added_streams > 1 ? line : row) * WIDTH;
#pragma unroll
    for (int part = 0; part < Parts; part++) {
      x[part] = args.replaces ? float4{} : load4(own + column_of(part));
      added[part] = args.added ? load4(other + column_of(part)) : float4{};
    }
    logit = args.weights ? args.weights[line] : 0.0f;
  }

  INLINE float4 result(const StreamsArgs& args, int part) const {
    return fused(added[part], write_share(args, logit), x[part]);
  }
};
