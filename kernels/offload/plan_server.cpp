// The planner's loop: it reads each layer's mailbox, publishes a plan, and rings those who have work.
#include "kernels/offload/plan_server.h"

#include <span>

#include "kernels/offload/planner.h"

namespace {

constexpr i64 GPU_NAP_NS = 50'000;  // a GPU's store cannot wake a sleeper

bool is_busy(const PlannedStage& stage) { return stage.layer >= 0; }

bool has_news(const PlannedStage& stage) {
  const Exchange& exchange = *stage.exchange;
  const u32 step = peek(exchange.header->started);
  if (!is_busy(stage)) return step != peek(exchange.header->drained);
  return peek(exchange.mailbox(stage.layer).posted) == step || exchange.failed();
}

// A stage that posts nothing may itself be waiting for results.
Fault who_is_silent(const Exchange& exchange) {
  if (peek(exchange.header->assigned) != peek(exchange.header->computed)) return CPU_SILENT;
  for (int helper = 0; helper < exchange.helpers; helper++) {
    const HelperQueue& queue = exchange.helper_queues[helper];
    if (peek(queue.assigned) != peek(queue.computed)) return Fault(HELPER_SILENT + helper);
  }
  return PRIMARY_SILENT;
}

void order_due_fills(const PlannedStage& stage) {
  HelperCaches& helpers = stage.planner->helpers();
  if (helpers.has_waiting_fills())
    helpers.order_fills(peek(stage.exchange->header->started), stage.layer - 1, now_ns());
}

void ring_helper(const Exchange& exchange, int helper, u32 stamp) {
  HelperQueue& queue = exchange.helper_queues[helper];
  queue.assigned_ns = exchange.span_clock();
  ring(queue.assigned, stamp);
  nudge(queue.news);
}

// Gives the layer's experts their tiers. False on a fault.
bool plan_tiers(Planner& planner, const Exchange& exchange, int layer) {
  ExchangeHeader& header = *exchange.header;
  const Mailbox& mailbox = exchange.mailbox(layer);
  if (layer == header.first_layer) {
    planner.begin_step(mailbox.rows, header.advance, header.cache_begin, header.cache_end, layer,
                       header.waves);
  }
  const u64 warmed = __atomic_load_n(&header.warmed, __ATOMIC_RELAXED);
  planner.set_warmed_bytes(warmed >> 32 == header.hint.number ? u32(warmed) : 0);
  const int lacking =
      planner.plan(layer, mailbox.ids, mailbox.rows * exchange.top_k, mailbox, header.plan, exchange.entries);
  if (lacking != mailbox.misses) {
    exchange.fail(lacking < 0 ? BAD_EXPERT_ID : CACHES_DIFFER);
    return false;
  }
  return true;
}

bool serve_layer(Planner& planner, const Exchange& exchange, u32 step, int layer) {
  const i64 start = now_ns();
  if (!plan_tiers(planner, exchange, layer)) return false;
  ExchangeHeader& header = *exchange.header;
  const Mailbox& mailbox = exchange.mailbox(layer);
  Plan& plan = header.plan;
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
  planner.look_ahead(mailbox, plan);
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

  planner.write_hint(header.hint);
  exchange.record(PLANNER_LANE, {PLANNING, short(layer), step, mailbox.posted_ns, start, end});
  planner.settle(plan, exchange.entries, exchange.tiers + layer * exchange.experts, header.counters);
  if (!orders_rows) schedule();  // nobody waits for this one
  return true;
}

}  // namespace

// Exchange::plan_layer, for a primary without a device. Its lookups all count as the primary's own.
EXPORT bool planner_plan_layer(Planner* planner, const Exchange* exchange, int layer) {
  const i64 start = now_ns();
  if (!plan_tiers(*planner, *exchange, layer)) return false;
  ExchangeHeader& header = *exchange->header;
  planner->look_ahead(exchange->mailbox(layer), header.plan);
  planner->settle(header.plan, exchange->entries, nullptr, header.counters);
  header.counters.plan_ns += now_ns() - start;
  return true;
}

// Plans the layers that the stages post, until one of them has finished a step. Returns false if none starts
// within idle_ns, or on a fault.
EXPORT bool planner_serve(PlannedStage* first, int count, i64 spin_ns, i64 idle_ns) {
  const std::span stages(first, count);
  auto stage = stages.end();
  const auto any_news = [&](u32) {
    std::ranges::for_each(stages, order_due_fills);
    const auto works = [](const PlannedStage& each) {
      return each.planner->store().continue_idle_copy() || (each.guest && each.work_as_guest(each.guest));
    };
    while ((stage = std::ranges::find_if(stages, has_news)) == stages.end() &&
           std::ranges::any_of(stages, works)) {
    }
    return stage != stages.end();
  };
  for (;;) {
    const auto busy = std::ranges::find_if(stages, is_busy);
    Patience patience = {spin_ns, idle_ns, idle_ns};
    if (busy != stages.end()) {
      patience = busy->exchange->patience();
      patience.nap_ns = GPU_NAP_NS;
    }
    if (!wait_until(first->exchange->hub->planner_news, patience, any_news)) {
      if (busy != stages.end()) busy->exchange->fail(who_is_silent(*busy->exchange));
      return false;
    }
    const Exchange& exchange = *stage->exchange;
    const u32 step = peek(exchange.header->started);
    if (!is_busy(*stage)) {
      stage->layer = exchange.header->first_layer;
    } else if (exchange.failed() || !serve_layer(*stage->planner, exchange, step, stage->layer++)) {
      return false;
    }
    if (stage->layer == exchange.header->end_layer) {
      stage->planner->helpers().order_fills(step, stage->layer - 1);  // there may be no further step
      stage->layer = -1;
      ring(exchange.header->drained, step);
      stage->planner->store().end_step();
      return true;
    }
  }
}
