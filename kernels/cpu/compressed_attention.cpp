// The ops of ops/compressed_attention.h.
#include "kernels/ops/compressed_attention.h"

#include "kernels/cpu/kv_cells.h"
#include "kernels/cpu/rope.h"

namespace {

void write_row(const PrepareCellsArgs& args, const Rope& rope, const float* rows, const float* gain,
               i64 index, u8* target) {
  float cell[MAX_LATENT_RANK];
  std::copy_n(rows + index * args.dim, args.dim, cell);
  norm_and_rotate(rope, cell, args.dim, gain, args.epsilon, index);
  std::fill_n(target, args.recent.row_bytes, 0);
  write_cell<1>({target, args.dim}, args.int8, 0, 0, 1, cell);
}

void prepare_cells(Machine& machine, const PrepareCellsArgs& args) {
  machine.each_row(machine.batch->rows, [&](i64 index) {
    write_row(args, args.rope, args.cells, args.cell_gain, index, args.window_cell(index));
    const Row& row = machine.batch->row[index];
    if (args.ends_group(row)) {
      write_row(args, args.group_rope, args.pooled, args.pooled_gain, index, args.target(row));
    } else if (u8* unused = args.target(row)) {
      std::fill_n(unused, args.recent.row_bytes, 0);
    }
  });
}

}  // namespace

EXPORT void record_prepare_cells(Machine* machine, const PrepareCellsArgs* args) {
  machine->record(prepare_cells, *args);
}
