// Schedules one layer's transfers, when several devices have some.
//
// The schedule decides the order in which helpers get their rows, and when each of their fills starts. So
// fills take turns at the RAM, and do not slow down a fetch that the primary is waiting for.
#pragma once

#include "kernels/offload/helper_caches.h"
#include "kernels/transfers/scheduler.h"
#include "kernels/offload/helper_round.h"

class LayerTraffic {
 public:
  LayerTraffic(const CacheTables& tables, HelperCaches& helpers) : tables_(tables), helpers_(helpers) {}

  // A small batch has too few rows for their order to matter.
  static bool orders_rows(const Plan& plan, int rows) { return plan.helpers && rows > SMALL_BATCH_ROWS; }

  void schedule(const Exchange& exchange, const Plan& plan, u32 step, int rows, double link_ns_per_byte) {
    const int with_rows = orders_rows(plan, rows) ? plan.helpers : 0;  // a bit for each helper
    int busy_links = plan.fetches + plan.prefetches > 0;
    for (int helper = 0; helpers_.has_waiting_fills() && helper < tables_.helpers; helper++) {
      bool has_fills = false;
      helpers_.each_waiting_fill(helper, [&](Fill& fill) {
        fill.due_ns = exchange.span_clock();  // at once, unless a schedule follows
        has_fills = true;
      });
      busy_links += has_fills;
    }
    // A single link needs no schedule, unless the run is recorded.
    if (!with_rows && busy_links < (exchange.recording ? 1 : 2)) return;

    const i64 start_ns = now_ns();
    list_transfers(exchange, plan, with_rows);
    scheduler_.run(phase_, chosen_priority(phase_));
    for (int helper = 0; (with_rows || busy_links > 1) && helper < tables_.helpers; helper++) {
      int transfer = first_fill_[helper];
      helpers_.each_waiting_fill(helper, [&](Fill& fill) {
        fill.due_ns = start_ns + i64(scheduler_.start(transfer++) * link_ns_per_byte);
      });
    }
    if (!exchange.recording) return;
    const i64 elapsed_ns = now_ns() - start_ns, horizon_ns = scheduler_.horizon() * link_ns_per_byte;
    capture(exchange.recording->phases[rows > SMALL_BATCH_ROWS],
            {step, plan.layer, rows, i64(phase_.transfers.size()), i64(phase_.dependencies.size()),
             elapsed_ns, horizon_ns, scheduler_.fingerprint()});
  }

  // Of these helpers, the one whose rows the schedule dispatches first.
  int first_to_dispatch(int helpers) const {
    int first = __builtin_ctz(helpers);
    each_endpoint(helpers, [&](int helper) {
      if (scheduler_.start(first_dispatch_[helper]) < scheduler_.start(first_dispatch_[first]))
        first = helper;
    });
    return first;
  }

 private:
  static constexpr int HOST = 0, OWN_DEVICE = 1, FIRST_HELPER = 2;  // endpoints
  static constexpr i64 ROWS_ADDRESS = i64(1) << 44;                 // past any arena

  // What the layer waits for goes first: the helpers' rows, and then the primary's fetches.
  void list_transfers(const Exchange& exchange, const Plan& plan, int with_rows) {
    phase_.clear();
    urgent_.clear();
    int last_dispatch[MAX_HELPERS];
    each_endpoint(with_rows, [&](int helper) {
      first_dispatch_[helper] = phase_.transfers.size();
      last_dispatch[helper] = add_rows(exchange, helper);
      if (!tables_.helper_queues[helper].direct) urgent_.push_back(first_dispatch_[helper]);
    });
    for (int index = 0, last = -1; index < plan.fetches + plan.prefetches; index++) {
      if (plan.fetch[index].bytes == 0) continue;
      const bool is_first = last < 0;
      last = add(HOST, OWN_DEVICE, plan.fetch[index].source.offset, plan.fetch[index].bytes, {last});
      if (is_first) follow_urgent(last);
      if (index == plan.fetches - 1) urgent_.assign(1, last);
    }
    for (int helper = 0; helper < tables_.helpers; helper++) {
      int last = with_rows >> helper & 1 ? last_dispatch[helper] : -1;
      first_fill_[helper] = phase_.transfers.size();
      helpers_.each_waiting_fill(helper, [&](const Fill& fill) {
        last = add(HOST, FIRST_HELPER + helper, fill.source, fill.bytes, {last});
        if (last == first_fill_[helper]) follow_urgent(last);
      });
    }
  }

  int add(int source, int target, i64 address, i64 bytes, std::initializer_list<int> after) {
    const int transfer = phase_.add({u64(1) << target, bytes, address, source});
    for (const int before : after) {
      if (before >= 0) phase_.order(before, transfer);
    }
    return transfer;
  }

  void follow_urgent(int transfer) {
    for (const int before : urgent_) phase_.order(before, transfer);
  }

  // Returns the last transfer of inputs. Fills need only follow that, as results use the link's other side.
  int add_rows(const Exchange& exchange, int helper) {
    const HelperQueue& queue = tables_.helper_queues[helper];
    const int own = FIRST_HELPER + helper, other = queue.direct ? OWN_DEVICE : HOST;
    const i64 operand_bytes = exchange.mailbox(queue.layer).operand_bytes;
    const i64 result_bytes = tables_.layer[queue.layer].hidden * sizeof(float);
    int dispatch = -1, back = -1;
    for (int done = 0; done < queue.entries; done += ROUND_ENTRIES) {
      const int count = std::min(ROUND_ENTRIES, queue.entries - done);
      dispatch = add(other, own, ROWS_ADDRESS + done * operand_bytes, count * operand_bytes, {dispatch});
      back = add(own, other, ROWS_ADDRESS + done * result_bytes, count * result_bytes, {dispatch, back});
    }
    return dispatch;
  }

  void capture(PhaseLog& log, const CapturedPhase& header) const {
    const std::span<const std::byte> parts[] = {std::as_bytes(std::span(&header, 1)),
                                                std::as_bytes(std::span(phase_.transfers)),
                                                std::as_bytes(std::span(phase_.dependencies))};
    i64 used = log.used;
    for (const auto part : parts) {
      if (used + i64(part.size()) > PhaseLog::BYTES) return;
      std::ranges::copy(part, reinterpret_cast<std::byte*>(log.bytes) + used);
      used += part.size();
    }
    __atomic_store_n(&log.used, used, __ATOMIC_RELEASE);
  }

  const CacheTables tables_;
  HelperCaches& helpers_;
  Phase phase_;
  Scheduler scheduler_;
  std::vector<int> urgent_;  // the transfers that further ones from the host must follow
  int first_dispatch_[MAX_HELPERS];
  int first_fill_[MAX_HELPERS];
};
