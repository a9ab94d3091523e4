// One entry's products with an expert's matrices. EPILOGUE (see job.cuh) is set at compile time.
#pragma once

#include "kernels/cuda/gemv.cuh"

// A warp makes one block from a value each.
INLINE void quantize_warp(float value, ActivationBlock* block) {
  const auto neighbour = [&](int i) { return __shfl_sync(WHOLE_WARP, value, 4 * (lane_index() % 8) + i); };
  const float quarter[4] = {neighbour(0), neighbour(1), neighbour(2), neighbour(3)};
  quantize_lanes(quarter, block, WHOLE_WARP, lane_index() < 8);
}

INLINE float finish_expert(const ExpertsArgs& args, const u8* blob, ExpertMatrix matrix, int row,
                           float product) {
  return EPILOGUE ? finish_product(expert_epilogue(args.shape, blob, matrix), row, product) : product;
}

// The block makes one entry's activations from 32 * blockIdx.x on.
template <class Format>
class GateAndUp {
 public:
  INLINE GateAndUp(const ExpertsArgs& args) : args_(args), gemv_(args.shape.hidden, GATED_TILES) {}

  // finish_copies() and a barrier must follow, at the latest in run()'s `await_input`.
  INLINE void start_input(int row) const {
    const int bytes = operand_bytes<Format>(gemv_.columns);
    start_copies(gemv_.staged(1), args_.operand + i64(row) * bytes, bytes);
  }

  template <class Await>
  INLINE void run(const u8* blob, int entry, bool quantizes, Await await_input) const {
    gemv_.multiply<Format, 1>(tiles_of(blob), [&](int) { return gemv_.staged(1); }, 0, await_input);
    if (warp_index() > 0) return;
    const int row = 32 * blockIdx.x + lane_index();
    const float gate = gemv_.total(0, lane_index()), up = gemv_.total(0, 32 + lane_index());
    const float value = activate_gated(args_.shape, finish_expert(args_, blob, GATE_MATRIX, row, gate),
                                       finish_expert(args_, blob, UP_MATRIX, row, up));
    const i64 block = i64(entry) * gridDim.x + blockIdx.x;
    if (quantizes) {
      quantize_warp(value, reinterpret_cast<ActivationBlock*>(args_.activated) + block);
    } else {
      reinterpret_cast<float*>(args_.activated)[32 * block + lane_index()] = value;
    }
  }

 private:
  INLINE auto tiles_of(const u8* blob) const {
    const int bytes = tile_bytes<Format>(gemv_.columns);
    return [=](int tile) { return blob + (blockIdx.x * GATED_TILES + tile) * bytes; };
  }

  const ExpertsArgs& args_;
  const Gemv gemv_;
};
