// What the primary's host thread does at either end of a step.
#include "kernels/offload/exchange.h"

#include <cstring>

EXPORT void exchange_start_step(const Exchange* exchange, u32 step, int advance, i64 cache_begin,
                                i64 cache_end, const Waves* waves, int first_layer, int end_layer) {
  exchange->header->first_layer = first_layer;
  exchange->header->end_layer = end_layer;
  exchange->header->cache_begin = cache_begin;
  exchange->header->cache_end = cache_end;
  exchange->header->waves = *waves;
  exchange->header->advance = advance;
  ring(exchange->header->started, step);
  nudge(exchange->hub->planner_news);
}

// Waits until the planner has read every mailbox, as the next step overwrites them. False on a fault.
EXPORT bool exchange_drain(const Exchange* exchange, u32 step) {
  return exchange->await(exchange->header->drained, step, PLANNER_SILENT);
}

// Records what the host thread has just finished.
EXPORT void exchange_record(const Exchange* exchange, int activity, u32 step, int layer, i64 start_ns,
                            i64 amount) {
  exchange->record(STEP_LANE, {Activity(activity), short(layer), step, 0, start_ns, now_ns(), amount});
}

// Counts the last step's lookups. by_row: [rows][TIERS], overwritten. by_expert: [layers][experts][TIERS],
// added to. trace: [the step's layers][rows * top_k] or null.
EXPORT void exchange_tally(const Exchange* exchange, int rows, i64* by_row, i64* by_expert, short* trace) {
  const int top_k = exchange->top_k;
  std::memset(by_row, 0, rows * TIERS * sizeof(i64));
  const int first = exchange->header->first_layer;
  const int end = exchange->header->end_layer;
  for (int layer = first; layer < end; layer++) {  // other cores wrote these lines
    __builtin_prefetch(exchange->mailbox(layer).ids);
    for (int expert = 0; expert < exchange->experts; expert += 64) {
      __builtin_prefetch(exchange->tiers + layer * exchange->experts + expert);
    }
  }
  for (int layer = first; layer < end; layer++) {
    const short* ids = exchange->mailbox(layer).ids;
    if (trace) std::memcpy(trace + (layer - first) * rows * top_k, ids, rows * top_k * sizeof(short));
    for (int row = 0; row < rows; row++) {
      for (int rank = 0; rank < top_k; rank++) {
        const int key = layer * exchange->experts + ids[row * top_k + rank];
        by_row[row * TIERS + exchange->tiers[key]]++;
        by_expert[key * TIERS + exchange->tiers[key]]++;
      }
    }
  }
}
