// The machine, and its ops that every architecture needs.
#include <cmath>

#include "kernels/cpu/machine.h"
#include "kernels/ops/dense.h"
#include "kernels/ops/routing.h"
#include "kernels/ops/sampling.h"

namespace {

void embed(Machine& machine, const EmbedArgs& args) {
  machine.each_row(machine.batch->rows, [&](int row) {
    const int token = args.by_row ? row : machine.batch->row[row].token;
    const int parts = args.width / args.columns;
    for (int part = 0; part < parts; part++) {
      dequantize_row(args.type, args.table, args.columns, token * parts + part, args.scale,
                     args.out + i64(row) * args.width + part * args.columns);
    }
  });
}

void add_norm(const NormArgs& args, const float* x, float* values) {
  const float factor = rms_factor(x, args.width, args.epsilon), scale = args.scale ? *args.scale : 1.0f;
  for (int i = 0; i < args.width; i += LANES) {
    const Floats normed = load<Floats>(x + i) * factor * load<Floats>(args.gain + i);
    store(values + i, (load<Floats>(values + i) + normed) * scale);
  }
}

void norm(Machine& machine, const NormArgs& args) {
  const Batch& batch = *machine.batch;
  machine.each_row(args.outputs_only ? batch.outputs : batch.rows, [&](int row) {
    const i64 source = args.outputs_only ? batch.output[row].row : row;
    float* values = args.values + i64(row) * args.width;
    if (args.accumulate) return add_norm(args, args.x + source * args.width, values);
    rms_normalize(args.x + source * args.width, args.gain, args.width, args.epsilon, values);
    quantize(values, args.width, args.blocks + row * (args.width / 32));
  });
}

void multiply_tiles(const MatmulArgs& args, const Matrix& matrix, int first_tile, int end_tile, int first_row,
                    int rows) {
  const MatrixKernel kernel(matrix.type, args.columns);
  const u8* inputs[BATCH_ROWS];
  const int heads = args.head_rows ? matrix.rows / args.head_rows : 1;
  for (int tile = first_tile; tile < end_tile; tile++) {
    const int head = args.head_rows ? tile * TILE_ROWS / args.head_rows : 0;
    for (int i = 0; i < rows; i++)
      inputs[i] = matrix.operand + (i64(first_row + i) * heads + head) * kernel.operand_bytes;
    float products[BATCH_ROWS][TILE_ROWS];
    kernel.product(matrix.tiles + tile * kernel.tile_bytes, args.columns, inputs, rows, products);
    const int present = std::min(TILE_ROWS, matrix.rows - tile * TILE_ROWS);
    for (int i = 0; i < rows; i++) {
      finish_tile(matrix.epilogue, tile * TILE_ROWS, products[i]);
      float* __restrict out = matrix.out + i64(first_row + i) * matrix.rows + tile * TILE_ROWS;
      for (int lane = 0; lane < present; lane++) {
        out[lane] = fused(products[i][lane], args.scale, args.accumulate ? out[lane] : 0.0f);
      }
    }
  }
}

void matmul(Machine& machine, const MatmulArgs& args) {
  const int rows = args.streams * (args.outputs_only ? machine.batch->outputs : machine.batch->rows);
  int tiles[MAX_MATRICES], all_tiles = 0;
  for (int m = 0; m < args.matrices; m++) all_tiles += tiles[m] = divide_up(args.matrix[m].rows, TILE_ROWS);

  // A strip of tiles is long enough to stream, short enough to share out, and stays in L2 for the next batch.
  const int batches = divide_up(rows, BATCH_ROWS);
  const int strip = std::clamp(all_tiles * batches / (8 * machine.pool.threads()), 1, 16);
  int strips = 0;
  for (int m = 0; m < args.matrices; m++) strips += divide_up(tiles[m], strip);
  machine.pool.run(strips * batches, [&](int task, int) {
    int m = 0, index = task / batches;
    while (index >= divide_up(tiles[m], strip)) index -= divide_up(tiles[m++], strip);
    const int first_row = task % batches * BATCH_ROWS;
    multiply_tiles(args, args.matrix[m], index * strip, std::min(tiles[m], (index + 1) * strip), first_row,
                   std::min(BATCH_ROWS, rows - first_row));
  });
}

// One thread does all of a row's routing; see routing.h.
struct RoutingThread {
  int experts;

  template <class Action>
  INLINE void each(Action action) const {
    for (int expert = 0; expert < experts; expert++) action(expert, expert);
  }

  template <class Score>
  INLINE u32 best_groups(int count, int keep, Score score_of) const {
    float scores[MAX_EXPERT_GROUPS];
    for (int group = 0; group < count; group++) scores[group] = score_of(group);
    u32 kept = 0;
    for (int group = 0; group < count; group++) {
      int better = 0;
      for (int other = 0; other < count; other++)
        better += outranks(scores[other], other, scores[group], group);
      kept |= u32(better < keep) << group;
    }
    return kept;
  }
};

void find_best_experts(const GateArgs& args, const RowRouting& routing, short* ids) {
  float scores[MAX_EXPERTS];
  routing.fill_scores(RoutingThread{args.experts}, scores);
  // An insertion sort. It gives distinct valid ids even among NaNs, which then spoil the weights.
  for (int expert = 0, kept = 0; expert < args.experts; expert++) {
    int rank = kept;
    for (; rank > 0 && !(scores[expert] <= scores[ids[rank - 1]]); rank--) {
      if (rank < args.top_k) ids[rank] = ids[rank - 1];
    }
    if (rank < args.top_k) ids[rank] = expert;
    kept = std::min(kept + 1, args.top_k);
  }
}

void choose_experts(const GateArgs& args, const Batch& batch, bool prediction, int row) {
  const Router& router = args.router[prediction];
  const RowRouting routing(args, router, prediction, row);
  short* ids = router.ids + row * args.top_k;
  if (router.by_token) {
    std::copy_n(router.by_token + batch.row[row].token * args.top_k, args.top_k, ids);
  } else {
    find_best_experts(args, routing, ids);
  }
  if (prediction) return;
  float* weights = args.weights + row * args.top_k;
  float total = 0;
  for (int rank = 0; rank < args.top_k; rank++) {
    total += weights[rank] = routing.weight(ids[rank], ids[0]);
  }
  for (int rank = 0; rank < args.top_k; rank++) weights[rank] = routing.normalized(weights[rank], total);
}

// The logits of one row, for the experts from `first` up to `end`.
void router_logits(const GateArgs& args, const Router& router, i64 row, int first, int end) {
  const int width = args.width;
  const float* x = router.x + row * width;
  const float factor = router.gain ? rms_factor(x, width, args.epsilon) : 1.0f;
  for (int expert = first; expert < end; expert++) {
    const float* weights = router.matrix + expert * width;
    const auto with_gain = [&](int i, Floats sum) {
      return fused(load<Floats>(x + i), load<Floats>(weights + i) * load<Floats>(router.gain + i), sum);
    };
    const float logit = router.gain ? sum_of(width, with_gain) * factor : dot_product(x, weights, width);
    router.logits[row * args.experts + expert] = router.bias ? logit + router.bias[expert] : logit;
  }
}

void gate(Machine& machine, const GateArgs& args) {
  constexpr int task_experts = 4;
  const int rows = machine.batch->rows, strips = divide_up(args.experts, task_experts);
  for (int prediction = 0; prediction < args.routers; prediction++) {
    const Router& router = args.router[prediction];
    machine.pool.run(router.matrix ? strips * divide_up(rows, BATCH_ROWS) : 0, [&](int task, int) {
      const int first_expert = task % strips * task_experts, first_row = task / strips * BATCH_ROWS;
      for (int row = first_row; row < std::min(rows, first_row + BATCH_ROWS); row++) {
        router_logits(args, router, row, first_expert, std::min(args.experts, first_expert + task_experts));
      }
    });
    machine.each_row(rows, [&](int row) { choose_experts(args, *machine.batch, prediction, row); });
  }
}

struct SingleThread {
  template <class Action>
  INLINE void each(int count, Action action) const {
    for (int i = 0; i < count; i++) action(i);
  }
  INLINE u64 largest(u64 value) const { return value; }
  INLINE u64 total(u64 value) const { return value; }
  INLINE int next_index(int& counter) const { return counter++; }
  INLINE bool leads() const { return true; }
};

void sample(Machine& machine, const SampleArgs& args) {
  machine.pool.run(machine.batch->outputs, [&](int index, int) {
    SingleThread team;
    TokenSampler sampler(team, args, machine.batch->output[index], index);
    for (int part = 0; part < SAMPLE_PARTS; part++) sampler.scan(part);
    sampler.gather(0, SAMPLE_PARTS);
    sampler.finish();
  });
}

}  // namespace

EXPORT Machine* machine_create(int threads, i64 spin_ns, const Batch* batch) {
  return new Machine(threads, spin_ns, batch);
}

EXPORT void machine_destroy(Machine* machine) { delete machine; }

// Chooses the list of ops that is recorded or run next.
EXPORT void machine_select(Machine* machine, int key) { machine->ops = &machine->passes[key]; }

EXPORT void machine_run(Machine* machine) {
  for (const auto& op : *machine->ops) op();
}

EXPORT void record_embed(Machine* machine, const EmbedArgs* args) { machine->record(embed, *args); }
EXPORT void record_norm(Machine* machine, const NormArgs* args) { machine->record(norm, *args); }
EXPORT void record_matmul(Machine* machine, const MatmulArgs* args) { machine->record(matmul, *args); }
EXPORT void record_gate(Machine* machine, const GateArgs* args) { machine->record(gate, *args); }
EXPORT void record_sample(Machine* machine, const SampleArgs* args) { machine->record(sample, *args); }
