// Rearranges matrices from the file's layout into tiles (see formats.h).
#include <algorithm>
#include <cstring>

#include "kernels/formats.h"

namespace {

template <int Bytes>
void interleave(const u8* source, i64 row_bytes, int rows, int begin, int end, u8* block) {
  for (int offset = begin; offset < end; offset += Bytes) {
    for (int row = 0; row < rows; row++) {
      std::memcpy(block + offset * TILE_ROWS + row * Bytes, source + row * row_bytes + offset, Bytes);
    }
  }
}

template <class Format>
u8* write_tiles(const u8* source, int rows, int columns, u8* target) {
  constexpr int words_begin = 2 * Format::leading_halves;
  constexpr int words_end = Format::block_bytes - 2 * Format::trailing_halves;
  const i64 row_bytes = tile_bytes<Format>(columns) / TILE_ROWS;
  for (int first = 0; first < rows; first += TILE_ROWS) {
    const int present = std::min(TILE_ROWS, rows - first);
    if (present < TILE_ROWS) std::memset(target, 0, TILE_ROWS * row_bytes);
    for (i64 start = 0; start < row_bytes; start += Format::block_bytes) {
      const u8* blocks = source + first * row_bytes + start;
      interleave<2>(blocks, row_bytes, present, 0, words_begin, target);
      interleave<4>(blocks, row_bytes, present, words_begin, words_end, target);
      interleave<2>(blocks, row_bytes, present, words_end, Format::block_bytes, target);
      target += Format::block_bytes * TILE_ROWS;
    }
  }
  return target;
}

}  // namespace

EXPORT void tile_matrix(int type, const u8* source, int rows, int columns, u8* target) {
  with_format(type, [&](auto format) { write_tiles<decltype(format)>(source, rows, columns, target); });
}

EXPORT void tile_expert(const ExpertLayer* layer, const u8* gate, const u8* up, const u8* down, u8* target) {
  with_format(layer->gate_up_type, [&](auto format) {
    using Format = decltype(format);
    const i64 row_bytes = tile_bytes<Format>(layer->hidden) / TILE_ROWS;
    for (int first = 0; first < layer->width; first += 32) {
      target = write_tiles<Format>(gate + first * row_bytes, 32, layer->hidden, target);
      target = write_tiles<Format>(up + first * row_bytes, 32, layer->hidden, target);
    }
  });
  tile_matrix(layer->down_type, down, layer->hidden, layer->width, target);
}
