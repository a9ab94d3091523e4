// Prefetching the weights that a matmul streams from RAM.
#pragma once

#include <algorithm>

#include "kernels/graph/types.h"

// Hardware prefetchers stop at page ends and keep too few lines in flight to fill a core's share of the bus.
// A block's last bytes may be needed first, so the distance grows with the block.
template <class Format>
constexpr int PREFETCH_DISTANCE = std::max(4096, Format::block_bytes* TILE_ROWS + 3072);
constexpr int INTO_L2 = 2;  // which can have more lines in flight than L1

template <class Format, int Bytes>
INLINE void prefetch_ahead(const u8* start) {
#pragma GCC unroll 16
  for (int offset = 0; offset < Bytes; offset += 64) {
    __builtin_prefetch(start + PREFETCH_DISTANCE<Format> + offset, 0, INTO_L2);
  }
}
