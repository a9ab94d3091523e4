// Attention over paged K and V. Each page gives a partial result, and those are folded in ascending
// order, so a row's bits do not depend on the batch or on which thread took a page.
// In a page K is [head_dim][PAGE] and V is [PAGE][head_dim]: both products then run along the lanes.
#include <cmath>

#include "kernels/cpu/kv_cells.h"
#include "kernels/cpu/rope.h"

namespace {

constexpr int MAX_PARTIAL = MAX_HEAD_DIM + PARTIAL_TAIL;

using HeadCache = HeadCells<PAGE>;

struct PageCache {
  HeadCache keys, values;
};

PageCache cache_at(const AttentionArgs& args, u8* start) {
  return {{start, args.head_dim}, {start + HeadCache::bytes(args.head_dim, args.int8), args.head_dim}};
}

PageCache head_in(const AttentionArgs& args, u8* page, int kv_head) {
  return cache_at(args, page + kv_head * 2 * HeadCache::bytes(args.head_dim, args.int8));
}

PageCache page_of(const AttentionArgs& args, const Batch& batch, int index, int page, int kv_head) {
  return head_in(args, find_page(args, batch, index, batch.row[index], page), kv_head);
}

// The cells of a page that a row sees.
struct Visible {
  int first, end;
};

// Copies a block's cells in each of some lines of PAGE numbers.
template <class Number>
INLINE void copy_columns(const Number* source, Number* target, int lines) {
  for (int line = 0; line < lines; line++)
    std::memcpy(target + line * PAGE, source + line * PAGE, BLOCK * sizeof(Number));
}

// Puts the blocks of one page of a row's list side by side.
void assemble_page(const AttentionArgs& args, const int* blocks, int visible, int kv_head, PageCache page) {
  const int dim = args.head_dim;
  for (int to = 0; to < visible; to += BLOCK) {
    const PageCache source =
        head_in(args, args.cache + blocks[to / BLOCK] / PAGE_BLOCKS * args.page_stride, kv_head);
    const int from = blocks[to / BLOCK] % PAGE_BLOCKS * BLOCK;
    if (args.int8) {
      copy_columns(source.keys.codes() + from, page.keys.codes() + to, dim);
      copy_columns(source.keys.scales(0) + from, page.keys.scales(0) + to, dim / 32);
      copy_columns(source.values.scales(0) + from, page.values.scales(0) + to, dim / 32);
      std::copy_n(source.values.codes() + from * dim, BLOCK * dim, page.values.codes() + to * dim);
    } else {
      copy_columns(source.keys.halves() + from, page.keys.halves() + to, dim);
      std::copy_n(source.values.halves() + from * dim, BLOCK * dim, page.values.halves() + to * dim);
    }
  }
}

int first_page(const AttentionArgs& args, const Row& row) {
  return first_cell(row.position, args.window.size) / PAGE;
}

int last_page(const AttentionArgs& args, const Row& row) {
  return last_cell(row.position, args.budget) / PAGE;
}

void prepare(const AttentionArgs& args, const Batch& batch, i64 index, int kv_head) {
  const Row& row = batch.row[index];
  const int dim = args.head_dim, group = args.heads / args.kv_heads;
  for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
    float* query = args.queries + (index * args.heads + head) * dim;
    norm_and_rotate(args.rope, query, dim, args.query_gain, args.epsilon, index);
  }
  const i64 source = (index * args.kv_heads + kv_head) * dim;
  float key[MAX_HEAD_DIM];
  std::copy_n(args.keys + source, dim, key);
  norm_and_rotate(args.rope, key, dim, args.key_gain, args.epsilon, index);
  const float* values = args.new_values + source;
  float normed[MAX_HEAD_DIM];
  if (args.norm_values) {
    normalize_without_gain(values, dim, args.epsilon, normed);
    values = normed;
  }
  const PageCache page = page_of(args, batch, index, row.position / PAGE, kv_head);
  const int cell = row.position % PAGE;
  write_cell(page.keys, args.int8, cell, cell, PAGE, key);
  write_cell(page.values, args.int8, cell, cell * dim, 1, values);
}

struct Strided {
  float* start;
  int stride;
};

// out[query][0:32] = sum over i < count of factors[query][i] * matrix[i][0:32], where row(i, column) loads
// from that. Each i also asks for one line of `later`.
template <int Queries, class Rows>
INLINE void combine_rows(Strided factors, Rows row, int count, Strided out, const u8* later) {
  constexpr int vectors = 32 / LANES;
  Floats sums[Queries][vectors] = {};
  for (int i = 0; i < count; i++) {
    __builtin_prefetch(later + 64 * i);
#pragma GCC unroll 8
    for (int v = 0; v < vectors; v++) {
      const Floats values = row(i, v * LANES);
#pragma GCC unroll 8
      for (int query = 0; query < Queries; query++) {
        sums[query][v] =
            fused(splat<Floats>(factors.start[query * factors.stride + i]), values, sums[query][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int query = 0; query < Queries; query++) {
#pragma GCC unroll 8
    for (int v = 0; v < vectors; v++) store(out.start + query * out.stride + v * LANES, sums[query][v]);
  }
}

// Turns scores into weights, and writes the largest score and the sum.
void weigh(float* scores, Visible visible, float scale, float* statistics) {
  Floats largest = splat<Floats>(-INFINITY);
  for (int cell = 0; cell < PAGE; cell += LANES) {
    const Ints cells = lane_numbers() + cell;
    const Floats score = (cells >= visible.first) & (cells < visible.end)
                             ? load<Floats>(scores + cell) * scale
                             : splat<Floats>(-INFINITY);
    largest = score > largest ? score : largest;
    store(scores + cell, score);
  }
  const float peak = largest_lane(largest);
  statistics[0] = peak;
  statistics[1] = sum_of(PAGE, [&](int cell, Floats sum) {
    const Floats weights = exponential(load<Floats>(scores + cell) - peak);
    store(scores + cell, weights);
    return sum + weights;
  });
}

// Takes `count` query heads, as many at a time as the registers hold.
template <int Queries, bool Int8>
void attend_page(const AttentionArgs& args, float* queries, int count, PageCache page, PageCache next,
                 Visible visible, Strided out) {
  const int dim = args.head_dim;
  float value_scales[MAX_HEAD_DIM / 32 * PAGE];
  for (int i = 0; Int8 && count >= Queries && i < dim / 32 * PAGE; i += LANES) {
    store(value_scales + i, load_halves(page.values.scales(0) + i));
  }
  for (; count >= Queries; count -= Queries, queries += Queries * dim, out.start += Queries * out.stride) {
    float scores[Queries][PAGE];
    for (int first = 0; first < PAGE; first += 32) {
      const auto keys = [&](int i, int column) {
        const int cell = first + column;
        if (!Int8) return load_halves(page.keys.halves() + i * PAGE + cell);
        return load_codes(page.keys.codes() + i * PAGE + cell) * load_halves(page.keys.scales(i) + cell);
      };
      combine_rows<Queries>({queries, dim}, keys, first < visible.end && first + 32 > visible.first ? dim : 0,
                            {scores[0] + first, PAGE}, next.keys.start + 2 * first * dim);
    }
    for (int query = 0; query < Queries; query++) {
      weigh(scores[query], visible, args.scale, out.start + query * out.stride + dim);
    }
    for (int first = 0; first < dim; first += 32) {
      const auto values = [&](int i, int column) {
        const int cell = visible.first + i;
        if (!Int8) return load_halves(page.values.halves() + cell * dim + first + column);
        return load_codes(page.values.codes() + cell * dim + first + column) *
               value_scales[first / 32 * PAGE + cell];
      };
      combine_rows<Queries>({scores[0] + visible.first, PAGE}, values, visible.end - visible.first,
                            {out.start + first, out.stride}, next.values.start + 2 * first * PAGE);
    }
  }
  if constexpr (Queries > 1) attend_page<Queries / 2, Int8>(args, queries, count, page, next, visible, out);
}

void attend_page(const AttentionArgs& args, const Batch& batch, i64 index, int kv_head, int page,
                 Strided out) {
  const Row& row = batch.row[index];
  const int group = args.heads / args.kv_heads;
  float* queries = args.queries + (index * args.heads + kv_head * group) * args.head_dim;
  const Visible visible = {std::max(0, first_cell(row.position, args.window.size) - page * PAGE),
                           std::min(PAGE, last_cell(row.position, args.budget) + 1 - page * PAGE)};
  constexpr int most = LANES == 16 ? 8 : 2;
  const auto attend = args.int8 ? attend_page<most, true> : attend_page<most, false>;
  if (last_cell(row.position, args.budget) < row.position) {
    alignas(64) u8 bytes[4 * PAGE * MAX_HEAD_DIM];
    const PageCache cells = cache_at(args, bytes);
    assemble_page(args, args.chosen + index * list_length(args.budget) + page * PAGE_BLOCKS, visible.end,
                  kv_head, cells);
    return attend(args, queries, group, cells, cells, visible, out);
  }
  // What this thread most likely reads next.
  const bool is_last = page == row.position / PAGE;
  const PageCache next =
      page_of(args, batch, index, is_last ? first_page(args, row) : page + 1, kv_head + is_last);
  attend(args, queries, group, page_of(args, batch, index, page, kv_head), next, visible, out);
}

void finish(const AttentionArgs& args, float* total, i64 index, int head) {
  const int dim = args.head_dim;
  if (args.sinks) fold_sink(total, args.sinks[head], dim);
  const i64 start = (index * args.heads + head) * dim;
  store_normalized(total, dim, args.values + start, args.blocks + start / 32);
}

void attend_whole_row(const AttentionArgs& args, const Batch& batch, int index, int kv_head) {
  const int group = args.heads / args.kv_heads, size = args.head_dim + PARTIAL_TAIL;
  const int first = first_page(args, batch.row[index]);
  float totals[MAX_HEAD_GROUP * MAX_PARTIAL], partials[MAX_HEAD_GROUP * MAX_PARTIAL];
  attend_page(args, batch, index, kv_head, first, {totals, size});
  for (int page = first + 1; page <= last_page(args, batch.row[index]); page++) {
    attend_page(args, batch, index, kv_head, page, {partials, size});
    for (int head = 0; head < group; head++)
      fold_partial(totals + head * size, partials + head * size, args.head_dim);
  }
  for (int head = 0; head < group; head++) finish(args, totals + head * size, index, kv_head * group + head);
}

// For batches with fewer (row, KV head) pairs than threads.
void attend_by_pages(Machine& machine, const AttentionArgs& args) {
  const Batch& batch = *machine.batch;
  const int group = args.heads / args.kv_heads, size = args.head_dim + PARTIAL_TAIL;
  const i64 page_floats = batch.rows * args.heads * size;
  const auto pages_of = [&](int index) {
    return last_page(args, batch.row[index]) + 1 - first_page(args, batch.row[index]);
  };
  int pages = 0;
  for (int index = 0; index < batch.rows; index++) pages = std::max(pages, pages_of(index));
  machine.pool.run(batch.rows * args.kv_heads * pages, [&](int task, int) {
    const int page = task % pages, kv_head = task / pages % args.kv_heads,
              index = task / pages / args.kv_heads;
    if (page >= pages_of(index)) return;
    float* partials = args.partials + page * page_floats + (index * args.heads + kv_head * group) * size;
    attend_page(args, batch, index, kv_head, first_page(args, batch.row[index]) + page, {partials, size});
  });
  machine.each_row(batch.rows * args.heads, [&](int task) {
    float* total = args.partials + task * size;
    const int index = task / args.heads, count = pages_of(index);
    for (int page = 1; page < count; page++) {
      for (int i = 0; i < size; i += 16) __builtin_prefetch(total + (page + 2) * page_floats + i);
      fold_partial(total, total + page * page_floats, args.head_dim);
    }
    finish(args, total, index, task % args.heads);
  });
}

void save_overflow(Machine& machine, const AttentionArgs& args) {
  const Batch& batch = *machine.batch;
  machine.pool.run(divide_up(batch.rows, PAGE), [&](int task, int) {
    for (int index = task * PAGE; index < std::min(batch.rows, (task + 1) * PAGE); index++) {
      const Row& row = batch.row[index];
      if (const u8* page = page_to_save(args, batch, index))
        std::memcpy(ring_page(args, row.slot, row.position / PAGE), page, args.window.page_bytes);
    }
  });
}

void attention(Machine& machine, const AttentionArgs& args) {
  const Batch& batch = *machine.batch;
  const auto in_batches = [&](int task_rows, auto action) {
    const int batches = divide_up(batch.rows, task_rows);
    machine.pool.run(batches * args.kv_heads, [&](int task, int) {
      const int first = (batches - 1 - task % batches) * task_rows;  // the longest rows first
      for (int index = first; index < std::min(batch.rows, first + task_rows); index++) {
        action(args, batch, index, task / batches);
      }
    });
  };
  in_batches(PAGE, prepare);
  if (batch.rows <= SMALL_BATCH_ROWS && batch.rows * args.kv_heads < 4 * machine.pool.threads()) {
    attend_by_pages(machine, args);
  } else {
    in_batches(batch.rows <= PAGE ? 1 : 8, attend_whole_row);
  }
  if (args.window.size && batch.rows > PAGE) save_overflow(machine, args);
}

}  // namespace

EXPORT void record_attention(Machine* machine, const AttentionArgs* args) {
  machine->record(attention, *args);
}
