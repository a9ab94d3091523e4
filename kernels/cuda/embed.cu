// Looks embeddings up in a tiled table.
#include "kernels/cuda/mma_tile.cuh"

// Grid: [rows]. A thread takes four columns at a time. Its neighbours take the same of the table's next rows,
// which lie beside them: the table may be in RAM, where every sector costs time on the link.
KERNEL(512) embed(const EmbedArgs args, const Batch* batch) {
  await_previous_kernel();
  if (blockIdx.x >= batch->rows) return;
  const int token = args.by_row ? blockIdx.x : batch->row[blockIdx.x].token,
            parts = args.width / args.columns;
  with_format(args.type, [&](auto format) {
    using Format = decltype(format);
    for (int quarter = threadIdx.x; quarter < args.width / 4; quarter += blockDim.x) {
      const int part = quarter % parts, row = token * parts + part, column = 4 * (quarter / parts);
      const u8* tile = args.table + row / TILE_ROWS * tile_bytes<Format>(args.columns);
      const auto own = [&](auto pair) { return row % 2 ? pair.y : pair.x; };
      const auto block_at = [&](int column) {
        return BlockPair{tile + tile_bytes<Format>(column), row % TILE_ROWS / 2};
      };
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if constexpr (Format::quantized) {
          const BlockPair block = block_at(column);
          const int index = column % Format::block_weights, group = index / Format::group_weights;
          const signed char code = own(signed_codes<Format>(block, index / 16, index / 4 % 4)) >> (8 * i);
          values[i] = own(Format::scale(block, group)) * float(code);
          if constexpr (Format::has_minimum) values[i] -= own(Format::minimum(block, group));
        } else {
          values[i] = own(Format::value(block_at(column + i)));
        }
        values[i] *= args.scale;
      }
      store4(args.out + i64(blockIdx.x) * args.width + part * args.columns + column,
             {values[0], values[1], values[2], values[3]});
    }
  });
}
