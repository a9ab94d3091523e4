// The host thread of a CUDA helper. It cuts a queue's tasks into rounds and launches a graph for each,
// so no kernel of a helper ever spins. Two lanes take turns: one computes while the other's rows travel.
#include <algorithm>

#include "kernels/cuda/helper_thread.h"

namespace {

constexpr i64 GPU_NAP_NS = 50'000;
constexpr int NOT_READY = 600;  // CUDA_ERROR_NOT_READY

// Turns the rounds of one queue into spans, on the host's clock.
struct RoundRecorder {
  const Exchange& exchange;
  const HelperQueue& queue;
  int helper;
  const ExpertLayer& layer;
  i64 ready_ns = queue.assigned_ns;  // only the first round can be late
  i64 clock_offset_ns = LLONG_MAX;

  // The host notices the end of a round with some delay, so the smallest offset between the clocks is best.
  void record(const Round& round) {
    if (round.entries == 0) return;
    const RoundTimes& times = round.times;
    clock_offset_ns = std::min(clock_offset_ns, now_ns() - times.returned_ns);
    const auto add = [&](Activity activity, i64 start_ns, i64 end_ns, i64 entry_bytes) {
      exchange.record(HELPER_LANE + helper, span_of(exchange, queue, activity, std::exchange(ready_ns, 0),
                                                    start_ns + clock_offset_ns, end_ns + clock_offset_ns,
                                                    round.entries * entry_bytes));
    };
    add(ROWS_IN, times.take_ns, times.taken_ns, exchange.mailbox(queue.layer).operand_bytes);
    add(COMPUTING, times.taken_ns, times.return_ns, 0);
    add(ROWS_OUT, times.return_ns, times.returned_ns, layer.hidden * sizeof(float));
  }
};

struct CudaHelper : CudaHelperSetup {
  bool compute(const Exchange& exchange, const HelperQueue& queue) {
    int size = 0, lane = 0;
    while (queue.rows > most_rows[size]) size++;
    RoundRecorder recorder = {exchange, queue, memory->index, memory->layers[queue.layer]};
    const auto finish = [&](int lane) {
      if (!await(lane, exchange)) return false;
      if (exchange.recording) recorder.record(*round[lane]);
      round[lane]->entries = 0;
      return true;
    };
    const auto launch = [&] {
      round[lane]->number++;
      check(launch_graph(graphs[(queue.layer * GRAPH_SIZES + size) * HELPER_STREAMS + lane], stream[lane]));
    };
    begin(*round[lane], exchange, queue);
    for (int index = 0; index < queue.tasks; index++) {
      const Task& task = queue.task[index];
      for (int done = 0; done < task.count; done += piece_rows[size]) {
        const int count = std::min(piece_rows[size], task.count - done);
        if (round[lane]->entries + count > ROUND_ENTRIES) {
          launch();
          lane = (lane + 1) % HELPER_STREAMS;
          if (!finish(lane)) return false;
          begin(*round[lane], exchange, queue);
        }
        Round& next = *round[lane];
        next.piece[next.pieces++] = {task.blob, next.entries, count};
        std::copy_n(exchange.entries + task.first + done, count, next.entry + next.entries);
        next.entries += count;
      }
    }
    launch();
    return finish((lane + 1) % HELPER_STREAMS) && finish(lane);
  }

  void start_fill(const Fill& fill) {
    check(copy_to_device(memory->cache + fill.target, memory->arena + fill.source, fill.bytes, fill_stream));
  }

  bool fills_are_over() { return check(query_stream(fill_stream)) == 0 && !error; }

  bool has_failed() const { return error; }

  void begin(Round& next, const Exchange& exchange, const HelperQueue& queue) const {
    next.operands = memory->operands_of(queue);
    next.results = memory->results_of(queue);
    next.entries = next.pieces = 0;
    next.top_k = exchange.top_k;
  }

  // A kernel that fails never rings its doorbell, so the driver is asked now and then.
  bool await(int lane, const Exchange& exchange) {
    constexpr i64 check_ns = 100'000'000;
    for (i64 waited = 0; !error && !exchange.failed(); waited += check_ns) {
      if (wait_for(round[lane]->returned, round[lane]->number, {exchange.spin_ns, GPU_NAP_NS, check_ns}))
        return true;
      check(query_stream(stream[lane]));
      if (waited > exchange.patience_ns) exchange.fail(Fault(HELPER_SILENT + memory->index));
    }
    return false;
  }

  int check(int status) {
    if (!error && status != NOT_READY) error = status;
    return status;
  }
};

}  // namespace

// See serve_helper_queue.
EXPORT bool serve_as_cuda_helper(CudaHelperSetup* helper, const Exchange* exchange, i64 spin_ns,
                                 i64 idle_ns) {
  CudaHelper& self = *static_cast<CudaHelper*>(helper);
  return serve_helper_queue(self, *exchange, exchange->helper_queues[self.memory->index], spin_ns, idle_ns);
}
