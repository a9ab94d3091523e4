// What a helper does with its helper_queue, on either back end.
// Python reads this header.
#pragma once

#include <utility>

#include "kernels/offload/exchange.h"

// Addresses as the helper's device sees them.
struct HelperMemory {
  const ExpertLayer* layers;  // on the host
  const u8* arena;            // likewise
  u8* cache;
  const u8* operands;  // the exchange's
  float* results;      // likewise
  u8* primary_cache;   // a peer's way into the primary's memory, or null
  int helper_queue;

  const u8* operands_of(const HelperQueue& helper_queue) const {
    return primary_cache ? primary_cache + helper_queue.operand_at : operands;
  }
  float* results_of(const HelperQueue& helper_queue) const {
    return primary_cache ? reinterpret_cast<float*>(primary_cache + helper_queue.products_at) : results;
  }
};

// A span of the rows that are on the helper_queue.
inline Span span_of(const Exchange& exchange, const HelperQueue& helper_queue, Activity activity,
                    i64 ready_ns, i64 start_ns, i64 end_ns, i64 bytes = 0) {
  return {activity, short(helper_queue.layer), peek(exchange.header->started), ready_ns, start_ns, end_ns,
          bytes};
}

// Serves the helper_queue for about idle_ns, and returns whether it was still busy. Rows come first: fills
// start only while the primary is not waiting for any.
template <class Helper>
bool serve_helper_queue(Helper& helper, const Exchange& exchange, HelperQueue& helper_queue, i64 spin_ns,
                        i64 idle_ns) {
  constexpr i64 fill_check_ns = 20'000;
  u32 started = peek(helper_queue.filled);
  Span filling = {};  // of the fills under way
  const auto has_rows = [&](u32) { return peek(helper_queue.assigned) != peek(helper_queue.computed); };
  const auto has_news = [&](u32) { return has_rows(0) || peek(helper_queue.ordered) != started; };
  for (const i64 begin = now_ns();; spin_ns = exchange.spin_ns) {
    const bool is_filling = started != peek(helper_queue.filled), is_late = now_ns() - begin > idle_ns;
    if (is_late && !is_filling) return true;
    if (is_filling) {
      if (helper.has_failed() || exchange.failed()) return false;
      wait_until(helper_queue.news, {spin_ns, fill_check_ns, fill_check_ns}, has_rows);
    } else if (!wait_until(helper_queue.news, {spin_ns, idle_ns, idle_ns}, has_news)) {
      return false;
    }

    if (has_rows(0)) {
      const i64 start = now_ns();
      if (!helper.compute(exchange, helper_queue)) return false;
      for (int index = 0; index < helper_queue.tasks; index++)
        helper_queue.lookups += helper_queue.task[index].count;
      helper_queue.busy_ns += now_ns() - start;
      ring(helper_queue.computed, peek(helper_queue.assigned));
    }
    for (; !is_filling && started != peek(helper_queue.ordered) && !has_rows(0); started++) {
      const Fill& fill = helper_queue.fill[started % HelperQueue::MOST_FILLS];
      if (exchange.recording && !filling.amount) {
        const i64 start = now_ns();
        filling = {FILLING, short(fill.layer), fill.step, fill.due_ns < start ? fill.due_ns : 0, start};
      }
      helper.start_fill(fill);
      filling.amount += fill.bytes;
      helper_queue.fill_bytes += fill.bytes;
    }
    if (started != peek(helper_queue.filled) && helper.fills_are_over()) {
      filling.end_ns = exchange.span_clock();
      exchange.record(HELPER_LANE + (&helper_queue - exchange.helper_queues), std::exchange(filling, {}));
      ring(helper_queue.filled, started);
    }
  }
}
