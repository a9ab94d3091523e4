// A residual of several streams. STREAMS and WIDTH are set at compile time.
#include "kernels/cuda/stream_write.cuh"

constexpr int STREAM_PARTS = (WIDTH + 4 * ROW_THREADS - 1) / (4 * ROW_THREADS);

// A thread holds four columns in each of STREAM_PARTS parts, so that it makes one trip to memory.
// Grid: [rows or outputs][streams].
KERNEL(ROW_THREADS) write_streams(const StreamsArgs args, const Batch* batch) {
  __shared__ float scratch[ROW_THREADS / 32];
  const int stream = blockIdx.y;
  const auto each_part = [&](auto action) {
#pragma unroll
    for (int part = 0; part < STREAM_PARTS; part++) {
      const int column = 4 * (part * ROW_THREADS + threadIdx.x);
      if (column < WIDTH) action(part, column);
    }
  };
  float4 gains[STREAM_PARTS], values[STREAM_PARTS];
  if (args.gain)
    each_part([&](int part, int column) { gains[part] = load4(args.gain + stream * WIDTH + column); });
  await_previous_kernel();
  if (blockIdx.x >= rows_of(batch, args.outputs_only)) return;
  const i64 row = source_row(args, batch, blockIdx.x), line = row * STREAMS + stream;
  StreamWrite<STREAM_PARTS> write;
  write.load(args, row, stream,
             [](int part) { return min(4 * (part * ROW_THREADS + threadIdx.x), WIDTH - 4); });
  float squares = 0;
  each_part([&](int part, int column) {
    values[part] = write.result(args, part);
    if (args.added) store4(args.x + line * WIDTH + column, values[part]);
    squares = add_products(values[part], values[part], squares);
  });
  if (!args.gain) return;
  const float factor = rsqrtf(__fdividef(block_sum(squares, scratch), WIDTH) + args.epsilon);
  each_part([&](int part, int column) {
    const i64 index = (i64(blockIdx.x) * STREAMS + stream) * WIDTH + column;
    store_both(values[part] * factor * gains[part], index, args.values, args.blocks);
  });
}

// Grid: [rows][streams].
KERNEL(ROW_THREADS) agreement(const AgreementArgs args, const Batch* batch) {
  __shared__ float scratch[ROW_THREADS / 32];
  await_previous_kernel();
  if (blockIdx.x >= batch->rows) return;
  const i64 line = blockIdx.x * STREAMS + blockIdx.y;
  float dot = 0;
  for (int i = 4 * threadIdx.x; i < WIDTH; i += 4 * ROW_THREADS) {
    dot = add_products(load4(args.a + line * WIDTH + i), load4(args.b + line * WIDTH + i), dot);
  }
  dot = block_sum(dot, scratch);
  if (threadIdx.x == 0) args.out[line] = signed_root(dot, WIDTH);
}
