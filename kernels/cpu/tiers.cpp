// The two ways in which a CPU computes experts for a primary: as the tier that takes misses, and as a helper.
#include <bit>

#include "kernels/cpu/machine.h"
#include "kernels/cpu/miss_client.h"
#include "kernels/offload/helper_loop.h"

namespace {

void follow_hint(Machine& machine, MissClient& client, const std::function<bool()>& interrupted) {
  const Hint hint = std::bit_cast<Hint>(client.hint = client.latest_hint());
  const ExpertLayer& layer = client.layers[hint.layer];
  std::vector<ExpertJob> jobs;
  for (const int expert : hint.expert) {
    if (expert >= 0) jobs.push_back({expert, client.blob(layer, expert), nullptr, 0});
  }
  warm_experts(machine.pool, layer, jobs, interrupted);
}

void compute_misses(Machine& machine, const MissClient& client, u8* activated) {
  const i64 start = now_ns();
  const Exchange& exchange = *client.exchange;
  ExchangeHeader& header = client.header();
  const u32 stamp = peek(header.assigned);
  const Plan& plan = header.plan;
  const ExpertLayer& layer = client.layers[plan.layer];
  for (int index = 0; index < plan.groups; index++) {
    const Group& group = plan.group[index];
    if (group.tier != CPU) continue;
    machine.jobs.add(
        {group.expert, client.blob(layer, group.expert), exchange.entries + group.first, group.count});
  }
  header.counters.jobs_ns += now_ns() - start;
  machine.jobs.run(machine.pool, layer, {exchange.operands, activated, exchange.results, exchange.top_k},
                   &header.counters);
  exchange.record(CPU_LANE, {COMPUTING, short(plan.layer), peek(header.started), header.assigned_ns, start,
                             exchange.span_clock()});
  ring(header.computed, stamp);
}

struct CpuHelper {
  Machine& machine;
  const HelperMemory& memory;
  u8* activated;

  bool compute(const Exchange& exchange, const HelperQueue& helper_queue) {
    const i64 start = exchange.span_clock();
    for (int index = 0; index < helper_queue.tasks; index++) {
      const Task& task = helper_queue.task[index];
      machine.jobs.add({task.expert, memory.cache + task.blob, exchange.entries + task.first, task.count});
    }
    const ExpertBuffers buffers = {memory.operands_of(helper_queue), activated,
                                   memory.results_of(helper_queue), exchange.top_k};
    machine.jobs.run(machine.pool, memory.layers[helper_queue.layer], buffers, nullptr);
    exchange.record(
        HELPER_LANE + memory.helper_queue,
        span_of(exchange, helper_queue, COMPUTING, helper_queue.assigned_ns, start, exchange.span_clock()));
    return true;
  }

  void start_fill(const Fill& fill) {
    std::memcpy(memory.cache + fill.target, memory.arena + fill.source, fill.bytes);
  }
  bool fills_are_over() { return true; }
  bool has_failed() const { return false; }
};

}  // namespace

// The CPU tier: computes each plan's CPU groups, until none has come for idle_ns or limit_ns have passed.
// Returns whether it was still busy. activated: [entries][widest operand of
// down].
EXPORT bool serve_misses(Machine* machine, MissClient* clients, int count, u8* activated, i64 spin_ns,
                         i64 idle_ns, i64 limit_ns) {
  MissClient *const first = clients, *const end = first + count;
  const auto with_misses = [&] { return std::find_if(first, end, std::mem_fn(&MissClient::has_misses)); };
  const auto with_hint = [&] {  // warming is for threads that would spin anyway
    return std::find_if(first, end,
                        [&](MissClient& each) { return spin_ns && each.latest_hint() != each.hint; });
  };
  const auto has_news = [&](u32) { return with_misses() != end || with_hint() != end; };
  for (const i64 begin = now_ns(); now_ns() - begin < limit_ns; spin_ns = first->exchange->spin_ns) {
    if (!wait_until(first->exchange->hub->cpu_news, {spin_ns, idle_ns, idle_ns}, has_news)) return false;
    if (MissClient* client = with_misses(); client != end) {
      compute_misses(*machine, *client, activated);
    } else if (client = with_hint(); client != end) {
      follow_hint(*machine, *client, [&] { return with_misses() != end; });
    }
  }
  return true;
}

// As serve_helper_queue.
EXPORT bool serve_as_helper(Machine* machine, const Exchange* exchange, const HelperMemory* memory,
                            u8* activated, i64 spin_ns, i64 idle_ns) {
  CpuHelper helper = {*machine, *memory, activated};
  return serve_helper_queue(helper, *exchange, exchange->helper_queues[memory->helper_queue], spin_ns,
                            idle_ns);
}
