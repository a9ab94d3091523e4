#include "kernels/cpu/expert_jobs.h"

#include <algorithm>

namespace {

struct LayerKernels {
  const ExpertLayer& layer;
  const ExpertBuffers& buffers;
  MatrixKernel gate{layer.gate_type, layer.hidden};
  MatrixKernel up{layer.up_type, layer.hidden};
  MatrixKernel down{layer.down_type, layer.width};

  // A strip is 32 rows of gate and 32 of up, which make one activation block for each entry.
  const u8* strip_start(const ExpertJob& job, int strip) const {
    return job.blob + 2 * strip * (gate.tile_bytes + up.tile_bytes);
  }

  const u8* down_tile(const ExpertJob& job, int tile) const {
    return strip_start(job, layer.width / 32) + tile * down.tile_bytes;
  }

  // Adds the time spent on activating and quantizing to *quantize_ns, if that is given.
  void activate_strips(const ExpertJob& job, int first_strip, int end_strip, i64* quantize_ns) const {
    for (int first = 0; first < job.count; first += BATCH_ROWS) {
      const int rows = std::min(BATCH_ROWS, job.count - first);
      const int* entries = job.entries + first;
      const u8* inputs[BATCH_ROWS];
      for (int i = 0; i < rows; i++)
        inputs[i] = buffers.operands + i64(entries[i] / buffers.top_k) * gate.operand_bytes;
      for (int strip = first_strip; strip < end_strip; strip++) {
        float products[4][BATCH_ROWS][TILE_ROWS];  // two tiles of gate, two of up
        const u8* weights = strip_start(job, strip);
        for (int tile = 0; tile < 4; tile++) {
          const MatrixKernel& kernel = tile < 2 ? gate : up;
          kernel.product(weights, layer.hidden, inputs, rows, products[tile]);
          weights += kernel.tile_bytes;
          const Epilogue epilogue = expert_epilogue(layer, job.blob, tile < 2 ? GATE_MATRIX : UP_MATRIX);
          for (int i = 0; i < rows; i++)
            finish_tile(epilogue, 32 * strip + tile % 2 * TILE_ROWS, products[tile][i]);
        }
        const i64 start = quantize_ns ? now_ns() : 0;
        for (int i = 0; i < rows; i++) {
          float values[32];
          for (int column = 0; column < 32; column += LANES) {
            const int tile = column / TILE_ROWS, lane = column % TILE_ROWS;
            store(values + column, activate_gated(layer, load<Floats>(products[tile][i] + lane),
                                                  load<Floats>(products[2 + tile][i] + lane)));
          }
          u8* target = buffers.activated + i64(entries[i]) * down.operand_bytes;
          if (down.quantized) {
            quantize(values, 32, reinterpret_cast<ActivationBlock*>(target) + strip);
          } else {
            std::memcpy(target + strip * sizeof values, values, sizeof values);
          }
        }
        if (quantize_ns) *quantize_ns += now_ns() - start;
      }
    }
  }

  void project_tiles(const ExpertJob& job, int first_tile, int end_tile) const {
    const Epilogue epilogue = expert_epilogue(layer, job.blob, DOWN_MATRIX);
    for (int first = 0; first < job.count; first += BATCH_ROWS) {
      const int rows = std::min(BATCH_ROWS, job.count - first);
      const int* entries = job.entries + first;
      const u8* inputs[BATCH_ROWS];
      for (int i = 0; i < rows; i++) inputs[i] = buffers.activated + i64(entries[i]) * down.operand_bytes;
      for (int tile = first_tile; tile < end_tile; tile++) {
        float products[BATCH_ROWS][TILE_ROWS];
        down.product(down_tile(job, tile), layer.width, inputs, rows, products);
        for (int i = 0; i < rows; i++) {
          finish_tile(epilogue, tile * TILE_ROWS, products[i]);
          std::memcpy(buffers.products + i64(entries[i]) * layer.hidden + tile * TILE_ROWS, products[i],
                      sizeof products[i]);
        }
      }
    }
  }
};

// Calls action(job, first, end, thread) for every piece of `units` strips or tiles of each job.
// A few experts are each cut into one piece per thread, which that thread will have warmed. It takes its
// piece in steps, so that faster cores can relieve it. With many experts, a thread takes whole ones, in
// pieces that are small enough to even out the end.
template <class Action>
void each_piece(Pool& pool, const std::vector<ExpertJob>& jobs, int units, const Action& action) {
  const int count = jobs.size();
  const bool few = count <= 2 * Hint::MOST;
  const int pieces = few ? pool.threads() : std::clamp(divide_up(16 * pool.threads(), count), 4, 12);
  const int steps = few && pieces > 1 ? std::min(divide_up(units, pieces), divide_up(8, count)) : 1;
  pool.run(count * pieces * steps, [&](int index, int thread) {
    const int task = index / steps, step = index % steps;
    const ExpertJob& job = jobs[few ? task % count : task / pieces];
    const int piece = (few ? task / count + job.expert : task) % pieces;  // so the longer pieces take turns
    const int start = units * piece / pieces, length = units * (piece + 1) / pieces - start;
    const int first = start + length * step / steps, end = start + length * (step + 1) / steps;
    if (first < end) action(job, first, end, thread);
  });
}

}  // namespace

void warm_experts(Pool& pool, const ExpertLayer& layer, const std::vector<ExpertJob>& jobs,
                  const std::function<bool()>& interrupted) {
  const ExpertBuffers none = {};
  const LayerKernels kernels = {layer, none};
  const auto pull = [&](const u8* line, const u8* end) {
    for (; line < end && !interrupted(); line += 1024) {
      for (int offset = 0; offset < 1024; offset += 64) __builtin_prefetch(line + offset, 0, 2);
    }
  };
  each_piece(pool, jobs, layer.width / 32, [&](const ExpertJob& job, int first, int end, int) {
    pull(kernels.strip_start(job, first), kernels.strip_start(job, end));
  });
  if (interrupted()) return;
  each_piece(pool, jobs, layer.hidden / TILE_ROWS, [&](const ExpertJob& job, int first, int end, int) {
    pull(kernels.down_tile(job, first), kernels.down_tile(job, end));
  });
}

void ExpertJobs::run(Pool& pool, const ExpertLayer& layer, const ExpertBuffers& buffers, Counters* counters) {
  if (jobs_.empty()) return;
  const i64 start = now_ns();
  const LayerKernels kernels = {layer, buffers};
  each_piece(pool, jobs_, layer.width / 32, [&](const ExpertJob& job, int first, int end, int thread) {
    kernels.activate_strips(job, first, end, counters && thread == 0 ? &counters->quantize_ns : nullptr);
  });
  each_piece(pool, jobs_, layer.hidden / TILE_ROWS,
             [&](const ExpertJob& job, int first, int end, int) { kernels.project_tiles(job, first, end); });

  if (counters) {
    const int jobs = jobs_.size();
    int rows = 0;
    for (const ExpertJob& job : jobs_) rows += job.count;
    const bool thin = 2 * rows < 3 * jobs;
    (thin ? counters->thin_ns : counters->thick_ns) += now_ns() - start;
    (thin ? counters->thin_bytes : counters->thick_bytes) += jobs * layer.blob_bytes;
    if (!thin) counters->thick_row_bytes += rows * layer.blob_bytes;
  }
  jobs_.clear();
}
