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

// A vector of channels of the group that row `index` ends.
Floats pool_channels(const CompressArgs& args, const Batch& batch, int index, int channel) {
  const int last = batch.row[index].position, first = args.first_position(last);
  const auto input = [&](const void* row, int position) {
    return load<Floats>(static_cast<const float*>(row) + args.column(last, position) + channel);
  };
  const auto logit = [&](int position) {
    return input(args.gates.at(batch, index, position), position) + input(args.bias_of(position), position);
  };
  Floats peak = logit(first), sum = {}, total = {};
  for (int position = first + 1; position <= last; position++) {
    const Floats next = logit(position);
    peak = next > peak ? next : peak;
  }
  for (int position = first; position <= last; position++) {
    const Floats weight = exponential(logit(position) - peak);
    sum += weight * input(args.values.at(batch, index, position), position);
    total += weight;
  }
  return sum / total;
}

void compress(Machine& machine, const CompressArgs& args) {
  const Batch& batch = *machine.batch;
  machine.each_row(batch.rows, [&](int index) {
    if ((batch.row[index].position + 1) % args.ratio) return;
    for (int channel = 0; channel < args.dim; channel += LANES)
      store(args.pooled + i64(index) * args.dim + channel, pool_channels(args, batch, index, channel));
  });
}

}  // namespace

EXPORT void record_save_recent(Machine* machine, const SaveRecentArgs* args) {
  machine->record(save_recent, *args);
}
EXPORT void record_compress(Machine* machine, const CompressArgs* args) { machine->record(compress, *args); }
