// The ops of mixed_streams.h.
#include <cmath>

#include "kernels/cpu/machine.h"
#include "kernels/ops/mixed_stream_math.h"

namespace {

// A task takes four of the matrix's rows, which then stay in cache for several rows of the batch.
void compute_logits(Machine& machine, const ReadStreamsArgs& args) {
  const int rows = machine.batch->rows, columns = MIXED_STREAMS * args.width;
  const int strips = args.logit_count / MIXED_STREAMS;
  machine.pool.run(strips * divide_up(rows, BATCH_ROWS), [&](int task, int) {
    const int first = task % strips * MIXED_STREAMS, first_row = task / strips * BATCH_ROWS;
    for (i64 row = first_row; row < std::min(rows, first_row + BATCH_ROWS); row++) {
      const float* x = args.x + row * columns;
      const float factor = rms_factor(x, columns, args.epsilon);
      for (int index = first; index < first + MIXED_STREAMS; index++) {
        args.logits[row * args.logit_count + index] =
            dot_product(x, args.matrix + index * columns, columns) * factor;
      }
    }
  });
}

float read_coefficient(const ReadStreamsArgs& args, const float* logits, int stream) {
  return sigmoid(fused(logits[stream], args.scales[0], args.biases[stream])) + args.mixing_epsilon;
}

void store_write_coefficients(const ReadStreamsArgs& args, const float* logits, float* coefficients) {
  float mix[MIXED_STREAMS][MIXED_STREAMS];
  for (int i = 0; i < MIXED_STREAMS; i++) {
    const int write = FIRST_WRITE + i, first = FIRST_MIX + i * MIXED_STREAMS;
    coefficients[write] = 2.0f * sigmoid(fused(logits[write], args.scales[1], args.biases[write]));
    float largest = -3e38f;
    for (int j = 0; j < MIXED_STREAMS; j++) {
      mix[i][j] = fused(logits[first + j], args.scales[2], args.biases[first + j]);
      largest = mix[i][j] > largest ? mix[i][j] : largest;
    }
    for (int j = 0; j < MIXED_STREAMS; j++) mix[i][j] = exponential(mix[i][j] - largest);
  }
  store_balanced(args, mix, coefficients);
}

void add_streams(const ReadStreamsArgs& args, i64 row, float* out, const float (&shares)[MIXED_STREAMS]) {
  const float* x = args.x + row * MIXED_STREAMS * args.width;
  for (int i = 0; i < args.width; i += LANES) {
    Floats sum = {};
    for (int stream = 0; stream < MIXED_STREAMS; stream++)
      sum = fused(load<Floats>(x + stream * args.width + i), splat<Floats>(shares[stream]), sum);
    store(out + row * args.width + i, sum);
  }
}

void read_streams(Machine& machine, const ReadStreamsArgs& args) {
  compute_logits(machine, args);
  machine.each_row(machine.batch->rows, [&](i64 row) {
    const float* logits = args.logits + row * args.logit_count;
    if (args.coefficients)
      store_write_coefficients(args, logits, args.coefficients + row * STREAM_COEFFICIENTS);
    float shares[MIXED_STREAMS];
    for (int stream = 0; stream < MIXED_STREAMS; stream++)
      shares[stream] = read_coefficient(args, logits, stream);
    add_streams(args, row, args.out, shares);
    if (row == 0 && args.usual.shares) note_shares(args.usual, shares);
    if (!args.prediction.values) return;
    for (int stream = 0; stream < MIXED_STREAMS; stream++)
      shares[stream] = args.prediction.usual_shares[stream] + 0.5f;
    add_streams(args, row, args.prediction.values, shares);
  });
}

void mix_streams(Machine& machine, const MixStreamsArgs& args) {
  machine.each_row(machine.batch->rows, [&](i64 row) {
    const float* coefficients = args.coefficients + row * STREAM_COEFFICIENTS;
    float* x = args.x + row * MIXED_STREAMS * args.width;
    for (int i = 0; i < args.width; i += LANES) {
      const Floats added = load<Floats>(args.added + row * args.width + i);
      Floats old[MIXED_STREAMS];
      for (int stream = 0; stream < MIXED_STREAMS; stream++)
        old[stream] = load<Floats>(x + stream * args.width + i);
      for (int to = 0; to < MIXED_STREAMS; to++) {
        Floats sum = added * coefficients[FIRST_WRITE + to];
        for (int from = 0; from < MIXED_STREAMS; from++)
          sum = fused(old[from], splat<Floats>(coefficients[FIRST_MIX + from * MIXED_STREAMS + to]), sum);
        store(x + to * args.width + i, sum);
      }
    }
  });
}

}  // namespace

EXPORT void record_read_streams(Machine* machine, const ReadStreamsArgs* args) {
  machine->record(read_streams, *args);
}
EXPORT void record_mix_streams(Machine* machine, const MixStreamsArgs* args) {
  machine->record(mix_streams, *args);
}
