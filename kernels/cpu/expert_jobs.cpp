#include "kernels/cpu/expert_jobs.h"

#include <algorithm>

namespace {

struct LayerKernels {
  const ExpertLayer& layer;
  const ExpertBuffers& buffers;
  MatrixKernel gate_up{layer.gate_up_type, layer.hidden};
  MatrixKernel down{layer.down_type, layer.width};

  const u8* down_tile(const ExpertJob& job, int tile) const {
    return job.blob + 2 * layer.width / TILE_ROWS * gate_up.tile_bytes + tile * down.tile_bytes;
  }

  // A strip is 32 rows of gate and 32 of up, which make one activation block for each entry.
  // Adds the time spent on activating and quantizing to *quantize_ns, if that is given.
  void activate_strips(const ExpertJob& job, int first_strip, int end_strip, i64* quantize_ns) const {
    for (int first = 0; first < job.count; first += BATCH_ROWS) {
      const int rows = std::min(BATCH_ROWS, job.count - first);
      const int* entries = job.entries + first;
      const u8* inputs[BATCH_ROWS];
      for (int i = 0; i < rows; i++) inputs[i] = buffers.operands + i64(entries[i] / buffers.top_k) * gate_up.operand_bytes;
      for (int strip = first_strip; strip < end_strip; strip++) {
        float products[4][BATCH_ROWS][TILE_ROWS];  // two tiles of gate, two of up
        for (int tile = 0; tile < 4; tile++) {
          gate_up.product(job.blob + (4 * strip + tile) * gate_up.tile_bytes, layer.hidden, inputs, rows, products[tile]);
        }
        const i64 start = quantize_ns ? now_ns() : 0;
        for (int i = 0; i < rows; i++) {
          float values[32];
          for (int column = 0; column < 32; column += LANES) {
            const int tile = column / TILE_ROWS, lane = column % TILE_ROWS;
            store(values + column, swiglu(load<Floats>(products[tile][i] + lane), load<Floats>(products[2 + tile][i] + lane)));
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
    for (int first = 0; first < job.count; first += BATCH_ROWS) {
      const int rows = std::min(BATCH_ROWS, job.count - first);
      const int* entries = job.entries + first;
      const u8* inputs[BATCH_ROWS];
      for (int i = 0; i < rows; i++) inputs[i] = buffers.activated + i64(entries[i]) * down.operand_bytes;
      for (int tile = first_tile; tile < end_tile; tile++) {
        float products[BATCH_ROWS][TILE_ROWS];
        down.product(down_tile(job, tile), layer.width, inputs, rows, products);
        for (int i = 0; i < rows; i++) {
          std::memcpy(buffers.products + i64(entries[i]) * layer.hidden + tile * TILE_ROWS, products[i], sizeof products[i]);
        }
      }
    }
  }
};

}  // namespace

void ExpertJobs::run(Pool& pool, const ExpertLayer& layer, const ExpertBuffers& buffers, Counters* counters) {
  if (jobs_.empty()) return;
  const i64 start = now_ns();
  const LayerKernels kernels = {layer, buffers};
  const int jobs = jobs_.size(), strips = layer.width / 32, tiles = layer.hidden / TILE_ROWS;

  // A lone expert is spread over every thread; with many, tasks grow to about what stays in L2.
  const int wanted_tasks = 4 * pool.threads();
  const int task_strips = std::clamp(jobs * strips / wanted_tasks, 1, 4);
  const int task_tiles = std::clamp(jobs * tiles / wanted_tasks, 2, 16);
  const int up_tasks = divide_up(strips, task_strips), down_tasks = divide_up(tiles, task_tiles);
  for (int job = 0; job < jobs; job++) pending_[job].tasks.store(up_tasks, std::memory_order_relaxed);

  pool.run(jobs * (up_tasks + down_tasks), [&](int task, int thread) {
    if (task < jobs * up_tasks) {
      const int job = task / up_tasks, first = task % up_tasks * task_strips;
      i64* quantize_ns = counters && thread == 0 ? &counters->quantize_ns : nullptr;
      kernels.activate_strips(jobs_[job], first, std::min(strips, first + task_strips), quantize_ns);
      pending_[job].tasks.fetch_sub(1, std::memory_order_release);
      return;
    }
    task -= jobs * up_tasks;
    const int job = task / down_tasks, first = task % down_tasks * task_tiles, end = std::min(tiles, first + task_tiles);
    // No barrier: a thread that is early pulls its weights in while it waits for its own expert alone.
    const u8* line = kernels.down_tile(jobs_[job], first);
    for (; line < kernels.down_tile(jobs_[job], end) && pending_[job].tasks.load(std::memory_order_relaxed); line += 512) {
      for (int offset = 0; offset < 512; offset += 64) __builtin_prefetch(line + offset, 0, 2);
    }
    pool.await_zero(pending_[job].tasks);
    kernels.project_tiles(jobs_[job], first, end);
  });

  if (counters) {
    int rows = 0;
    for (const ExpertJob& job : jobs_) rows += job.count;
    const bool thin = 2 * rows < 3 * jobs;
    (thin ? counters->thin_ns : counters->thick_ns) += now_ns() - start;
    (thin ? counters->thin_bytes : counters->thick_bytes) += jobs * layer.blob_bytes;
    if (!thin) counters->thick_row_bytes += rows * layer.blob_bytes;
  }
  jobs_.clear();
}
