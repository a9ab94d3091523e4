// A span of a quantized tile times input rows, on AVX2. One row reads the weights as they are. For more, they
// are unpacked into L1 once, and each few rows pass over them together.
#pragma once

#include "kernels/cpu/grid_lanes.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/register_tile.h"

// A group as it lies in the tile. `lanes` are the B of formats.h, for each part.
template <class Format, class Lanes>
struct PackedGroup {
  const Lanes* lanes;
  int index;

  INLINE Words codes(int word, int part) const {
    const Words biased =
        Format::codes(lanes[part], index * (Format::group_weights / 16) + word / 4, word % 4);
    return ShapeOf<Format>::is_signed ? biased ^ 0x80808080u : biased;
  }
  INLINE Floats scale(int part) const { return Format::scale(lanes[part], index); }
  INLINE Floats negated_minimum(int part) const { return -Format::minimum(lanes[part], index); }
};

template <class Shape>
class UnpackedGroup {
 public:
  template <int Parts, class Packed>
  INLINE void unpack(const Packed& packed, int first_part) {
    unrolled<Parts>([&](auto part) INLINED {
      unrolled<Shape::words>([&](auto word)
                                 INLINED { codes_[word][first_part + part] = packed.codes(word, part); });
      factors_[0][first_part + part] = packed.scale(part);
      if constexpr (Shape::has_minimum) factors_[1][first_part + part] = packed.negated_minimum(part);
    });
  }

  INLINE Words codes(int word, int part) const { return codes_[word][part]; }
  INLINE Floats scale(int part) const { return factors_[0][part]; }
  INLINE Floats negated_minimum(int part) const { return factors_[1][part]; }

 private:
  Words codes_[Shape::words][PARTS];
  Floats factors_[1 + Shape::has_minimum][PARTS];
};

// A span of a tile, unpacked.
template <class Shape>
struct Panel {
  UnpackedGroup<Shape> groups[SPAN / Shape::weights];
  int bias;

  [[gnu::noinline]] void add(const u8* const* inputs, int rows, int column, int columns,
                             Floats (*sums)[PARTS]) const {
    int row = 0;
    for (; row + Shape::most_rows <= rows; row += Shape::most_rows) {
      add_rows<Shape::most_rows>(inputs + row, column, columns, sums + row);
    }
    unrolled<Shape::most_rows - 1>([&](auto less) INLINED {
      if (rows - row == less + 1) add_rows<less + 1>(inputs + row, column, columns, sums + row);
    });
  }

  template <int Rows>
  INLINE void add_rows(const u8* const* inputs, int column, int columns, Floats (*sums)[PARTS]) const {
    const ActivationBlock* blocks[Rows];
    for (int row = 0; row < Rows; row++)
      blocks[row] = reinterpret_cast<const ActivationBlock*>(inputs[row]) + column / 32;
#pragma GCC unroll 1
    for (const auto *group = groups, *end = groups + columns / Shape::weights; group < end;) {
      unrolled<32 / Shape::weights>([&](auto half) INLINED {
        asm volatile("" ::: "memory");  // the float sums stay in memory: the registers are needed
        add_group<Shape, Rows, PARTS>(*group++, bias, blocks, half, *sums);
      });
      for (int row = 0; row < Rows; row++) blocks[row]++;
    }
  }
};

// The grid entries of both parts would not fit in the registers.
template <class Format>
constexpr int PARTS_AT_ONCE = Format::grid_entries ? 1 : PARTS;

// Calls action(group, first part) for the PackedGroups of one block.
template <class Format, template <class> class Finder, class Action>
INLINE void each_group(const u8* start, Action action) {
  using Block = Slices<Format, Finder>;
  constexpr int groups = Block::weights / Format::group_weights;
  constexpr int bytes = Format::block_bytes * TILE_ROWS / Block::count;
  const Block block(start);
#pragma GCC unroll 1
  for (u32 step = 0; step < Block::count / Block::at_once; step++) {
    unrolled<Block::at_once>([&](auto index) INLINED {
      const int slice = (Block::at_once == Block::count ? 0 : step * Block::at_once) + index;
      asm volatile("" : "+r"(start));  // else all of a block's prefetches come in one burst
      prefetch_ahead<Format, bytes>(start + slice * bytes);
      using Lanes = decltype(block.lanes(0, 0));
      constexpr int parts = PARTS_AT_ONCE<Format>;
      unrolled<PARTS / parts>([&](auto first) INLINED {
        const Lanes lanes[] = {block.lanes(slice, first * LANES),
                               block.lanes(slice, (first + parts - 1) * LANES)};
        unrolled<groups>([&](auto group) INLINED {
          action(PackedGroup<Format, Lanes>{lanes, slice * groups + group}, first);
        });
      });
    });
  }
}

// Adds the products of `columns` columns, from `first` on, to sums[row][part].
template <class Format, template <class> class Finder, int MaxRows>
INLINE void add_span(const u8* weights, const u8* const* inputs, int rows, int first, int columns,
                     Floats (*sums)[PARTS]) {
  using Shape = ShapeOf<Format>;
  Panel<Shape> panel;
  for (int column = 0; column < columns; column += Format::block_weights) {
    const auto* input = reinterpret_cast<const ActivationBlock*>(inputs[0]) + u32(first + column) / 32;
    auto* groups = panel.groups + u32(column) / Shape::weights;
    each_group<Format, Finder>(weights, [&](const auto& group, int part) INLINED {
      if constexpr (MaxRows == 1) {
        const u32 run = group.index * (Shape::weights / 16);
        const ActivationBlock* block = input + run / 2;
        add_group<Shape, 1, PARTS_AT_ONCE<Format>>(group, Format::bias, &block, run % 2, *sums + part);
      } else {
        groups[group.index].template unpack<PARTS_AT_ONCE<Format>>(group, part);
      }
    });
    weights += tile_bytes<Format>(Format::block_weights);
  }
  if constexpr (MaxRows > 1) {
    panel.bias = Format::bias;
    panel.add(inputs, rows, first, columns, sums);
  }
}
