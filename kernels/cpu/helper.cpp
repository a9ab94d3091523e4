// A CPU as a helper.
#include "kernels/cpu/machine.h"
#include "kernels/offload/helper_loop.h"

namespace {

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

// See serve_helper_queue.
EXPORT bool serve_as_helper(Machine* machine, const Exchange* exchange, const HelperMemory* memory,
                            u8* activated, i64 spin_ns, i64 idle_ns) {
  CpuHelper helper = {*machine, *memory, activated};
  return serve_helper_queue(helper, *exchange, exchange->helper_queues[memory->index], spin_ns, idle_ns);
}
