// The ops of ops/compressed_attention.h.
#include "kernels/ops/compressed_attention.h"

#include "kernels/cpu/rope.h"

namespace {

void write_halves(const PrepareCellsArgs& args, const Rope& rope, const float* rows, const float* gain,
                  i64 index, u16* target) {
  float cell[MAX_LATENT_RANK];
  std::copy_n(rows + index * args.dim, args.dim, cell);
  norm_and_rotate(rope, cell, args.dim, gain, args.epsilon, index);
  std::transform(cell, cell + args.dim, target, [](float value) { return to_half(value); });
}

void prepare_cells(Machine& machine, const PrepareCellsArgs& args) {
  machine.each_row(machine.batch->rows, [&](i64 index) {
    write_halves(args, args.rope, args.cells, args.cell_gain, index, args.halves + index * args.dim);
    const Row& row = machine.batch->row[index];
    if (args.ends_group(row)) {
      write_halves(args, args.group_rope, args.pooled, args.pooled_gain, index, args.target(row));
    } else if (u16* unused = args.target(row)) {
      std::fill_n(unused, args.dim, 0);
    }
  });
}

}  // namespace

EXPORT void record_prepare_cells(Machine* machine, const PrepareCellsArgs* args) {
  machine->record(prepare_cells, *args);
}
