// The planner's native loop, and the same planner run over recorded routing.
#include "kernels/offload/planner.h"

#include <bit>
#include <functional>
#include <memory>

namespace {

constexpr i64 GPU_NAP_NS = 50'000;

void ring_helper(const Exchange& exchange, int helper, u32 stamp) {
  HelperQueue& helper_queue = exchange.helper_queues[helper];
  helper_queue.assigned_ns = exchange.span_clock();
  ring(helper_queue.assigned, stamp);
  nudge(helper_queue.news);
}

bool serve_layer(Planner& planner, const Exchange& exchange, u32 step, int layer) {
  ExchangeHeader& header = *exchange.header;
  Mailbox& mailbox = exchange.mailbox(layer);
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
  const bool orders_rows = LayerTraffic::orders_rows(plan, mailbox.rows);
  const auto schedule = [&] {
    planner.traffic().schedule(exchange, plan, step, mailbox.rows, planner.policy().link_ns_per_byte);
  };
  if (plan.cpu_groups) {
    if (exchange.recording) header.assigned_ns = now_ns();
    ring(header.assigned, stamp);
    nudge(exchange.hub->cpu_news);
  }
  if (!orders_rows) each_endpoint(plan.helpers, [&](int helper) { ring_helper(exchange, helper, stamp); });
  const Hint hint = planner.look_ahead(mailbox, plan);
  if (orders_rows) {
    schedule();
    for (int left = plan.helpers; left;) {
      const int helper = planner.traffic().first_to_dispatch(left);
      ring_helper(exchange, helper, stamp);
      left ^= 1 << helper;
    }
  }
  if (mailbox.waits) ring(header.planned, stamp);
  const i64 end = now_ns();
  header.counters.plan_ns += end - start;

  if (hint.expert[0] >= 0) __atomic_store_n(&header.hint, std::bit_cast<u64>(hint), __ATOMIC_RELEASE);
  exchange.record(PLANNER_LANE, {PLANNING, short(layer), step, mailbox.posted_ns, start, end});
  planner.settle(plan, exchange.entries, exchange.tiers + layer * exchange.experts, header.counters);
  if (!orders_rows) schedule();  // nobody waits for this one
  return true;
}

// Without helpers to carry them out, fills are over as soon as they are ordered.
void finish_fills(const CacheTables& tables) {
  for (int helper = 0; helper < tables.helpers; helper++)
    ring(tables.helper_queues[helper].filled, peek(tables.helper_queues[helper].ordered));
}

}  // namespace

EXPORT Planner* planner_create(const CacheTables* tables, const Policy* policy) {
  return new Planner(*tables, policy);
}

EXPORT void planner_destroy(Planner* planner) { delete planner; }

// Plans the layers that the stages post, until one of them has finished a step. Returns false if none starts
// within idle_ns, or on a fault.
EXPORT bool planner_serve(Served* stages, int count, i64 spin_ns, i64 idle_ns) {
  Served *const begin = stages, *const end = begin + count;
  for (;;) {
    Served* const busy = std::find_if(begin, end, [](const Served& stage) { return stage.layer >= 0; });
    const Patience patience =
        busy == end ? Patience{spin_ns, idle_ns, idle_ns}
                    : Patience{busy->exchange->spin_ns, GPU_NAP_NS, busy->exchange->patience_ns};
    Served* stage;
    const auto any_news = [&](u32) {
      std::for_each(begin, end, std::mem_fn(&Served::order_due_fills));
      return (stage = std::find_if(begin, end, std::mem_fn(&Served::has_news))) != end;
    };
    if (!wait_until(begin->exchange->hub->planner_news, patience, any_news)) {
      if (busy != end) busy->exchange->fail(busy->who_is_silent());
      return false;
    }
    const Exchange& exchange = *stage->exchange;
    const u32 step = peek(exchange.header->started);
    if (stage->layer < 0) {
      stage->layer = exchange.header->first_layer;
    } else if (exchange.failed() || !serve_layer(*stage->planner, exchange, step, stage->layer++)) {
      return false;
    }
    if (stage->layer == exchange.header->end_layer) {
      stage->planner->helpers().order_fills(step, stage->layer - 1);  // there may be no further step
      stage->layer = -1;
      ring(exchange.header->drained, step);
      return true;
    }
  }
}

// Plans and settles one batch of one layer, as a step of its own and with the link idle.
EXPORT int planner_plan(Planner* planner, int layer, const short* ids, int rows, const Prediction* prediction,
                        int predictions, int trunk_ns, i64 loan_bytes, Plan* plan, int* entries) {
  const auto mailbox = std::make_unique<Mailbox>();
  mailbox->predictions = predictions;
  mailbox->trunk_ns = trunk_ns;
  std::copy_n(prediction, predictions, mailbox->prediction);
  planner->begin_step(rows, 1, loan_bytes);
  const int lacking = planner->plan(layer, ids, rows * planner->tables().top_k, *mailbox, *plan, entries);
  if (lacking < 0) return lacking;
  planner->look_ahead(*mailbox, *plan);
  u8 tiers[MAX_EXPERTS];
  Counters counters = {};
  planner->settle(*plan, entries, tiers, counters);
  planner->helpers().order_fills(0, layer);
  return lacking;
}

// ids: [step][layer][rows[step] * top_k]. There are no predictions.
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
      planner->helpers().order_fills(step, layer);
      finish_fills(planner->tables());
      totals->plan_ns += planned - start;
      totals->settle_ns += now_ns() - planned;
      totals->fetches += plan->fetches + plan->prefetches;
      for (int index = 0; index < plan->groups; index++) {
        totals->lookups[plan->group[index].tier] += plan->group[index].count;
      }
    }
  }
}
