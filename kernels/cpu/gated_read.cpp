// The op of gated_read.h.
#include "kernels/ops/gated_read.h"

#include "kernels/cpu/stream_write.h"

namespace {

using Products = float[BATCH_ROWS][TILE_ROWS];

// A tile times `count` rows of the matrix's operand, from `first` on.
void multiply(const Matrix& matrix, int columns, int tile, i64 first, int count, Products& products) {
  const MatrixKernel kernel(matrix.type, columns);
  const u8* inputs[BATCH_ROWS];
  for (int i = 0; i < count; i++) inputs[i] = matrix.operand + (first + i) * kernel.operand_bytes;
  kernel.product(matrix.tiles + tile * kernel.tile_bytes, columns, inputs, count, products);
  for (int i = 0; i < count; i++) finish_tile(matrix.epilogue, tile * TILE_ROWS, products[i]);
}

// Up to BATCH_ROWS rows. `first` counts in the batch, and `normed` among the normed streams.
struct RowRange {
  i64 first;
  int normed, count;
};

// `inject` counts as the tile after the last of `down`.
void multiply_down(const GatedReadArgs& args, int tile, RowRange rows) {
  const int rank = args.down.rows, streams = args.streams.streams;
  const bool injects = tile * TILE_ROWS == rank;
  Products products;
  multiply(injects ? args.inject : args.down, args.up.rows, injects ? 0 : tile, rows.normed, rows.count,
           products);
  for (int i = 0; i < rows.count; i++) {
    if (injects) std::copy_n(products[i], streams, args.inject.out + (rows.first + i) * streams);
    for (int lane = 0; !injects && lane < TILE_ROWS; lane += LANES) {
      store(args.low + (rows.first + i) * rank + tile * TILE_ROWS + lane,
            activation(load<Floats>(products[i] + lane) * (1.0f / float(streams)), true));
    }
  }
}

// Gates a tile's columns of one stream, and adds them to the mean.
void add_gated(const GatedReadArgs& args, int stream, int column, RowRange rows) {
  const int width = args.streams.width, in_row = stream * width + column;
  Products products;
  multiply(args.up, args.down.rows, in_row / TILE_ROWS, rows.first, rows.count, products);
  for (int i = 0; i < rows.count; i++) {
    const float* normed = args.streams.values + (rows.normed + i) * args.up.rows + in_row;
    float* out = args.values + (rows.first + i) * width + column;
    for (int lane = 0; lane < TILE_ROWS; lane += LANES) {
      const Floats gates = activation(load<Floats>(products[i] + lane), false);
      const Floats term = load<Floats>(normed + lane) * (1.0f / float(args.streams.streams));
      store(out + lane, fused(term, gates, stream ? load<Floats>(out + lane) : Floats{}));
      if (float* usual = args.usual_gates; usual && rows.first + i == 0)
        store(usual + in_row + lane, running_mean(load<Floats>(usual + in_row + lane), gates - 0.5f));
    }
  }
}

// For one block of activations.
void multiply_up(const GatedReadArgs& args, int block, RowRange rows) {
  for (int stream = 0; stream < args.streams.streams; stream++) {
    for (int column = 32 * block; column < 32 * (block + 1); column += TILE_ROWS)
      add_gated(args, stream, column, rows);
  }
  for (i64 row = rows.first; row < rows.first + rows.count; row++) {
    const i64 start = row * args.streams.width + 32 * block;
    quantize(args.values + start, 32, args.blocks + start / 32);
  }
}

void predict(const GatedReadArgs& args, i64 row) {
  const int width = args.streams.width, streams = args.streams.streams;
  const GatedPrediction& next = args.prediction;
  float* out = next.values + row * width;
  for (int stream = 0; stream < streams; stream++) {
    const float* x = args.streams.x + (row * streams + stream) * width;
    const float factor = rms_factor(x, width, args.streams.epsilon) / float(streams);
    for (int i = 0; i < width; i += LANES) {
      const int at = stream * width + i;
      const Floats gains = load<Floats>(next.gain + at) * (load<Floats>(next.usual_gates + at) + 0.5f);
      store(out + i, fused(load<Floats>(x + i) * factor, gains, stream ? load<Floats>(out + i) : Floats{}));
    }
  }
}

void gated_read(Machine& machine, const GatedReadArgs& args) {
  const int streams = args.streams.streams, rank = args.down.rows;
  const int rows = rows_of(machine, args.streams.outputs_only);
  for (int first = 0; first < rows; first += NORMED_ROWS) {
    const int count = std::min(NORMED_ROWS, rows - first), batches = divide_up(count, BATCH_ROWS);
    const auto run = [&](auto action, int parts) {
      machine.pool.run(parts * batches, [&](int task, int) {
        const int normed = task % batches * BATCH_ROWS;
        action(args, task / batches, {first + normed, normed, std::min(BATCH_ROWS, count - normed)});
      });
    };
    machine.each_row(count * streams, [&](int task) {
      write_stream(args.streams, *machine.batch, first + task / streams, task % streams, task / streams);
    });
    run(multiply_down, rank / TILE_ROWS + (args.inject.rows > 0));
    machine.each_row(count, [&](int i) {
      const i64 row = first + i;
      quantize(args.low + row * rank, rank, args.low_blocks + row * rank / 32);
      if (args.prediction.values) predict(args, row);
    });
    run(multiply_up, args.streams.width / 32);
  }
}

}  // namespace

EXPORT void record_gated_read(Machine* machine, const GatedReadArgs* args) {
  machine->record(gated_read, *args);
}
