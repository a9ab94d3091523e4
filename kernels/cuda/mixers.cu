// The ops of mixer_args.h. DELTA_DIM and STREAM_PARTS are set at compile time.
#include "kernels/cuda/norm.cuh"
#include "kernels/ops/mixer_math.h"

INLINE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 fused(float4 a, float4 b, float4 c) {
  return {fused(a.x, b.x, c.x), fused(a.y, b.y, c.y), fused(a.z, b.z, c.z), fused(a.w, b.w, c.w)};
}
INLINE float activation(float x, bool silu) { return __fdividef(silu ? x : 1.0f, __expf(-x) + 1.0f); }
INLINE float4 activation(float4 x, bool silu) {
  return {activation(x.x, silu), activation(x.y, silu), activation(x.z, silu), activation(x.w, silu)};
}

INLINE int rows_of(const Batch* batch, bool outputs_only) {
  return outputs_only ? batch->outputs : batch->rows;
}

// A head's sum of squares, where adjacent lanes hold four of its 32, 64 or 128 numbers each.
INLINE float head_squares(float4 numbers, int head_dim) {
  const int lanes = head_dim / 4;
  const u32 mask = WHOLE_WARP >> (32 - lanes) << (lane_index() & -lanes);
  float sum = add_products(numbers, numbers, 0);
  for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(mask, sum, distance);
  return sum;
}

// Grid: [rows or outputs][columns, four a thread].
KERNEL(128) activate_rows(const ActivateArgs args, const Batch* batch) {
  const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  const float4 gain = args.gain ? load4(args.gain + column % args.head_dim) : float4{};
  await_previous_kernel();
  const i64 row = blockIdx.x;
  if (column >= args.width) return;
  // A row past the batch's end is read too, so that no load waits for the count.
  const int rows = rows_of(batch, args.outputs_only);
  const float row_gate = args.row_gate ? args.row_gate[row] : 0.0f;
  float4 sum = {};
#pragma unroll 4
  for (int stream = 0; stream < args.streams; stream++) {
    const i64 index = (row * args.streams + stream) * args.width + column;
    const float4 ones = {1, 1, 1, 1}, x = args.x ? load4(args.x + index) : ones;
    float4 y = args.y ? load4(args.y + index) : ones;
    if (args.gain)
      y = y * rsqrtf(__fdividef(head_squares(y, args.head_dim), args.head_dim) + args.epsilon) * gain;
    sum = fused(args.x ? activation(x * args.x_scale, args.silu) : ones, y, sum);
  }
  const float factor = __fdividef(args.row_gate ? activation(row_gate, false) : 1.0f, args.streams);
  if (row < rows) store_both(sum * factor, row * args.width + column, args.values, args.blocks);
}

// A thread holds four columns in each of STREAM_PARTS parts, so that it makes one trip to memory.
// Grid: [rows or outputs][streams].
KERNEL(ROW_THREADS) write_streams(const StreamsArgs args, const Batch* batch) {
  __shared__ float scratch[ROW_THREADS / 32];
  const int stream = blockIdx.y;
  const auto each_part = [&](auto action) {
#pragma unroll
    for (int part = 0; part < STREAM_PARTS; part++) {
      const int column = 4 * (part * ROW_THREADS + threadIdx.x);
      if (column < args.width) action(part, column);
    }
  };
  float4 gains[STREAM_PARTS], values[STREAM_PARTS] = {}, added[STREAM_PARTS] = {};
  if (args.gain)
    each_part([&](int part, int column) { gains[part] = load4(args.gain + stream * args.width + column); });
  await_previous_kernel();
  const int rows = rows_of(batch, args.outputs_only);
  if (args.outputs_only && blockIdx.x >= rows) return;
  const i64 row = args.outputs_only ? batch->output[blockIdx.x].row : blockIdx.x,
            line = row * args.streams + stream;
  const i64 added_line = row * args.added_streams + (args.added_streams > 1 ? stream : 0);
  const float logit = args.weights ? args.weights[line] : 0.0f;
  each_part([&](int part, int column) {
    if (!args.replaces) values[part] = load4(args.x + line * args.width + column);
    if (args.added) added[part] = load4(args.added + added_line * args.width + column);
  });
  if (blockIdx.x >= rows) return;
  const float weight = args.weights ? args.weight_scale * activation(logit * args.input_scale, false) : 1.0f;
  float squares = 0;
  each_part([&](int part, int column) {
    values[part] = fused(added[part], weight, values[part]);
    if (args.added) store4(args.x + line * args.width + column, values[part]);
    squares = add_products(values[part], values[part], squares);
  });
  if (!args.gain) return;
  const float factor = rsqrtf(__fdividef(block_sum(squares, scratch), args.width) + args.epsilon);
  each_part([&](int part, int column) {
    const i64 index = (i64(blockIdx.x) * args.streams + stream) * args.width + column;
    store_both(values[part] * factor * gains[part], index, args.values, args.blocks);
  });
}

// Grid: [rows][streams].
KERNEL(ROW_THREADS) agreement(const AgreementArgs args, const Batch* batch) {
  __shared__ float scratch[ROW_THREADS / 32];
  await_previous_kernel();
  if (blockIdx.x >= batch->rows) return;
  const i64 line = blockIdx.x * args.streams + blockIdx.y;
  float dot = 0;
  for (int i = 4 * threadIdx.x; i < args.width; i += 4 * ROW_THREADS) {
    dot = add_products(load4(args.a + line * args.width + i), load4(args.b + line * args.width + i), dot);
  }
  dot = block_sum(dot, scratch);
  if (threadIdx.x == 0) args.out[line] = signed_root(dot, args.width);
}

// Grid: [rows or outputs][columns, four a thread].
KERNEL(128) gather_rows(const GatherArgs args, const Batch* batch) {
  await_previous_kernel();
  const i64 row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (row >= rows_of(batch, args.outputs_only) || column >= args.width) return;
  const i64 source = args.outputs_only ? batch->output[row].row : batch->row[row].source;
  store4(args.target + row * args.width + column, load4(args.source + source * args.width + column));
}

// Only a run's first tile reaches back into the history, so its threads may also replace that.
static_assert(CONVOLUTION_TILE >= (TAPS - 1) * MAX_DILATION);

// Grid: [channels, four a thread][tiles of a run's rows, strided][runs].
KERNEL(128) convolve(const ConvolveArgs args, const Batch* batch) {
  const int channel = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  float4 taps[TAPS];
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++)
    taps[tap] = load4(args.taps + tap * args.channels + channel % args.channels);
  await_previous_kernel();
  const Segment run = batch->segment[blockIdx.z];
  if (blockIdx.z >= batch->segments || channel >= args.channels) return;
  const ConvolutionRows rows(args, run, batch->row[run.first]);
  const auto input = [&](int row) { return rows[row] ? load4(rows[row] + channel) : float4{}; };
  for (int first = blockIdx.y * CONVOLUTION_TILE; first < run.rows; first += gridDim.y * CONVOLUTION_TILE) {
    for (int row = first; row < min(run.rows, first + CONVOLUTION_TILE); row++) {
      float4 sum = {};
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++)
        sum = fused(input(row - (TAPS - 1 - tap) * args.dilation), taps[tap], sum);
      if (args.silu) sum = activation(sum, true);
      if (channel < args.unit_channels) sum = sum * rsqrtf(head_squares(sum, args.head_dim) + UNIT_EPSILON);
      store4(args.out + i64(run.first + row) * args.channels + channel, sum);
      if (args.journal && row >= run.kept) {
        store4(args.journal + (run.line + row - run.kept) * args.channels + channel, input(row));
      }
    }
  }
  if (blockIdx.y > 0 || run.kept == 0) return;
  for (int first = 0; first < rows.reach; first += TAPS - 1) {
    float4 lines[TAPS - 1];
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) lines[i] = input(run.kept - rows.reach + first + i);
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) store4(rows.history + (first + i) * args.channels + channel, lines[i]);
  }
}

constexpr int DELTA_BATCH = 16;  // tokens that are brought to shared memory together

struct alignas(16) DeltaToken {
  float query[DELTA_DIM], key[DELTA_DIM], values[DELTA_COLUMNS];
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
    const float2 recalled = times(token.key);
    const float* values = token.values + threadIdx.x / 8 * 2;
    const float changes[2] = {(values[0] - recalled.x * gates.keep) * gates.strength,
                              (values[1] - recalled.y * gates.keep) * gates.strength};
    each([&](float4& four, int column, int i) {
      four = fused(load4(token.key + offset(0, i) % DELTA_DIM), changes[column], four * gates.keep);
    });
  }
};

// Grid: [strips of columns][heads][runs].
KERNEL(DELTA_THREADS) delta_rule(const DeltaArgs args, const Batch* batch) {
  __shared__ DeltaToken tokens[2][DELTA_BATCH];
  __shared__ DeltaGates gates[DELTA_THREADS];
  __shared__ float2 outs[DELTA_BATCH][DELTA_COLUMNS / 2];
  await_previous_kernel();
  const Segment run = batch->segment[blockIdx.z];
  if (blockIdx.z >= batch->segments) return;
  const int head = blockIdx.y, first_column = blockIdx.x * DELTA_COLUMNS;
  // Eight threads bring a token in, and take its outputs away.
  const int own_token = threadIdx.x / 8, own_part = 4 * (threadIdx.x % 8);
  const auto ask_for = [&](int start) {
    if (start + own_token >= run.rows) return;
    DeltaToken& token = tokens[start / DELTA_BATCH % 2][own_token];
    const float* row =
        args.mixed + i64(run.first + start + own_token) * (2 * args.key_heads + args.heads) * DELTA_DIM;
    const float* query = row + head % args.key_heads * DELTA_DIM;
    const auto copy = [&](float* target, const float* source) {
      start_copy(reinterpret_cast<u8*>(target + own_part), reinterpret_cast<const u8*>(source + own_part));
    };
#pragma unroll
    for (int i = 0; i < DELTA_DIM; i += 32) {
      copy(token.query + i, query + i);
      copy(token.key + i, query + args.key_heads * DELTA_DIM + i);
    }
    copy(token.values, row + (2 * args.key_heads + head) * DELTA_DIM + first_column);
  };
  ask_for(0);
  const Row first = batch->row[run.first];
  float* matrix = reinterpret_cast<float*>(args.matrices + first.slot * args.state_stride) +
                  (head * DELTA_DIM + first_column) * DELTA_DIM;
  DeltaCells state;
  state.each([&](float4& four, int column, int i) {
    four = first.position ? load4(matrix + state.offset(column, i)) : float4{};
  });

#pragma unroll 1
  for (int start = 0; start < run.rows; start += DELTA_BATCH) {
    if (start % DELTA_THREADS == 0 && start + threadIdx.x < run.rows) {
      gates[threadIdx.x] = delta_gates(args, run, start + threadIdx.x, head, blockIdx.x == 0);
    }
    finish_copies();
    __syncthreads();
    ask_for(start + DELTA_BATCH);
    const int count = min(DELTA_BATCH, run.rows - start), kept = run.kept - start;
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
        args.out + (i64(run.first + start + own_token) * args.heads + head) * DELTA_DIM + first_column;
    store4(out + own_part, float4{low.x, low.y, high.x, high.y} * rsqrtf(DELTA_DIM));
  }
}
