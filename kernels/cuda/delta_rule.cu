// The gated delta rule. DELTA_DIM and BY_CHANNEL (whether each channel has its own decay) are set at compile
// time.
#include "kernels/cuda/mixers.cuh"

constexpr int DELTA_BATCH = BY_CHANNEL ? 8 : 16;  // tokens that are brought to shared memory together

struct alignas(16) DeltaToken {
  float query[DELTA_DIM], key[DELTA_DIM], values[DELTA_COLUMNS];
#if BY_CHANNEL
  float keeps[DELTA_DIM];  // arrives as the raw decays
#endif
};

// A thread's part of a head's matrix, which is [column][key]. Eight lanes share two columns, and lane j of
// them has keys 32 * i + 4 * j and the next three.
struct DeltaCells {
  float4 cells[2][DELTA_DIM / 32];

  static INLINE int offset(int column, int i) {
    return (threadIdx.x / 8 * 2 + column) * DELTA_DIM + 32 * i + 4 * (threadIdx.x % 8);
  }

  template <class Action>
  INLINE void each(Action action) {
#pragma unroll
    for (int i = 0; i < 2 * (DELTA_DIM / 32); i++) action(cells[i % 2][i / 2], i % 2, i / 2);
  }

  INLINE float2 times(const float* vector) {
    float4 sums[2] = {};
    each([&](float4& four, int column, int i) {
      sums[column] = fused(four, load4(vector + offset(0, i) % DELTA_DIM), sums[column]);
    });
    float2 total = {(sums[0].x + sums[0].y) + (sums[0].z + sums[0].w),
                    (sums[1].x + sums[1].y) + (sums[1].z + sums[1].w)};
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      total.x += __shfl_xor_sync(WHOLE_WARP, total.x, distance);
      total.y += __shfl_xor_sync(WHOLE_WARP, total.y, distance);
    }
    return total;
  }

  INLINE void learn(const DeltaToken& token, DeltaGates gates) {
#if BY_CHANNEL
    each([&](float4& four, int, int i) { four = four * load4(token.keeps + offset(0, i) % DELTA_DIM); });
    gates.keep = 1;
#endif
    const float2 recalled = times(token.key);
    const float* values = token.values + threadIdx.x / 8 * 2;
    const float changes[2] = {(values[0] - recalled.x * gates.keep) * gates.strength,
                              (values[1] - recalled.y * gates.keep) * gates.strength};
    each([&](float4& four, int column, int i) {
      four = fused(load4(token.key + offset(0, i) % DELTA_DIM), changes[column], four * gates.keep);
    });
  }
};

// For row i of a segment, in place. Each of eight threads takes the channels that it copied itself, so this
// needs no barrier. A draft's decays go to the journal.
INLINE void decays_to_keeps(const DeltaArgs& args, const Segment& segment, int i, int head, float* channels) {
  float* line = blockIdx.x ? nullptr : journal_line(args.decay_journal, args.heads * DELTA_DIM, segment, i);
  const float rate = -args.rates[head];
#pragma unroll
  for (int first = 0; first < DELTA_DIM; first += 32) {
    const int at = first + 4 * (threadIdx.x % 8);
    const float4 decays = load4(channels + at), biases = load4(args.biases + head * DELTA_DIM + at);
    if (line) store4(line + head * DELTA_DIM + at, decays);
    const auto keep = [&](float step) { return __expf(args.decay_bound * activation(step * rate, false)); };
    store4(channels + at, {keep(decays.x + biases.x), keep(decays.y + biases.y), keep(decays.z + biases.z),
                           keep(decays.w + biases.w)});
  }
}

// Grid: [strips of columns][heads][segments].
KERNEL(DELTA_THREADS) delta_rule(const DeltaArgs args, const Batch* batch) {
  __shared__ DeltaToken tokens[2][DELTA_BATCH];
  __shared__ DeltaGates gates[DELTA_THREADS];
  __shared__ float2 outs[DELTA_BATCH][DELTA_COLUMNS / 2];
  await_previous_kernel();
  const Segment segment = batch->segment[blockIdx.z];
  if (blockIdx.z >= batch->segments) return;
  const int head = blockIdx.y, first_column = blockIdx.x * DELTA_COLUMNS;
  // Eight threads bring a token in, and take its outputs away.
  const int own_token = threadIdx.x / 8, own_part = 4 * (threadIdx.x % 8);
  const auto ask_for = [&](int start) {
    if (own_token >= DELTA_BATCH || start + own_token >= segment.rows) return;
    DeltaToken& token = tokens[start / DELTA_BATCH % 2][own_token];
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
  float* matrix = reinterpret_cast<float*>(args.matrices + first.slot * args.state_stride) +
                  (head * DELTA_DIM + first_column) * DELTA_DIM;
  DeltaCells state;
  state.each([&](float4& four, int column, int i) {
    four = first.position ? load4(matrix + state.offset(column, i)) : float4{};
  });

#pragma unroll 1
  for (int start = 0; start < segment.rows; start += DELTA_BATCH) {
    if (start % DELTA_THREADS == 0 && start + threadIdx.x < segment.rows) {
      gates[threadIdx.x] = delta_gates(args, segment, start + threadIdx.x, head, blockIdx.x == 0);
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
    const auto take = [&](int i) {
      const DeltaToken& token = tokens[start / DELTA_BATCH % 2][i];
      state.learn(token, gates[start % DELTA_THREADS + i]);
      outs[i][threadIdx.x / 8] = state.times(token.query);
    };
    if (kept > DELTA_BATCH) {  // with no branch between them, one token's output overlaps the next's update
#pragma unroll 4
      for (int i = 0; i < DELTA_BATCH; i++) take(i);
    } else {
#pragma unroll 1
      for (int i = 0; i < count; i++) {
        take(i);
        if (i + 1 == kept)
          state.each(
              [&](float4& four, int column, int k) { store4(matrix + state.offset(column, k), four); });
      }
    }
    __syncthreads();
    if (own_token >= count) continue;
    const float2 low = outs[own_token][own_part / 2], high = outs[own_token][own_part / 2 + 1];
    float* out =
        args.out + (i64(segment.first + start + own_token) * args.heads + head) * DELTA_DIM + first_column;
    store4(out + own_part, float4{low.x, low.y, high.x, high.y} * rsqrtf(DELTA_DIM));
  }
}
