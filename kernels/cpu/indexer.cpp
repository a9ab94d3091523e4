// Chooses the blocks that sparse attention reads. A page's keys are [dim][PAGE_BLOCKS], so a lane is a block.
#include "kernels/ops/indexer.h"

#include <numeric>

#include "kernels/cpu/rope.h"

namespace {

u16* keys_of(const IndexArgs& args, const Row& row, int page) {
  return reinterpret_cast<u16*>(args.keys +
                                args.page_table[row.slot * args.slot_pages + page] * args.index_stride);
}

int complete_blocks(const Row& row) { return (row.position + 1) / BLOCK; }

void prepare(const IndexArgs& args, const Row& row, i64 index) {
  for (int head = 0; head < args.heads; head++) {
    float* query = args.queries + (index * args.heads + head) * args.dim;
    norm_and_rotate(args.rope, query, args.dim, args.query_gain, args.epsilon, index);
  }
  if (row.position % BLOCK != BLOCK - 1) return;
  float key[MAX_HEAD_DIM];
  std::copy_n(args.pooled + index * args.dim, args.dim, key);
  norm_and_rotate(args.key_rope, key, args.dim, args.key_gain, args.epsilon, index);
  u16* keys = keys_of(args, row, row.position / PAGE) + row.position % PAGE / BLOCK;
  for (int i = 0; i < args.dim; i++) keys[i * PAGE_BLOCKS] = to_half(key[i]);
}

void score_page(const IndexArgs& args, i64 row, const u16* keys, float* scores) {
  const float* queries = args.queries + row * args.heads * args.dim;
  constexpr int together = 4;  // heads
  for (int block = 0; block < PAGE_BLOCKS; block += LANES) {
    Floats total = {};
    for (int first = 0; first < args.heads; first += together) {
      Floats dots[together] = {};
      for (int i = 0; i < args.dim; i++) {
        const Floats key = load_halves(keys + i * PAGE_BLOCKS + block);
        unrolled<together>([&](int j) {
          dots[j] =
              fused(key, splat<Floats>(queries[std::min(first + j, args.heads - 1) * args.dim + i]), dots[j]);
        });
      }
      for (int j = 0; j < std::min(together, args.heads - first); j++)
        total += (dots[j] > 0 ? dots[j] : Floats{}) *
                 (args.weights ? args.weights[row * args.heads + first + j] : 1.0f);
    }
    store(scores + block, total == total ? total : Floats{});  // NaN would have no place in the order
  }
}

void choose(const IndexArgs& args, const Row& row, const float* scores, int* chosen) {
  const int blocks = complete_blocks(row), count = std::min(blocks, args.budget);
  std::vector<int> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  if (blocks > args.budget) {
    const auto better = [&](int a, int b) {
      return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
    };
    std::nth_element(order.begin(), order.begin() + count, order.end(), better);
    std::sort(order.begin(), order.begin() + count);
  }
  for (int i = 0; i < list_length(args.budget); i++) {
    const int block = i < count ? order[i] : row.position / BLOCK;
    chosen[i] =
        args.page_table[row.slot * args.slot_pages + block / PAGE_BLOCKS] * PAGE_BLOCKS + block % PAGE_BLOCKS;
  }
}

void choose_blocks(Machine& machine, const IndexArgs& args) {
  constexpr int task_pages = 16;
  const Batch& batch = *machine.batch;
  machine.each_row(batch.rows, [&](int i) { prepare(args, batch.row[i], i); });
  const auto scores_of = [&](int i) { return args.scores + i64(i) * args.slot_pages * PAGE_BLOCKS; };
  for (int first = 0; first < batch.rows; first += INDEX_ROWS) {
    const int rows = std::min(INDEX_ROWS, batch.rows - first);
    const Row* row = batch.row + first;
    const auto pages_of = [&](int i) {
      return complete_blocks(row[i]) > args.budget ? divide_up(complete_blocks(row[i]), PAGE_BLOCKS) : 0;
    };
    int most_pages = 0;
    for (int i = 0; i < rows; i++) most_pages = std::max(most_pages, pages_of(i));
    machine.pool.run(rows * divide_up(most_pages, task_pages), [&](int task, int) {
      const int i = task % rows, start = task / rows * task_pages;
      for (int page = start; page < std::min(pages_of(i), start + task_pages); page++) {
        score_page(args, first + i, keys_of(args, row[i], page), scores_of(i) + page * PAGE_BLOCKS);
      }
    });
    machine.each_row(rows, [&](int i) {
      choose(args, row[i], scores_of(i), args.chosen + i64(first + i) * list_length(args.budget));
    });
  }
}

void layer_norm(Machine& machine, const LayerNormArgs& args) {
  machine.each_row(machine.batch->rows, [&](i64 row) {
    const float* x = args.x + row * args.dim;
    float* out = args.out + row * args.dim;
    const float mean =
        sum_of(args.dim, [&](int i, Floats sum) { return sum + load<Floats>(x + i); }) / args.dim;
    for (int i = 0; i < args.dim; i++) out[i] = x[i] - mean;
    rms_normalize(out, args.gain, args.dim, args.epsilon, out);
    for (int i = 0; i < args.dim; i++) out[i] += args.bias[i];
  });
}

}  // namespace

EXPORT void record_layer_norm(Machine* machine, const LayerNormArgs* args) {
  machine->record(layer_norm, *args);
}
EXPORT void record_index(Machine* machine, const IndexArgs* args) { machine->record(choose_blocks, *args); }
