// The planner's native loop, and the same planner run over recorded routing.
#include "kernels/host/planner.h"

#include <bit>
#include <memory>

namespace {

constexpr i64 GPU_NAP_NS = 50'000;

bool serve_layer(Planner& planner, const Exchange& exchange, u32 step, int layer) {
  ExchangeHeader& header = *exchange.header;
  Mailbox& mailbox = exchange.mailbox(layer);
  if (!exchange.await(mailbox.posted, step, PRIMARY_SILENT, GPU_NAP_NS)) return false;

  const i64 start = now_ns();
  if (layer == header.first_layer) planner.begin_step(mailbox.rows, header.advance, header.loan_bytes, layer);
  Plan& plan = header.plan;
  const int lacking =
      planner.plan(layer, mailbox.ids, mailbox.rows * exchange.top_k, mailbox, plan, exchange.entries);
  if (lacking != mailbox.misses) {
    exchange.fail(lacking < 0 ? BAD_EXPERT_ID : CACHES_DIFFER);
    return false;
  }
  const u32 stamp = layer_stamp(step, exchange.layers, layer);
  if (plan.cpu_groups) ring(header.assigned, stamp);
  const Hint hint = planner.look_ahead(mailbox, plan);
  if (mailbox.waits) ring(header.planned, stamp);
  header.counters.plan_ns += now_ns() - start;

  if (hint.expert[0] >= 0) __atomic_store_n(&header.hint, std::bit_cast<u64>(hint), __ATOMIC_RELEASE);
  planner.settle(plan, exchange.entries, exchange.tiers + layer * exchange.experts, header.counters);
  return true;
}

}  // namespace

EXPORT Planner* planner_create(const CacheTables* tables, const Policy* policy) {
  return new Planner(*tables, policy);
}

EXPORT void planner_destroy(Planner* planner) { delete planner; }

// Serves the next step, if one starts within idle_ns. Returns whether it did.
EXPORT bool planner_serve(Planner* planner, const Exchange* exchange, i64 spin_ns, i64 idle_ns) {
  ExchangeHeader& header = *exchange->header;
  if (!wait_past(header.started, peek(header.drained), {spin_ns, idle_ns, idle_ns})) return false;
  const u32 step = peek(header.started);
  for (int layer = header.first_layer; layer < header.end_layer; layer++) {
    if (!serve_layer(*planner, *exchange, step, layer)) return false;
  }
  ring(header.drained, step);
  return true;
}

// Plans and settles one window of one layer, as a step of its own and with the link idle.
EXPORT int planner_plan(Planner* planner, int layer, const short* ids, int rows, const Guess* guess,
                        int guesses, int trunk_ns, i64 loan_bytes, Plan* plan, int* entries) {
  const auto mailbox = std::make_unique<Mailbox>();
  mailbox->guesses = guesses;
  mailbox->trunk_ns = trunk_ns;
  std::copy_n(guess, guesses, mailbox->guess);
  planner->begin_step(rows, 1, loan_bytes);
  const int lacking = planner->plan(layer, ids, rows * planner->tables().top_k, *mailbox, *plan, entries);
  if (lacking < 0) return lacking;
  planner->look_ahead(*mailbox, *plan);
  u8 tiers[MAX_EXPERTS];
  Counters counters = {};
  planner->settle(*plan, entries, tiers, counters);
  return lacking;
}

struct Replay {
  i64 lookups[TIERS];
  i64 fetches;
  i64 plan_ns;  // includes one reading of the clock per window
  i64 settle_ns;
};

// ids: [step][layer][rows[step] * top_k]. There are no guesses.
EXPORT void planner_replay(Planner* planner, const short* ids, const int* rows, const int* advance, int steps,
                           int layers, Replay* totals) {
  const auto plan = std::make_unique<Plan>();
  const auto mailbox = std::make_unique<Mailbox>();
  u8 tiers[MAX_EXPERTS];
  Counters counters = {};
  std::vector<int> entries;
  for (int step = 0; step < steps; step++) {
    const int count = rows[step] * planner->tables().top_k;
    entries.resize(count);
    planner->begin_step(rows[step], advance[step], 0);
    for (int layer = 0; layer < layers; layer++, ids += count) {
      planner->forget_copies();
      const i64 start = now_ns();
      if (planner->plan(layer, ids, count, *mailbox, *plan, entries.data()) < 0) continue;
      planner->look_ahead(*mailbox, *plan);
      const i64 planned = now_ns();
      planner->settle(*plan, entries.data(), tiers, counters);
      totals->plan_ns += planned - start;
      totals->settle_ns += now_ns() - planned;
      totals->fetches += plan->fetches + plan->later_fetches;
      for (int index = 0; index < plan->groups; index++) {
        totals->lookups[plan->group[index].tier] += plan->group[index].count;
      }
    }
  }
}
