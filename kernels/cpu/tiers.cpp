// The two ways in which a CPU computes experts for a primary: as the tier that takes misses, and as a helper.
#include "kernels/cpu/cpu_tasks.h"
#include "kernels/cpu/miss_client.h"
#include "kernels/offload/helper_loop.h"

namespace {

void follow_hint(Machine& machine, MissClient& client, const std::function<bool()>& interrupted) {
  client.hint = client.latest_hint();
  const Hint hint = client.header().hint;
  std::vector<ExpertJob> jobs;
  for (int i = 0; i < hint.count; i++)
    jobs.push_back({hint.expert[i], client.arena + hint.offset[i], nullptr, 0});
  warm_experts(machine.pool, client.layers[hint.layer], jobs, interrupted);
}

void compute_misses(Machine& machine, const MissClient& client, u8* activated) {
  const Exchange& exchange = *client.exchange;
  const i64 start = exchange.span_clock();
  ExchangeHeader& header = client.header();
  const u32 stamp = peek(header.assigned);
  const int layer = header.plan.layer;
  const ExpertBuffers buffers = {exchange.operands, activated, exchange.results, exchange.top_k};
  if (!run_cpu_tasks(machine, exchange, client.layers[layer], client.arena, buffers)) return;
  exchange.record(CPU_LANE, {COMPUTING, short(layer), peek(header.started), header.assigned_ns, start,
                             exchange.span_clock()});
  ring(header.computed, stamp);
}

struct CpuHelper {
  Machine& machine;
  const HelperMemory& memory;
  u8* activated;

  bool compute(const Exchange& exchange, const HelperQueue& queue) {
    const i64 start = exchange.span_clock();
    for (int index = 0; index < queue.tasks; index++) {
      const Task& task = queue.task[index];
      machine.jobs.add({task.expert, memory.cache + task.blob, exchange.entries + task.first, task.count});
    }
    const ExpertBuffers buffers = {memory.operands_of(queue), activated, memory.results_of(queue),
                                   exchange.top_k};
    machine.jobs.run(machine.pool, memory.layers[queue.layer], buffers, nullptr);
    exchange.record(HELPER_LANE + memory.index,
                    span_of(exchange, queue, COMPUTING, queue.assigned_ns, start, exchange.span_clock()));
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
// Returns whether it was still busy. activated: [entries][widest operand of down].
EXPORT bool serve_misses(Machine* machine, MissClient* clients, int count, u8* activated, i64 spin_ns,
                         i64 idle_ns, i64 limit_ns) {
  MissClient *const first = clients, *const end = first + count;
  const u32* needed_jobs = &first->exchange->hub->needed_jobs;
  machine->pool.give_way_to(needed_jobs);
  const auto with_misses = [&] { return std::find_if(first, end, std::mem_fn(&MissClient::has_misses)); };
  const auto with_hint = [&] {  // only threads that would spin anyway follow hints
    return std::find_if(first, end,
                        [&](MissClient& each) { return spin_ns && each.latest_hint() != each.hint; });
  };
  const auto has_news = [&](u32) { return with_misses() != end || with_hint() != end; };
  for (const i64 begin = now_ns(); now_ns() - begin < limit_ns; spin_ns = first->exchange->spin_ns) {
    if (!wait_until(first->exchange->hub->cpu_news, {spin_ns, idle_ns, idle_ns, needed_jobs}, has_news))
      return false;
    if (MissClient* client = with_misses(); client != end) {
      compute_misses(*machine, *client, activated);
    } else if (client = with_hint(); client != end) {
      follow_hint(*machine, *client, [&] { return with_misses() != end; });
    }
  }
  return true;
}

// See serve_helper_queue.
EXPORT bool serve_as_helper(Machine* machine, const Exchange* exchange, const HelperMemory* memory,
                            u8* activated, i64 spin_ns, i64 idle_ns) {
  CpuHelper helper = {*machine, *memory, activated};
  return serve_helper_queue(helper, *exchange, exchange->helper_queues[memory->index], spin_ns, idle_ns);
}
