// What a helper does with its queue, on either back end.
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
  u8* primary_cache;   // a peer's mapping of it, or null
  int index;           // among its primary's helpers

  const u8* operands_of(const HelperQueue& queue) const {
    return primary_cache ? primary_cache + queue.operand_at : operands;
  }
  float* results_of(const HelperQueue& queue) const {
    return primary_cache ? reinterpret_cast<float*>(primary_cache + queue.products_at) : results;
  }
};

// A span of the timeline, for the layer that is in the queue.
inline Span span_of(const Exchange& exchange, const HelperQueue& queue, Activity activity, i64 ready_ns,
                    i64 start_ns, i64 end_ns, i64 bytes = 0) {
  return {activity, short(queue.layer), peek(exchange.header->started), ready_ns, start_ns, end_ns, bytes};
}

// Serves the queue for about idle_ns, and returns whether it was still busy. Rows come first: fills
// start only while the primary is not waiting for any.
template <class Helper>
bool serve_helper_queue(Helper& helper, const Exchange& exchange, HelperQueue& queue, i64 spin_ns,
                        i64 idle_ns) {
  constexpr i64 fill_check_ns = 20'000;
  u32 started = peek(queue.filled);
  Span filling = {};  // of the fills under way
  const auto has_rows = [&](u32) { return peek(queue.assigned) != peek(queue.computed); };
  const auto has_news = [&](u32) { return has_rows(0) || peek(queue.ordered) != started; };
  for (const i64 begin = now_ns();; spin_ns = exchange.spin_ns) {
    const bool is_filling = started != peek(queue.filled), is_time_up = now_ns() - begin > idle_ns;
    if (is_time_up && !is_filling) return true;
    if (is_filling) {
      if (helper.has_failed() || exchange.failed()) return false;
      wait_until(queue.news, {spin_ns, fill_check_ns, fill_check_ns}, has_rows);
    } else if (!wait_until(queue.news, {spin_ns, idle_ns, idle_ns}, has_news)) {
      return false;
    }

    if (has_rows(0)) {
      const i64 start = now_ns();
      if (!helper.compute(exchange, queue)) return false;
      for (int index = 0; index < queue.tasks; index++) queue.lookups += queue.task[index].count;
      queue.busy_ns += now_ns() - start;
      ring(queue.computed, peek(queue.assigned));
    }
    for (; !is_filling && started != peek(queue.ordered) && !has_rows(0); started++) {
      const Fill& fill = queue.fill[started % HelperQueue::MOST_FILLS];
      if (exchange.recording && !filling.amount) {
        const i64 start = now_ns();
        filling = {FILLING, short(fill.layer), fill.step, fill.due_ns < start ? fill.due_ns : 0, start};
      }
      helper.start_fill(fill);
      filling.amount += fill.bytes;
      queue.fill_bytes += fill.bytes;
    }
    if (started != peek(queue.filled) && helper.fills_are_over()) {
      filling.end_ns = exchange.span_clock();
      exchange.record(HELPER_LANE + (&queue - exchange.helper_queues), std::exchange(filling, {}));
      ring(queue.filled, started);
    }
  }
}
