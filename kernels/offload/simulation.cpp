#include "kernels/offload/simulation.h"

#include <memory>

#include "kernels/offload/planner.h"

EXPORT void simulate_step_start(Planner* planner, int rows, int advance, i64 cache_begin, i64 cache_end,
                                const Waves* waves) {
  planner->begin_step(rows, advance, cache_begin, cache_end, 0, *waves);
}

// Plans and settles one layer of that step.
EXPORT int simulate_layer(Planner* planner, int layer, const short* ids, const Mailbox* mailbox,
                          i64 warmed_bytes, Plan* plan, int* entries, Hint* hint) {
  planner->set_warmed_bytes(warmed_bytes);
  const int lacking =
      planner->plan(layer, ids, mailbox->rows * planner->tables().top_k, *mailbox, *plan, entries);
  if (lacking < 0) return lacking;
  planner->look_ahead(*mailbox, *plan);
  planner->write_hint(*hint);
  u8 tiers[MAX_EXPERTS];
  Counters counters = {};
  planner->settle(*plan, entries, tiers, counters);
  planner->helpers().order_fills(0, layer);
  return lacking;
}

// ids: [step][layer][rows[step] * top_k]. There are no predictions, and the helpers' fills take no time.
EXPORT void simulate_steps(Planner* planner, const short* ids, const int* rows, const int* advance, int steps,
                           int layers, Replay* totals) {
  const CacheTables& tables = planner->tables();
  const auto plan = std::make_unique<Plan>();
  const auto mailbox = std::make_unique<Mailbox>();
  mailbox->waits = true;
  Counters counters = {};
  std::vector<int> entries;
  for (int step = 0; step < steps; step++) {
    const int count = rows[step] * tables.top_k;
    entries.resize(count);
    planner->begin_step(rows[step], advance[step], 0, LLONG_MAX);
    for (int layer = 0; layer < layers; layer++, ids += count) {
      planner->forget_prefetches();
      const i64 start = now_ns();
      if (planner->plan(layer, ids, count, *mailbox, *plan, entries.data()) < 0) continue;
      planner->look_ahead(*mailbox, *plan);
      const i64 planned = now_ns();
      planner->settle(*plan, entries.data(), nullptr, counters);
      planner->helpers().order_fills(step, layer);
      for (int helper = 0; helper < tables.helpers; helper++)
        ring(tables.helper_queues[helper].filled, peek(tables.helper_queues[helper].ordered));
      totals->plan_ns += planned - start;
      totals->settle_ns += now_ns() - planned;
      totals->fetches += plan->fetches + plan->prefetches;
      for (int index = 0; index < plan->groups; index++) {
        totals->lookups[plan->group[index].tier] += plan->group[index].count;
      }
    }
  }
}
