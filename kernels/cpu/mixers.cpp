// The ops of ops/mixers.h. A vector lane is a channel or a column, so no sum depends on the vector's length.
#include "kernels/cpu/stream_write.h"

namespace {

constexpr int STRIP = 256;  // channels of one task
constexpr int MAX_DELTA_DIM = 128;

void activate_strip(const ActivateArgs& args, i64 row, int first, int count) {
  float* out = args.values + row * args.width + first;
  const float factor = (args.row_gate ? sigmoid(args.row_gate[row]) : 1.0f) / float(args.streams);
  for (int stream = 0; stream < args.streams; stream++) {
    const i64 start = (row * args.streams + stream) * args.width + first;
    for (int i = 0; i < count; i += LANES) {
      Floats x = args.x ? load<Floats>(args.x + start + i) : Floats{};
      Floats term = args.y ? load<Floats>(args.y + start + i) : splat<Floats>(1.0f);
      if (args.limit > 0) clamp_gated(args.limit, x, term);
      term *= factor;
      if (args.x) {
        term *= args.gelu ? x * activation(gelu_logit(x), false) : activation(x, args.silu);
      }
      store(out + i, stream ? load<Floats>(out + i) + term : term);
    }
  }
  quantize(out, count, args.blocks + (row * args.width + first) / 32);
}

void activate(Machine& machine, const ActivateArgs& args) {
  const int strips = divide_up(args.width, STRIP);
  machine.each_row(rows_of(machine, args.outputs_only) * strips, [&](int task) {
    const int first = task % strips * STRIP;
    activate_strip(args, task / strips, first, std::min(STRIP, args.width - first));
  });
}

void streams(Machine& machine, const StreamsArgs& args) {
  machine.each_row(rows_of(machine, args.outputs_only) * args.streams, [&](int task) {
    write_stream(args, *machine.batch, task / args.streams, task % args.streams, task / args.streams);
  });
}

void agreement(Machine& machine, const AgreementArgs& args) {
  machine.each_row(machine.batch->rows * args.streams, [&](i64 task) {
    const float dot = dot_product(args.a + task * args.width, args.b + task * args.width, args.width);
    args.out[task] = signed_root(dot, args.width);
  });
}

void gather(Machine& machine, const GatherArgs& args) {
  const Batch& batch = *machine.batch;
  for (i64 i = 0; i < rows_of(machine, args.outputs_only); i++) {
    const i64 source = args.outputs_only ? batch.output[i].row : batch.row[i].source;
    std::copy_n(args.source + source * args.width, args.width, args.target + i * args.width);
  }
}

void convolve_strip(const ConvolveArgs& args, const Segment& segment, const ConvolutionRows& rows, int first,
                    int count) {
  static constexpr float zeros[STRIP] = {};
  const auto input = [&](int row) { return rows[row] ? rows[row] + first : zeros; };
  for (int row = 0; row < segment.rows; row++) {
    float* out = args.out + i64(segment.first + row) * args.channels + first;
    const float* inputs[TAPS];
    for (int tap = 0; tap < TAPS; tap++) inputs[tap] = input(row - (TAPS - 1 - tap) * args.dilation);
    for (int i = 0; i < count; i += LANES) {
      Floats sum = {};
      for (int tap = 0; tap < TAPS; tap++) {
        sum = fused(load<Floats>(inputs[tap] + i), load<Floats>(args.taps + tap * args.channels + first + i),
                    sum);
      }
      store(out + i, args.silu ? activation(sum, true) : sum);
    }
    for (int head = 0; head < std::min(count, args.unit_channels - first); head += args.head_dim) {
      const float factor =
          1.0f / std::sqrt(dot_product(out + head, out + head, args.head_dim) + UNIT_EPSILON);
      for (int i = head; i < head + args.head_dim; i += LANES) store(out + i, load<Floats>(out + i) * factor);
    }
    if (args.journal && row >= segment.kept) {
      std::copy_n(input(row), count,
                  args.journal + (segment.line + row - segment.kept) * args.channels + first);
    }
  }
  for (int line = 0; segment.kept && line < rows.reach; line++) {
    std::copy_n(input(segment.kept - rows.reach + line), count, rows.history + line * args.channels + first);
  }
}

void convolve(Machine& machine, const ConvolveArgs& args) {
  const Batch& batch = *machine.batch;
  const int strips = divide_up(args.channels, STRIP);
  machine.pool.run(batch.segments * strips, [&](int task, int) {
    const Segment& segment = batch.segment[task / strips];
    const int first = task % strips * STRIP;
    convolve_strip(args, segment, {args, segment, batch.row[segment.first]}, first,
                   std::min(STRIP, args.channels - first));
  });
}

// One token, on LANES columns of a head's matrix: [dim][LANES] with a stride of 16. Returns their outputs.
template <bool ByChannel>
INLINE Floats delta_token(const float* before, float* after, int dim, const float* query, const float* key,
                          const float* keeps, Floats value, DeltaGates gates) {
  constexpr int chains = 4;
  const auto total = [](const Floats(&sums)[chains]) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
  Floats recalled[chains] = {}, out[chains] = {};
  for (int k = 0; k < dim; k += chains) {
    unrolled<chains>([&](int j) {
      const Floats cell = load<Floats>(before + 16 * (k + j));
      recalled[j] = fused(ByChannel ? cell * keeps[k + j] : cell, splat<Floats>(key[k + j]), recalled[j]);
    });
  }
  const Floats change = (value - total(recalled) * gates.keep) * gates.strength;
  for (int k = 0; k < dim; k += chains) {
    unrolled<chains>([&](int j) {
      const Floats cell =
          fused(change, splat<Floats>(key[k + j]),
                load<Floats>(before + 16 * (k + j)) * (ByChannel ? keeps[k + j] : gates.keep));
      store(after + 16 * (k + j), cell);
      out[j] = fused(cell, splat<Floats>(query[k + j]), out[j]);
    });
  }
  return total(out);
}

// For row i of a segment. A draft's inputs go to the journal.
DeltaGates delta_gates(const DeltaArgs& args, const Segment& segment, int i, int head) {
  const auto input = [&](const float* rows, float* journal) {
    const float value = gate_input(args, rows, journal, segment, i, head);
    save_gate_input(args, journal, segment, i, head, value);
    return value;
  };
  const float strength = sigmoid(input(args.strengths, args.strength_journal));
  if (args.decay_bound != 0) return {1.0f, strength};
  const float step = input(args.decays, args.decay_journal) + args.biases[head];
  const float softplus = step < 20.0f ? logarithm(1.0f + exponential(step)) : step;
  return {exponential(args.rates[head] * softplus), strength};
}

// What each channel of a head keeps at row i of a segment. A draft's decays go to the journal.
void channel_keeps(const DeltaArgs& args, const Segment& segment, int i, int head, float* keeps) {
  const int width = args.heads * args.dim, first = head * args.dim;
  const float* decays = journaled_row(args.decays, args.decay_journal, width, segment, i) + first;
  if (float* line = journal_line(args.decay_journal, width, segment, i))
    std::copy_n(decays, args.dim, line + first);
  for (int k = 0; k < args.dim; k += LANES) {
    const Floats step = load<Floats>(decays + k) + load<Floats>(args.biases + first + k);
    store(keeps + k, exponential(args.decay_bound * activation(step * -args.rates[head], false)));
  }
}

// A head's matrix is [dim / 16][dim][16]: strips of columns, each of which stays in L1 for many tokens.
template <bool ByChannel>
void delta_head(const DeltaArgs& args, const Segment& segment, const Row& first, int head) {
  constexpr int chunk = 32;
  static constexpr float zeros[MAX_DELTA_DIM * MAX_DELTA_DIM] = {};
  float drafted[MAX_DELTA_DIM * MAX_DELTA_DIM];
  const int dim = args.dim, key_start = head % args.key_heads * dim;
  float* kept = reinterpret_cast<float*>(args.matrices + first.slot * args.state_stride) + head * dim * dim;
  const auto after = [&](int i) { return i < segment.kept ? kept : drafted; };
  const float query_scale = 1.0f / std::sqrt(float(dim));
  for (int start = 0; start < segment.rows; start += chunk) {
    const int end = std::min(segment.rows, start + chunk);
    DeltaGates gates[chunk];
    for (int i = start; i < end; i++) gates[i - start] = delta_gates(args, segment, i, head);
    float keeps[chunk][MAX_DELTA_DIM];
    for (int i = start; ByChannel && i < end; i++) channel_keeps(args, segment, i, head, keeps[i - start]);
    for (int column = 0; column < dim; column += LANES) {
      const int offset = column / 16 * 16 * dim + column % 16;
      for (int i = start; i < end; i++) {
        const int row = segment.first + i;
        const Floats value = load<Floats>(args.values.of(row) + head * dim + column);
        const float* before = first.position + i ? after(i - 1) : zeros;
        const Floats out =
            delta_token<ByChannel>(before + offset, after(i) + offset, dim, args.queries.of(row) + key_start,
                                   args.keys.of(row) + key_start, keeps[i - start], value, gates[i - start]);
        store(args.out + (i64(segment.first + i) * args.heads + head) * dim + column, out * query_scale);
      }
    }
  }
}

void norm_head(const DeltaArgs& args, i64 row, int head) {
  const i64 start = (row * args.heads + head) * args.dim;
  float* out = args.out + start;
  rms_normalize(out, args.gain, args.dim, args.epsilon, out);
  for (int i = 0; i < args.dim; i += LANES)
    store(out + i, load<Floats>(out + i) * activation(load<Floats>(args.gates + start + i), args.silu));
  quantize(out, args.dim, args.blocks + start / 32);
}

void delta(Machine& machine, const DeltaArgs& args) {
  const Batch& batch = *machine.batch;
  for (int i = 0; i < args.convolutions; i++) convolve(machine, args.convolution[i]);
  machine.pool.run(batch.segments * args.heads, [&](int task, int) {
    const Segment& segment = batch.segment[task % batch.segments];
    const int head = task / batch.segments;
    (args.decay_bound != 0 ? delta_head<true> : delta_head<false>)(args, segment, batch.row[segment.first],
                                                                   head);
    for (int i = 0; args.gates && i < segment.rows; i++) norm_head(args, segment.first + i, head);
  });
}

}  // namespace

EXPORT void record_activate(Machine* machine, const ActivateArgs* args) { machine->record(activate, *args); }
EXPORT void record_streams(Machine* machine, const StreamsArgs* args) { machine->record(streams, *args); }
EXPORT void record_agreement(Machine* machine, const AgreementArgs* args) {
  machine->record(agreement, *args);
}
EXPORT void record_gather(Machine* machine, const GatherArgs* args) { machine->record(gather, *args); }
EXPORT void record_convolve(Machine* machine, const ConvolveArgs* args) { machine->record(convolve, *args); }
EXPORT void record_delta(Machine* machine, const DeltaArgs* args) { machine->record(delta, *args); }
