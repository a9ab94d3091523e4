// The GEMM's product for quantized weights, on the int8 tensor cores and to the arithmetic contract.
// A lane unpacks a stage of one weight row into shared memory, so no field is decoded twice.
#pragma once

#include "kernels/cuda/gemm_warp.cuh"

// Notes which words a format reads. The compiler folds that to a constant.
struct WordProbe : RowBlock<WordProbe> {
  mutable u64 used = 0;

  INLINE u32 word(int offset) const {
    used |= u64(1) << (offset / 4);
    return 0;
  }
  INLINE u32 half_bits(int) const { return 0; }
  INLINE u32 byte(int) const { return 0; }
};

// The fields that one stage needs of a block. They are packed, so that all stages take the same registers.
template <class Format>
struct PartFields {
  u32 words[Format::block_bytes / 4], halves[2];
};

// A block that is wider than a stage has several parts.
template <class Format, int Columns, int Part>
struct BlockPart : RowBlock<BlockPart<Format, Columns, Part>> {
  static constexpr int runs = Columns / 16, groups = Columns / Format::group_weights;

  PartFields<Format>& fields;
  u64 used;

  INLINE explicit BlockPart(PartFields<Format>& fields) : fields(fields) {
    const WordProbe probe;
#pragma unroll
    for (int i = 0; i < 4 * runs; i++) Format::codes(probe, Part * runs + i / 4, i % 4);
#pragma unroll
    for (int group = 0; group < groups; group++) {
      Format::scale(probe, Part * groups + group);
      if constexpr (Format::has_minimum) Format::minimum(probe, Part * groups + group);
    }
    used = probe.used;
  }

  INLINE u32& word(int offset) const { return fields.words[__popcll(used << 1 << (63 - offset / 4))]; }
  INLINE u32& half_bits(int offset) const { return fields.halves[offset / 2 % 2]; }
  INLINE u32& byte(int) const { return fields.halves[0]; }

  // `words` is the block's start plus four bytes for each row before this one.
  INLINE void load(const u8* words, int row) const {
    constexpr int words_begin = Format::block_bytes % 2 + 2 * Format::leading_halves,
                  words_end = Format::block_bytes - 2 * Format::trailing_halves;
    const auto load_half = [&](int offset) {
      half_bits(offset) = *reinterpret_cast<const u16*>(words - 2 * row + offset * TILE_ROWS);
    };
    if constexpr (Format::block_bytes % 2) byte(0) = words[-3 * row];
#pragma unroll
    for (int i = 0; i < Format::leading_halves; i++) load_half(2 * i);
#pragma unroll
    for (int i = 0; i < Format::trailing_halves; i++) load_half(words_end + 2 * i);
#pragma unroll
    for (int offset = words_begin; offset < words_end; offset += 4) {
      if (used >> (offset / 4) & 1) word(offset) = *reinterpret_cast<const u32*>(words + offset * TILE_ROWS);
    }
  }
};

template <class Format, int Columns>
class QuantizedProduct {
  static constexpr int group_runs = Format::group_weights / 16, groups = Columns / Format::group_weights;
  static constexpr int part_columns = Format::block_weights < Columns ? Format::block_weights : Columns;
  static constexpr int blocks = Columns / part_columns, parts = Format::block_weights / part_columns;
  // The eights of input rows that add_group takes at a time. Weights of 8 bits leave it few registers.
  static constexpr int together = GEMM_ROWS > 32 && Format::block_bytes > Format::block_weights ? 2 : 8;

 public:
  static constexpr int stage_columns = Columns, input_stride = operand_bytes<Format>(Columns) + 16;

  struct Staged {
    uint4 codes[Columns / 16][32];                          // by lane
    float factors[(1 + Format::has_minimum) * groups][32];  // by weight row: the scales, then the minimums
  };

  INLINE QuantizedProduct(const WarpWeights& weights, int columns, Staged& staged, const u8* inputs) {
    // Each eight lanes' rows are the columns of one mma. With this order, its results lie as in WarpSums.
    const int lane = lane_index(), own = (lane & 17) | (lane & 6) << 1 | (lane & 8) >> 2;
    row_ = kept(own % TILE_ROWS);
    next_ = weights.tile(own / TILE_ROWS) + 4 * row_;
    prefetch_span(0, columns);
    load<0>(columns);
    own_codes_ = kept_address(&staged.codes[0][lane]);
    own_factors_ = kept_address(&staged.factors[0][own]);
    codes_ =
        group_runs == 1 ? own_codes_ : kept_address(&staged.codes[lane / 8 % 2][lane / 16 * 8 + lane % 8]);
    factors_ = kept_address(&staged.factors[0][4 * (lane % 4)]);
    input_codes_ = kept_address(inputs + lane % 16 * input_stride + lane / 16 * 16);
    input_blocks_ = kept_address(inputs + lane / 4 * input_stride);
  }

  template <int Part = 0>
  INLINE void advance(u32 column, int columns) {
    if constexpr (Part + 1 < parts) {
      if (column % Format::block_weights != Part * Columns) return advance<Part + 1>(column, columns);
    }
    unpack<Part>();
    load<(Part + 1) % parts>(columns - column - Columns);
    if (Part == 0 && (parts > 1 || column % SPAN == 0))
      prefetch_span(tile_bytes<Format>(SPAN) - tile_bytes<Format>(2 * Columns), columns - column - SPAN);
  }

  template <int Eights>
  INLINE void multiply(int buffer, int width, WarpSums& sums) const {
    int group = 0, input_codes = buffer, input_block = buffer;
    Fragments next(codes_, input_codes_ + input_codes);
#pragma unroll 1
    do {
      const int half = group * group_runs % 2;
      const float* factors = in_shared<float>(factors_ + group * sizeof(Staged::factors[0]));
      add_group<Eights>(next, factors, input_codes_ + input_codes, in_shared<u8>(input_blocks_ + input_block),
                        half, sums);
      group++;
      if (half + group_runs == 2) input_block += sizeof(ActivationBlock);
      input_codes = input_block + group * group_runs % 2 * 16;
      next = Fragments(codes_ + group * group_runs * sizeof(Staged::codes[0]), input_codes_ + input_codes);
    } while (group * Format::group_weights < (parts > 1 ? Columns : width));
  }

 private:
  // Asks L2 for a span that begins `ahead` bytes after the next block to load. Half a warp takes a tile.
  INLINE void prefetch_span(int ahead, int left) const {
    const int bytes = tile_bytes<Format>(parts > 1 ? SPAN : min(left, SPAN));
#pragma unroll
    for (int start = 0; start < tile_bytes<Format>(SPAN); start += TILE_ROWS * 128) {
      if (left > 0 && start + 128 * row_ < bytes) prefetch_line(next_ + ahead + start + (128 - 4) * row_);
    }
  }

  // Asks for a stage that has `left` columns from its start on.
  template <int Part>
  INLINE void load(int left) {
#pragma unroll
    for (int i = 0; i < blocks; i++) {
      if (left > i * part_columns)
        BlockPart<Format, part_columns, Part>(fields_[i])
            .load(next_ + tile_bytes<Format>(i * part_columns), row_);
    }
    if (Part == parts - 1) next_ += tile_bytes<Format>(blocks * Format::block_weights);
  }

  template <int Part>
  INLINE void unpack() {
#pragma unroll
    for (int i = 0; i < blocks; i++) {
      const BlockPart<Format, part_columns, Part> part(fields_[i]);
#pragma unroll
      for (int run = 0; run < part.runs; run++) {
        const auto codes = [&](int word) { return signed_codes<Format>(part, Part * part.runs + run, word); };
        in_shared<uint4>(own_codes_)[32 * (i * part.runs + run)] = {codes(0), codes(1), codes(2), codes(3)};
      }
#pragma unroll
      for (int group = 0; group < part.groups; group++) {
        float* factors = in_shared<float>(own_factors_) + 32 * (i * part.groups + group);
        factors[0] = Format::scale(part, Part * part.groups + group);
        if constexpr (Format::has_minimum)
          factors[32 * groups] = Format::minimum(part, Part * part.groups + group);
      }
    }
  }

  // A group's scale, and the scaled sum of its codes.
  static INLINE float2 input_factors(const u8* start, int half) {
    const ActivationBlock& block = *reinterpret_cast<const ActivationBlock*>(start);
    if constexpr (!Format::has_minimum) {
      return {block.scale, 0};
    } else if constexpr (group_runs == 2) {
      return *reinterpret_cast<const float2*>(&block.scale);
    } else {
      return {block.scale, block.scale * (from_bits(bits_of(ROUNDER) + block.half_sums[half]) - ROUNDER)};
    }
  }

  // What a group's first products need. They are loaded while the group before it is scaled.
  struct Fragments {
    u32 weights[4 * group_runs];  // [pair of a lane's weight rows][run]
    u32 inputs[2 * group_runs];   // of the first 16 input rows

    INLINE Fragments(u32 weight_codes, u32 input_codes) {
#pragma unroll
      for (int i = 0; i < group_runs; i++)
        load_fragments<4>(weights + 4 * i, weight_codes + 16 * sizeof(uint4) * i);
      load_fragments<2 * group_runs>(inputs, input_codes);
    }
  };

  // Each step goes through many sums, in an order that repeats operands. The processor keeps those from one
  // instruction to the next, which saves reading registers.
  template <int Eights>
  static INLINE void add_group(const Fragments& codes, const float* weight_factors, u32 input_codes,
                               const u8* input_blocks, int half, WarpSums& sums) {
    constexpr int rows = Eights <= together  ? Eights
                         : Eights % together ? 2
                                             : together,
                  tiles = (rows + 1) / 2;
    const LaneWeights scales(weight_factors), minimums(weight_factors + 32 * groups * Format::has_minimum);
#pragma unroll
    for (int first = 0; first < Eights; first += rows) {
      u32 inputs[tiles][2 * group_runs];
      float2 factors[rows];
#pragma unroll
      for (int tile = 0; tile < tiles; tile++) {
        if (first + tile > 0)
          load_fragments<2 * group_runs>(inputs[tile], input_codes + (8 * first + 16 * tile) * input_stride);
      }
#pragma unroll
      for (int row = 0; row < rows; row++)
        factors[row] = input_factors(input_blocks + 8 * (first + row) * input_stride, half);
      float scaled[rows][8];
#pragma unroll
      for (int pair = 0; pair < 4; pair++) {
        int products[tiles][4];
#pragma unroll
        for (int tile = 0; tile < tiles; tile++) {
          for (int& product : products[tile]) product = bits_of(ROUNDER);
          multiply_runs<group_runs>(first + tile > 0 ? inputs[tile] : codes.inputs,
                                    codes.weights + pair * group_runs, products[tile]);
        }
#pragma unroll
        for (int i = 0; i < 2 * rows; i++) {
          const int row = i % rows, own = 2 * pair + i / rows;
          scaled[row][own] = scaled_product(products[row / 2][row % 2 * 2 + own % 2], scales.of[own]);
        }
      }
#pragma unroll
      for (int i = 0; i < 8 * rows; i++) {
        float& sum = sums[first + i / 8][i % 8];
        sum = fused(scaled[i / 8][i % 8], factors[i / 8].x, sum);
      }
#pragma unroll
      for (int i = 0; i < 8 * rows * Format::has_minimum; i++) {
        float& sum = sums[first + i / 8][i % 8];
        sum = fused(-minimums.of[i % 8], factors[i / 8].y, sum);
      }
    }
  }

  PartFields<Format> fields_[blocks];
  const u8* next_;                                    // the lane's place in the block that it loads next
  int row_;                                           // of its tile
  u32 own_codes_, own_factors_;                       // in shared memory: where it writes
  u32 codes_, factors_, input_codes_, input_blocks_;  // and where it reads
};
