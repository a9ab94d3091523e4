// Passes over an arena that `strata bench types` times.
#include "kernels/cpu/machine.h"

// Runs one input row through every expert, a few at a time as in decoding.
EXPORT void probe_experts(Machine* machine, const ExpertLayer* layer, const u8* arena, int experts,
                          const float* row) {
  constexpr int top_k = 8, entries[top_k] = {0, 1, 2, 3, 4, 5, 6, 7};
  std::vector<ActivationBlock> blocks(layer->hidden / 32), activated(top_k * layer->width);
  std::vector<float> products(top_k * layer->hidden);
  quantize(row, layer->hidden, blocks.data());
  const void* operand = row;
  if (MatrixKernel(layer->gate_type, layer->hidden).quantized) operand = blocks.data();
  const ExpertBuffers buffers = {static_cast<const u8*>(operand), reinterpret_cast<u8*>(activated.data()),
                                 products.data(), top_k};
  for (int expert = 0; expert < experts; expert++) {
    machine->jobs.add({expert, arena + expert * layer->blob_bytes, entries + expert % top_k, 1});
    if (expert % top_k == top_k - 1 || expert == experts - 1)
      machine->jobs.run(machine->pool, *layer, buffers, nullptr);
  }
}

// Only reads. The result keeps the compiler from dropping the loads.
EXPORT u32 probe_reading(Machine* machine, const u8* arena, int mebibytes) {
  std::atomic<u32> result = 0;
  machine->pool.run(mebibytes, [&](int index, int) {
    const u8* start = arena + (i64(index) << 20);
    Words sum = {};
    for (int offset = 0; offset < 1 << 20; offset += 64) {
      __builtin_prefetch(start + offset + 4096);
      sum += load<Words>(start + offset);
    }
    result += largest_lane(sum);
  });
  return result;
}
