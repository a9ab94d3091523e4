// The gated delta rule. DELTA_DIM and BY_CHANNEL (whether each channel has its own decay) are set at compile
// time.
#include "kernels/cuda/mixers.cuh"

constexpr int DELTA_BATCH = BY_CHANNEL ? 8 : 16;  // tokens that are brought to shared memory together

template <int Columns>
struct alignas(16) DeltaToken {
  float query[DELTA_DIM], key[DELTA_DIM], values[Columns];
#if BY_CHANNEL
  float keeps[DELTA_DIM];
#endif
};

// A thread's part of a head's matrix, which is [column][key]. Eight lanes share two columns, and number j of
// them has keys 32 * i + 4 * j and the next three. Adjacent lanes have the same keys, as shared memory then
// serves a warp in half the time.
struct DeltaCells {
  float4 cells[2][DELTA_DIM / 32];

  static INLINE int first_column() { return warp_index() * 8 + lane_index() % 4 * 2; }
  static INLINE int first_key(int i) { return 32 * i + lane_index() / 4 * 4; }

  template <class Action>
  INLINE void each(Action action) {
#pragma unroll
    for (int i = 0; i < 2 * (DELTA_DIM / 32); i++) action(cells[i % 2][i / 2], i % 2, first_key(i / 2));
  }

  // Past L1, as a small batch loads while the kernel before it still runs.
  INLINE void load(const float* matrix, bool is_fresh) {
    each([&](float4& four, int column, int key) {
      const float* source = matrix + (first_column() + column) * DELTA_DIM + key;
      four = is_fresh ? float4{} : __ldcg(reinterpret_cast<const float4*>(source));
    });
  }

  INLINE void store(float* matrix) {
    each([&](float4& four, int column, int key) {
      store4(matrix + (first_column() + column) * DELTA_DIM + key, four);
    });
  }

  // This lane's terms of its two columns' products.
  INLINE float2 times(const float* vector) {
    float2 sums[2] = {};
    each([&](float4& four, int column, int key) {
      const float4 other = load4(vector + key);
      sums[column] = {fused(four.z, other.z, fused(four.x, other.x, sums[column].x)),
                      fused(four.w, other.w, fused(four.y, other.y, sums[column].y))};
    });
    return {sums[0].x + sums[0].y, sums[1].x + sums[1].y};
  }

  // Learns a token. Returns this lane's terms of what its query recalls.
  template <class Token>
  INLINE float2 learn(const Token& token, DeltaGates gates) {
#if BY_CHANNEL
    each([&](float4& four, int, int key) { four = four * load4(token.keeps + key); });
    gates.keep = 1;
#endif
    float2 recalled = times(token.key);
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
      recalled.x += __shfl_xor_sync(WHOLE_WARP, recalled.x, distance);
      recalled.y += __shfl_xor_sync(WHOLE_WARP, recalled.y, distance);
    }
    const float2 values = *reinterpret_cast<const float2*>(token.values + first_column());
    const float changes[2] = {fused(-recalled.x, gates.keep, values.x) * gates.strength,
                              fused(-recalled.y, gates.keep, values.y) * gates.strength};
    each([&](float4& four, int column, int key) {
      four = fused(load4(token.key + key), changes[column], four * gates.keep);
    });
    return times(token.query);
  }

  // Of two lanes that are `distance` apart, one gets the sum of their firsts, and the other of their seconds.
  static INLINE float add_across(float first, float second, int distance) {
    const bool is_second = lane_index() & distance;
    return (is_second ? second : first) + __shfl_xor_sync(WHOLE_WARP, is_second ? first : second, distance);
  }
  static INLINE int out_column() { return first_column() + lane_index() / 4 % 2; }

  // Learns a token, and writes what its query recalls to out[column].
  template <class Token>
  INLINE void take(const Token& token, DeltaGates gates, float* out) {
    const float2 terms = learn(token, gates);
    float total = add_across(terms.x, terms.y, 4);
    total += __shfl_xor_sync(WHOLE_WARP, total, 8);
    total += __shfl_xor_sync(WHOLE_WARP, total, 16);
    if (lane_index() < 8) out[out_column()] = total;
  }

  // The same sums for four tokens, in fewer shuffles. No store lies between them, so one token's output
  // overlaps the next one's update.
  template <class Token>
  INLINE void take_four(const Token* tokens, const DeltaGates* gates, float* out, int stride) {
    float halves[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 terms = learn(tokens[i], gates[i]);
      halves[i] = add_across(terms.x, terms.y, 4);
    }
    out[lane_index() / 8 * stride + out_column()] =
        add_across(add_across(halves[0], halves[1], 8), add_across(halves[2], halves[3], 8), 16);
  }
};

INLINE float* matrix_of(const DeltaArgs& args, const Row& first, int head) {
  return reinterpret_cast<float*>(args.matrices + first.slot * args.state_stride) +
         head * DELTA_DIM * DELTA_DIM;
}

// For row i of a segment. With `saves`, a draft's inputs go to the journal.
INLINE DeltaGates delta_gates(const DeltaArgs& args, const Segment& segment, int i, int head, bool saves) {
  const float strength = gate_input(args, args.strengths, args.strength_journal, segment, i, head);
  float keep = 1;
  if (!BY_CHANNEL) {
    const float decay = gate_input(args, args.decays, args.decay_journal, segment, i, head);
    const float step = decay + args.biases[head];
    keep = fast_exp(args.rates[head] * (step < 20.0f ? __logf(1.0f + fast_exp(step)) : step));
    if (saves) save_gate_input(args, args.decay_journal, segment, i, head, decay);
  }
  if (saves) save_gate_input(args, args.strength_journal, segment, i, head, strength);
  return {keep, activation(strength, false)};
}

INLINE float4 channel_keeps(const DeltaArgs& args, float rate, float4 decays, float4 biases) {
  const auto keep = [&](float step) { return fast_exp(args.decay_bound * activation(step * -rate, false)); };
  return {keep(decays.x + biases.x), keep(decays.y + biases.y), keep(decays.z + biases.z),
          keep(decays.w + biases.w)};
}

// Adjacent lanes hold a head, four numbers each.
INLINE void store_normed(const DeltaArgs& args, i64 index, float4 recalled, float4 gain, float4 gates) {
  const float4 y = recalled * rsqrtf(DELTA_DIM);
  const float factor = rsqrtf(head_squares(y, DELTA_DIM) * (1.0f / DELTA_DIM) + args.epsilon);
  store_both(y * factor * gain * activation(gates, args.silu), index, args.out, args.blocks);
}

// One thread's four channels of a head's queries, keys or values, in a small batch.
struct HeadConvolution {
  ConvolveArgs args;
  ConvolutionRows rows;
  int channel;
  float4 taps[TAPS], history[TAPS - 1];

  INLINE HeadConvolution(const ConvolveArgs& args, const Segment& segment, const Row& first, int channel)
      : args(args), rows(args, segment, first), channel(channel) {
    this->args.head_dim = DELTA_DIM;  // the same, but known to the compiler
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) taps[tap] = load4(args.taps + tap * args.channels + channel);
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) {
      const float* line = rows[i - (TAPS - 1)];
      history[i] = line ? __ldcg(reinterpret_cast<const float4*>(line + channel)) : float4{};
    }
  }

  INLINE float4 input(int row) const {
    float4 value = history[0];
    if (row > -3) value = history[1];
    if (row > -2) value = history[2];
    if (row > -1) value = load4(rows.inputs + row * args.channels + channel);
    return value;
  }

  // With `saves`, a draft's input goes to the journal.
  INLINE float4 result(const Segment& segment, int row, bool saves) const {
    float4 inputs[TAPS];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) inputs[tap] = input(row - (TAPS - 1 - tap));
    if (float* line = journal_line(args.journal, args.channels, segment, row); line && saves)
      store4(line + channel, inputs[TAPS - 1]);
    return convolved(args, channel, taps, inputs);
  }

  // Line i of the history that follows the segment.
  INLINE float4 next_history(const Segment& segment, int i) const {
    return input(segment.kept - (TAPS - 1) + i);
  }
  INLINE void store_history(int i, float4 line) const {
    store4(rows.history + i * args.channels + channel, line);
  }
};

// The whole op, for up to FUSED_DELTA_ROWS rows. Around the rule, the block works as sixteen groups that each
// hold one vector of a head. Grid: [heads][segments].
KERNEL(4 * DELTA_DIM) delta_small(const DeltaArgs args, const Batch* batch) {
  static_assert(FUSED_DELTA_ROWS == 16 && TAPS == 4);
  enum Part { QUERY, KEY, VALUES, DECAYS };
  __shared__ DeltaToken<DELTA_DIM> tokens[FUSED_DELTA_ROWS];
  __shared__ DeltaGates gates[FUSED_DELTA_ROWS];
  __shared__ float4 outs[FUSED_DELTA_ROWS][DELTA_DIM / 4];
  __shared__ bool is_last;
  if (blockIdx.y >= batch->segments) return await_previous_kernel();
  const Segment segment = batch->segment[blockIdx.y];
  const Row first = batch->row[segment.first];
  const int head = blockIdx.x, key_head = head % args.key_heads, width = args.heads * DELTA_DIM;
  const int group = threadIdx.x / (DELTA_DIM / 4), part = group / 4, first_row = group % 4;
  const int own = threadIdx.x % (DELTA_DIM / 4) * 4, in_row = head * DELTA_DIM + own;

  float* matrix = matrix_of(args, first, head);
  DeltaCells state;
  state.load(matrix, first.position == 0);
  const int source = args.convolutions > 1 ? part : 0;
  const HeadConvolution convolution(
      source == QUERY ? args.convolution[0]
      : source == KEY ? args.convolution[1]
                      : args.convolution[2],
      segment, first,
      part >= VALUES ? args.values.first + in_row
                     : (part == KEY ? args.keys.first : args.queries.first) + key_head * DELTA_DIM + own);
  const float4 gain = load4(args.gain + own), biases = BY_CHANNEL ? load4(args.biases + in_row) : float4{};
  const float rate = args.rates[head];
  if (!BY_CHANNEL && threadIdx.x == 0) prefetch_line(reinterpret_cast<const u8*>(args.biases + head));
  await_previous_kernel();

  const bool has_output = args.gates && group < segment.rows;
  const i64 out_index = i64(segment.first + group) * width + in_row;
  const float4 out_gates = has_output ? load4(args.gates + out_index) : float4{};
  float4 next_history = {};
  if (part == DECAYS) {
    if (const int row = blockDim.x - 1 - threadIdx.x; row < segment.rows)
      gates[row] = delta_gates(args, segment, row, head, true);
#if BY_CHANNEL
    for (int row = first_row; row < segment.rows; row += 4) {
      const float4 decays =
          load4(journaled_row(args.decays, args.decay_journal, width, segment, row) + in_row);
      if (float* line = journal_line(args.decay_journal, width, segment, row)) store4(line + in_row, decays);
      store4(tokens[row].keeps + own, channel_keeps(args, rate, decays, biases));
    }
#endif
  } else {
    if (first_row > 0) next_history = convolution.next_history(segment, first_row - 1);
    for (int row = first_row; row < segment.rows; row += 4) {
      DeltaToken<DELTA_DIM>& token = tokens[row];
      store4((part == QUERY ? token.query
              : part == KEY ? token.key
                            : token.values) +
                 own,
             convolution.result(segment, row, part == VALUES || head == key_head));
    }
  }
  __syncthreads();
  // The heads of one key head all read its history, so the last to have done so replaces it.
  const u32 others = args.heads / args.key_heads - 1;
  const u32 earlier = threadIdx.x == 0 && others
                          ? atomicInc(args.arrivals + blockIdx.y * args.key_heads + key_head, others)
                          : 0;
#pragma unroll 1
  for (int row = 0; row < segment.rows; row++) {
    state.take(tokens[row], gates[row], reinterpret_cast<float*>(outs[row]));
    if (row + 1 == segment.kept) state.store(matrix);
  }
  if (threadIdx.x == 0) is_last = earlier == others;
  __syncthreads();
  if (has_output) store_normed(args, out_index, outs[group][own / 4], gain, out_gates);
  if (first_row > 0 && segment.kept && (part == VALUES || (part < VALUES && is_last)))
    convolution.store_history(first_row - 1, next_history);
}

// For row i of a segment, in place. Each of eight threads takes the channels that it copied itself, so this
// needs no barrier. A draft's decays go to the journal.
INLINE void decays_to_keeps(const DeltaArgs& args, const Segment& segment, int i, int head, float* channels) {
  float* line = blockIdx.x ? nullptr : journal_line(args.decay_journal, args.heads * DELTA_DIM, segment, i);
#pragma unroll
  for (int first = 0; first < DELTA_DIM; first += 32) {
    const int at = first + 4 * (threadIdx.x % 8);
    const float4 decays = load4(channels + at), biases = load4(args.biases + head * DELTA_DIM + at);
    if (line) store4(line + head * DELTA_DIM + at, decays);
    store4(channels + at, channel_keeps(args, args.rates[head], decays, biases));
  }
}

// The rule alone, between `convolve` and `norm_heads`. Grid: [strips of columns][heads][segments].
KERNEL(DELTA_THREADS) delta_large(const DeltaArgs args, const Batch* batch) {
  using Token = DeltaToken<DELTA_COLUMNS>;
  __shared__ Token tokens[2][DELTA_BATCH];  // their keeps arrive as the raw decays
  __shared__ DeltaGates gates[2 * DELTA_THREADS];
  await_previous_kernel();
  const Segment segment = batch->segment[blockIdx.z];
  if (blockIdx.z >= batch->segments) return;
  const int head = blockIdx.y, first_column = blockIdx.x * DELTA_COLUMNS;
  // Eight threads bring a token in.
  const int own_token = threadIdx.x / 8, own_part = 4 * (threadIdx.x % 8);
  const auto ask_for = [&](int start) {
    if (own_token >= DELTA_BATCH || start + own_token >= segment.rows) return;
    Token& token = tokens[start / DELTA_BATCH % 2][own_token];
    const int row = segment.first + start + own_token, key_start = head % args.key_heads * DELTA_DIM;
    const auto copy = [&](float* target, const float* source) {
      start_copy(reinterpret_cast<u8*>(target + own_part), reinterpret_cast<const u8*>(source + own_part));
    };
#pragma unroll
    for (int i = 0; i < DELTA_DIM; i += 32) {
      copy(token.query + i, args.queries.of(row) + key_start + i);
      copy(token.key + i, args.keys.of(row) + key_start + i);
#if BY_CHANNEL
      const float* decays =
          journaled_row(args.decays, args.decay_journal, args.heads * DELTA_DIM, segment, start + own_token);
      copy(token.keeps + i, decays + head * DELTA_DIM + i);
#endif
    }
    copy(token.values, args.values.of(row) + head * DELTA_DIM + first_column);
  };
  ask_for(0);
  const Row first = batch->row[segment.first];
  float* matrix = matrix_of(args, first, head) + first_column * DELTA_DIM;
  DeltaCells state;
  state.load(matrix, first.position == 0);

#pragma unroll 1
  for (int start = 0; start < segment.rows; start += DELTA_BATCH) {
    if (start % DELTA_THREADS == 0 && start + threadIdx.x < segment.rows) {
      gates[start % (2 * DELTA_THREADS) + threadIdx.x] =
          delta_gates(args, segment, start + threadIdx.x, head, blockIdx.x == 0);
    }
    finish_copies();
#if BY_CHANNEL
    if (own_token < DELTA_BATCH && start + own_token < segment.rows)
      decays_to_keeps(args, segment, start + own_token, head,
                      tokens[start / DELTA_BATCH % 2][own_token].keeps);
#endif
    __syncthreads();
    ask_for(start + DELTA_BATCH);
    const int count = min(DELTA_BATCH, segment.rows - start), kept = segment.kept - start;
    const Token* own_tokens = tokens[start / DELTA_BATCH % 2];
    const DeltaGates* own_gates = gates + start % (2 * DELTA_THREADS);
    const int width = args.heads * DELTA_DIM;
    float* out = args.out + i64(segment.first + start) * width + head * DELTA_DIM + first_column;
    if (kept > DELTA_BATCH) {
#pragma unroll 2
      for (int i = 0; i < DELTA_BATCH; i += 4)
        state.take_four(own_tokens + i, own_gates + i, out + i * width, width);
    } else {
#pragma unroll 1
      for (int i = 0; i < count; i++) {
        state.take(own_tokens[i], own_gates[i], out + i * width);
        if (i + 1 == kept) state.store(matrix);
      }
    }
  }
}

// Grid: [rows][columns, four a thread].
KERNEL(256) norm_heads(const DeltaArgs args, const Batch* batch) {
  await_previous_kernel();
  const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x), width = args.heads * DELTA_DIM;
  if (blockIdx.x >= batch->rows || column >= width) return;
  const i64 index = i64(blockIdx.x) * width + column;
  store_normed(args, index, load4(args.out + index), load4(args.gain + column % DELTA_DIM),
               load4(args.gates + index));
}
