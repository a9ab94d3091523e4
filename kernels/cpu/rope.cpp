// RoPE's angles for the rows of a batch.
#include "kernels/cpu/rope.h"

namespace {

void angles(Machine& machine, const AnglesArgs& args) {
  machine.each_row(machine.batch->rows, [&](int row) {
    const int position = machine.batch->row[row].position;
    for (int pair = 0; pair < args.pairs; pair++) write_angle(args, row, position, pair);
  });
}

}  // namespace

EXPORT void record_angles(Machine* machine, const AnglesArgs* args) { machine->record(angles, *args); }
