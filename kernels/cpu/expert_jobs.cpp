#include "kernels/cpu/expert_jobs.h"

#include <algorithm>

#include "kernels/cpu/prefetch.h"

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

// Cuts each job's strips, or its tiles of down, into tasks.
// A few experts are each cut into one piece per thread, which that thread will have warmed. It takes its
// piece in steps, so that faster cores can relieve it. With many experts, a thread takes whole ones, in
// pieces that are small enough to even out the end.
class Tasks {
 public:
  Tasks(const LayerKernels& kernels, std::span<const ExpertJob> jobs, ExpertPhase phase, int threads)
      : kernels_(kernels), jobs_(jobs), phase_(phase) {
    const int count = jobs.size();
    units_ = phase == DOWN ? kernels.layer.hidden / TILE_ROWS : kernels.layer.width / 32;
    are_few_ = count <= 2 * Hint::MOST;
    pieces_ = are_few_ ? threads : std::clamp(divide_up(16 * threads, count), 4, 12);
    steps_ = are_few_ && pieces_ > 1 ? std::min(divide_up(units_, pieces_), divide_up(8, count)) : 1;
  }

  int count() const { return jobs_.size() * pieces_ * steps_; }

  void run(int index, i64* quantize_ns) const {
    const int count = jobs_.size(), task = index / steps_, step = index % steps_;
    const ExpertJob& job = jobs_[are_few_ ? task % count : task / pieces_];
    const int piece =
        (are_few_ ? task / count + job.expert : task) % pieces_;  // so the longer pieces take turns
    const int start = units_ * piece / pieces_, length = units_ * (piece + 1) / pieces_ - start;
    const int first = start + length * step / steps_, end = start + length * (step + 1) / steps_;
    if (first == end) return;
    if (phase_ == DOWN) {
      kernels_.project_tiles(job, first, end);
    } else {
      kernels_.activate_strips(job, first, end, quantize_ns);
    }
  }

 private:
  const LayerKernels& kernels_;
  const std::span<const ExpertJob> jobs_;
  const ExpertPhase phase_;
  int units_, pieces_, steps_;
  bool are_few_;
};

void count_jobs(const std::vector<ExpertJob>& jobs, i64 blob_bytes, i64 elapsed_ns, Counters& counters) {
  const i64 bytes = jobs.size() * blob_bytes;
  i64 row_bytes = 0, warm_bytes = 0;
  for (const ExpertJob& job : jobs) {
    row_bytes += job.count * blob_bytes;
    warm_bytes += job.warm_bytes;
  }
  if (2 * row_bytes >= 3 * bytes) {
    counters.thick_ns += elapsed_ns;
    counters.thick_bytes += bytes;
    counters.thick_row_bytes += row_bytes;
    return;
  }
  counters.thin_ns += elapsed_ns;
  counters.thin_bytes += bytes;
  counters.thin_warm_bytes += warm_bytes;
  if (3 * warm_bytes < 2 * bytes) return;
  counters.warm_job_ns += elapsed_ns;
  counters.warm_job_bytes += bytes;
  counters.warm_job_warm_bytes += warm_bytes;
}

}  // namespace

void warm_experts(int thread, int threads, const ExpertLayer& layer, std::span<const ExpertJob> jobs,
                  const std::function<bool(i64)>& goes_on) {
  constexpr int stride = 4096, distance = 4096;
  const ExpertBuffers none = {};
  const LayerKernels kernels = {layer, none};
  const int strips = layer.width / 32, tiles = layer.hidden / TILE_ROWS;
  i64 whole_bytes = 0;  // of the blobs that are done
  for (const ExpertJob& job : jobs) {
    const int piece = (thread + job.expert) % threads;  // as in Tasks
    const std::span<const u8> parts[] = {{kernels.strip_start(job, strips * piece / threads),
                                          kernels.strip_start(job, strips * (piece + 1) / threads)},
                                         {kernels.down_tile(job, tiles * piece / threads),
                                          kernels.down_tile(job, tiles * (piece + 1) / threads)}};
    const i64 own_bytes = parts[0].size() + parts[1].size();
    i64 pulled = 0;
    for (const std::span<const u8> part : parts) {
      for (size_t at = 0; at < part.size(); at += 64, pulled += 64) {
        if (at % stride == 0 && !goes_on(whole_bytes + layer.blob_bytes * pulled / own_bytes)) return;
        // A processor may drop prefetches that come too fast, so each line is read as well.
        __builtin_prefetch(part.data() + at + distance, 0, INTO_L2);
        (void)*static_cast<const volatile u8*>(part.data() + at);
      }
    }
    whole_bytes += layer.blob_bytes;
  }
  goes_on(whole_bytes);
}

void ExpertJobs::run(Pool& pool, const ExpertLayer& layer, const ExpertBuffers& buffers, Counters* counters) {
  if (jobs_.empty()) return;
  const i64 start = now_ns();
  const LayerKernels kernels = {layer, buffers};
  for (const ExpertPhase phase : {GATE_AND_UP, DOWN}) {
    const Tasks tasks(kernels, jobs_, phase, pool.threads());
    const auto task = [&](int index, int thread) {
      tasks.run(index, counters && thread == 0 ? &counters->quantize_ns : nullptr);
    };
    pool.run(tasks.count(), task, phase);
  }
  if (counters) count_jobs(jobs_, layer.blob_bytes, now_ns() - start, *counters);
  clear();
}

void ExpertJobs::run_task(int threads, const ExpertLayer& layer, const ExpertBuffers& buffers,
                          ExpertPhase phase, int index) const {
  const LayerKernels kernels = {layer, buffers};
  Tasks(kernels, jobs_, phase, threads).run(index, nullptr);
}
