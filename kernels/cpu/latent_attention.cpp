// Latent attention. A vector's lanes are heads while scores are made, and dimensions while values are added.
// So every sum runs in one order, whatever the vector's length and however the heads are shared out.
#include "kernels/ops/latent_attention.h"

#include <cmath>

#include "kernels/cpu/kv_cells.h"
#include "kernels/cpu/rope.h"

namespace {

constexpr int MAX_WIDTH = MAX_LATENT_RANK + MAX_LATENT_ROPE_DIMS;
constexpr int MAX_PARTIAL = MAX_LATENT_RANK + PARTIAL_TAIL;
constexpr int PRODUCT_ROWS = 4;

void prepare(const LatentAttentionArgs& args, const Row& row, i64 index) {
  const int dims = args.rope.dims;
  float cell[MAX_WIDTH];
  rms_normalize(args.latents + index * args.rank, args.latent_gain, args.rank, args.epsilon, cell);
  std::copy_n(args.rotated_keys + index * dims, dims, cell + args.rank);
  norm_and_rotate(args.rope, cell + args.rank, dims, nullptr, 0, index);
  for (int head = 0; head < args.heads; head++)
    norm_and_rotate(args.rope, args.rotated_queries + (index * args.heads + head) * dims, dims, nullptr, 0,
                    index);
  const auto [block, own] = cell_at(args, row);
  write_cell(block, args.int8, own, own * (args.rank + dims), 1, cell);
}

void prepare_windowed(const LatentAttentionArgs& args, i64 index) {
  for (int head = 0; head < args.heads; head++) {
    float* query = args.queries + (index * args.heads + head) * args.rank;
    normalize_without_gain(query, args.rank, args.epsilon, query);
    norm_and_rotate(args.cell_rope, query, args.rank, nullptr, 0, index);
  }
}

int last_split(const LatentAttentionArgs& args, const Row& row) {
  return last_number(args, row) / LATENT_SPLIT;
}

INLINE Floats splat_half(u16 half) {
  const Halves halves = Halves{} + half;
  return load_halves(&halves);
}

// sums[i][v] += the sum over k < count of factor(i, k) * vector v of line(k).
template <int Vectors, class Factor, class Line>
INLINE void add_products(Floats (&sums)[PRODUCT_ROWS][Vectors], int count, Factor factor, Line line) {
  for (int k = 0; k < count; k++) {
    Floats vectors[Vectors];
    unrolled<Vectors>([&](auto v) { vectors[v] = load<Floats>(line(k) + v * LANES); });
    unrolled<PRODUCT_ROWS>([&](auto i) {
      const Floats own = splat<Floats>(factor(i, k));
      unrolled<Vectors>([&](auto v) { sums[i][v] = fused(own, vectors[v], sums[i][v]); });
    });
  }
}

// Up to LATENT_QUERIES heads of one row.
class Heads {
 public:
  Heads(const LatentAttentionArgs& args, const Batch& batch, i64 first_query, int count)
      : args_(args),
        batch_(batch),
        index_(first_query / args.heads),
        count_(count),
        lanes_(divide_up(count, LANES) * LANES),
        width_(args.rank + args.rope.dims) {
    for (int head = 0; head < lanes_; head++) {
      const i64 query = first_query + std::min(head, count - 1);
      for (int i = 0; i < args.rank; i++) queries_[i * lanes_ + head] = args.queries[query * args.rank + i];
      for (int i = 0; i < args.rope.dims; i++)
        queries_[(args.rank + i) * lanes_ + head] = args.rotated_queries[query * args.rope.dims + i];
    }
  }

  void attend(int split) {
    std::fill_n(peaks_, lanes_, -INFINITY);
    std::fill_n(totals_, lanes_, 0.0f);
    std::fill_n(sums_[0], divide_up(count_, PRODUCT_ROWS) * PRODUCT_ROWS * MAX_PARTIAL, 0.0f);
    const int end = std::min((split + 1) * LATENT_SPLIT, last_number(args_, batch_.row[index_]) + 1);
    for (int first = split * LATENT_SPLIT; first < end; first += LATENT_STEP) {
      const int cells = std::min(LATENT_STEP, end - first);
      widen(first, cells);
      score<3>(0, cells);
      weigh(cells);
      add_values(cells);
    }
    for (int head = 0; head < count_; head++) {
      sums_[head][args_.rank] = peaks_[head];
      sums_[head][args_.rank + 1] = totals_[head];
    }
  }

  const float* partial(int head) const { return sums_[head]; }

 private:
  // Repeats the last cell up to a multiple of PRODUCT_ROWS.
  void widen(int first, int cells) {
    for (int i = 0; i < divide_up(cells, PRODUCT_ROWS) * PRODUCT_ROWS; i++) {
      const int number = first + std::min(i, cells - 1);
      if (args_.window) {
        widen_cell(windowed_cell(args_, batch_, index_, number), 0, cells_[i]);
      } else {
        const auto [block, cell] = paged_cell(args_, index_, batch_.row[index_].slot, number);
        widen_cell(block, cell, cells_[i]);
      }
    }
  }

  template <int Cells>
  INLINE void widen_cell(HeadCells<Cells> block, int cell, float* out) const {
    for (int start = 0; start < width_; start += 32) {
      const Floats scale = args_.int8 ? splat_half(block.scales(start)[cell]) : Floats{};
      for (int at = start; at < start + 32; at += LANES) {
        const int index = cell * width_ + at;
        store(out + at,
              args_.int8 ? load_codes(block.codes() + index) * scale : load_halves(block.halves() + index));
      }
    }
  }

  // From head `lane` on, as many vectors at a time as the registers hold.
  template <int Vectors>
  void score(int lane, int cells) {
    for (; lane + Vectors * LANES <= lanes_; lane += Vectors * LANES) {
      for (int first = 0; first < cells; first += PRODUCT_ROWS) {
        Floats sums[PRODUCT_ROWS][Vectors] = {};
        add_products(
            sums, width_, [&](int i, int k) { return cells_[first + i][k]; },
            [&](int k) { return queries_ + k * lanes_ + lane; });
        unrolled<PRODUCT_ROWS * Vectors>([&](auto i) {
          store(weights_[first + i / Vectors] + lane + i % Vectors * LANES,
                sums[i / Vectors][i % Vectors] * args_.scale);
        });
      }
    }
    if constexpr (Vectors > 1) score<Vectors - 1>(lane, cells);
  }

  // Turns the scores into weights, relative to the largest score so far.
  void weigh(int cells) {
    for (int lane = 0; lane < lanes_; lane += LANES) {
      const Floats before = load<Floats>(peaks_ + lane);
      Floats peak = before;
      for (int cell = 0; cell < cells; cell++) {
        const Floats score = load<Floats>(weights_[cell] + lane);
        peak = score > peak ? score : peak;
      }
      const Floats keep = exponential(before - peak);
      Floats total = load<Floats>(totals_ + lane) * keep;
      for (int cell = 0; cell < cells; cell++) {
        const Floats weight = exponential(load<Floats>(weights_[cell] + lane) - peak);
        store(weights_[cell] + lane, weight);
        total += weight;
      }
      store(peaks_ + lane, peak);
      store(keeps_ + lane, keep);
      store(totals_ + lane, total);
    }
  }

  void add_values(int cells) {
    for (int at = 0; at < args_.rank; at += 2 * LANES) {
      for (int head = 0; head < count_; head += PRODUCT_ROWS) {
        Floats sums[PRODUCT_ROWS][2];
        const auto place = [&](int i) { return sums_[head + i / 2] + at + i % 2 * LANES; };
        unrolled<2 * PRODUCT_ROWS>(
            [&](auto i) { sums[i / 2][i % 2] = load<Floats>(place(i)) * keeps_[head + i / 2]; });
        add_products(
            sums, cells, [&](int i, int k) { return weights_[k][head + i]; },
            [&](int k) { return cells_[k] + at; });
        unrolled<2 * PRODUCT_ROWS>([&](auto i) { store(place(i), sums[i / 2][i % 2]); });
      }
    }
  }

  const LatentAttentionArgs& args_;
  const Batch& batch_;
  const int index_, count_, lanes_, width_;
  alignas(64) float queries_[MAX_WIDTH * LATENT_QUERIES];  // [width][lanes]
  alignas(64) float cells_[LATENT_STEP][MAX_WIDTH];
  alignas(64) float weights_[LATENT_STEP][LATENT_QUERIES];
  alignas(64) float peaks_[LATENT_QUERIES], totals_[LATENT_QUERIES], keeps_[LATENT_QUERIES];
  alignas(64) float sums_[LATENT_QUERIES][MAX_PARTIAL];
};

void finish(const LatentAttentionArgs& args, float* total, i64 query) {
  if (args.sinks) fold_sink(total, args.sinks[query % args.heads], args.rank);
  store_normalized(total, args.rank, args.values + query * args.rank, args.blocks + query * (args.rank / 32));
  if (!args.window) return;
  const Rope& rope = args.cell_rope;
  const i64 start = query * args.rank + rope.first;
  const float* cosines = rope.angles + query / args.heads * rope.dims;
  float* values = args.values + start;
  for (int pair = 0; pair < rope.dims / 2; pair++) {
    const float x = values[2 * pair], y = values[2 * pair + 1], sine = cosines[rope.dims / 2 + pair];
    values[2 * pair] = x * cosines[pair] + y * sine;
    values[2 * pair + 1] = y * cosines[pair] - x * sine;
  }
  quantize(values, rope.dims, args.blocks + start / 32);
}

void attend_whole_rows(Machine& machine, const LatentAttentionArgs& args) {
  const Batch& batch = *machine.batch;
  const int tiles = divide_up(args.heads, LATENT_QUERIES);
  machine.pool.run(batch.rows * tiles, [&](int task, int) {
    const int index = batch.rows - 1 - task / tiles,
              first = task % tiles * LATENT_QUERIES;  // the longest first
    const int count = std::min(LATENT_QUERIES, args.heads - first);
    const i64 first_query = i64(index) * args.heads + first;
    Heads heads(args, batch, first_query, count);
    float totals[LATENT_QUERIES][MAX_PARTIAL];
    for (int split = 0; split <= last_split(args, batch.row[index]); split++) {
      heads.attend(split);
      for (int head = 0; head < count; head++) {
        if (split == 0) std::copy_n(heads.partial(head), args.rank + PARTIAL_TAIL, totals[head]);
        if (split > 0) fold_partial(totals[head], heads.partial(head), args.rank);
      }
    }
    for (int head = 0; head < count; head++) finish(args, totals[head], first_query + head);
  });
}

// For small batches. While there are fewer splits than threads, the heads are shared out too.
void attend_by_splits(Machine& machine, const LatentAttentionArgs& args) {
  const Batch& batch = *machine.batch;
  int splits = 0;
  for (int index = 0; index < batch.rows; index++)
    splits = std::max(splits, last_split(args, batch.row[index]) + 1);
  const int tile = batch.rows * splits < machine.pool.threads() ? LANES : LATENT_QUERIES;
  const int tiles = divide_up(args.heads, tile), size = args.rank + PARTIAL_TAIL;
  const i64 split_floats = batch.rows * args.heads * size;
  machine.pool.run(splits * batch.rows * tiles, [&](int task, int) {
    const int first = task % tiles * tile, index = task / tiles % batch.rows,
              split = task / tiles / batch.rows;
    if (split > last_split(args, batch.row[index])) return;
    const int count = std::min(tile, args.heads - first), first_query = index * args.heads + first;
    Heads heads(args, batch, first_query, count);
    heads.attend(split);
    for (int head = 0; head < count; head++)
      std::copy_n(heads.partial(head), size,
                  args.partials + split * split_floats + (first_query + head) * size);
  });
  machine.each_row(batch.rows * args.heads, [&](int query) {
    float* total = args.partials + query * size;
    for (int split = 1; split <= last_split(args, batch.row[query / args.heads]); split++)
      fold_partial(total, total + split * split_floats, args.rank);
    finish(args, total, query);
  });
}

void latent_attention(Machine& machine, const LatentAttentionArgs& args) {
  const Batch& batch = *machine.batch;
  if (args.latents) machine.each_row(batch.rows, [&](int index) { prepare(args, batch.row[index], index); });
  if (args.window) machine.each_row(batch.rows, [&](int index) { prepare_windowed(args, index); });
  (batch.rows <= SMALL_BATCH_ROWS ? attend_by_splits : attend_whole_rows)(machine, args);
}

}  // namespace

EXPORT void record_latent_attention(Machine* machine, const LatentAttentionArgs* args) {
  machine->record(latent_attention, *args);
}
