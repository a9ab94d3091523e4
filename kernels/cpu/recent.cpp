// The ops of ops/recent.h.
#include "kernels/ops/recent.h"

#include <span>

#include "kernels/cpu/machine.h"

namespace {

void save_recent(Machine& machine, const SaveRecentArgs& args) {
  const Batch& batch = *machine.batch;
  machine.each_row(batch.rows, [&](int index) {
    for (const RecentRows& part : std::span(args.part, args.parts)) {
      if (!part.is_kept(batch, index)) continue;
      const Row& row = batch.row[index];
      std::memcpy(part.in_ring(row.slot, row.position), part.rows + i64(index) * part.row_bytes,
                  part.row_bytes);
    }
  });
}

void compress(Machine& machine, const CompressArgs& args) {
  const Batch& batch = *machine.batch;
  machine.each_row(batch.rows, [&](int index) {
    if ((batch.row[index].position + 1) % args.ratio) return;
    for (int channel = 0; channel < args.dim; channel += LANES) {
      const Floats pooled = pool_channels<Floats>(
          args, batch, index, channel, [](const float* at) { return load<Floats>(at); },
          [](Floats x) { return exponential(x); });
      store(args.pooled + i64(index) * args.dim + channel, pooled);
    }
  });
}

}  // namespace

EXPORT void record_save_recent(Machine* machine, const SaveRecentArgs* args) {
  machine->record(save_recent, *args);
}
EXPORT void record_compress(Machine* machine, const CompressArgs* args) { machine->record(compress, *args); }
