// A residual of several streams. STREAM_PARTS is set at compile time.
#include "kernels/cuda/mixers.cuh"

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
