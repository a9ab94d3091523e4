// The two roles in which a CPU computes experts: as the primary, and as the tier that takes its misses.
#include "kernels/cpu/machine.h"
#include "kernels/host/grouping.h"
#include "kernels/op_args.h"

namespace {

// One layer on a primary with the CPU back end. cuda/experts.cu takes the same steps.
class PrimaryLayer {
 public:
  PrimaryLayer(Machine& machine, const ExpertsArgs& args) : machine_(machine), args_(args) {}

  void run() {
    const i64 start = now_ns();
    machine_.entries.resize(rows_ * exchange_.top_k);
    groups_ = machine_.grouper.group(args_.ids, rows_ * exchange_.top_k, exchange_.experts, group_, machine_.entries.data());
    int misses = 0;
    for (int index = 0; index < groups_; index++) {
      const i64 offset = offsets_[group_[index].expert];
      group_of_[group_[index].expert] = index;
      if (offset >= 0) {
        add_job(group_[index], offset);
      } else {
        group_[index].tier = CPU;
        misses++;
      }
    }
    if (args_.alone) header_.counters.jobs_ns += now_ns() - start;
    post(misses);
    run_jobs();
    if (misses && await(header_.planned, PLANNER_SILENT)) {
      const bool cpu_has_work = header_.plan.cpu_groups > 0;
      fetch();
      if (cpu_has_work) await(header_.computed, CPU_SILENT);
    }
    machine_.each_row(rows_, [&](int row) { combine(row); });
  }

 private:
  void add_job(const Group& group, i64 offset) {
    machine_.jobs.add(args_.cache + offset, machine_.entries.data() + group.first, group.count);
  }

  void run_jobs() {
    const ExpertBuffers buffers = {args_.operand, args_.activated, args_.products, exchange_.top_k};
    machine_.jobs.run(machine_.pool, args_.shape, buffers, args_.alone ? &header_.counters : nullptr);
  }

  void post(int misses) {
    if (misses) {
      const MatrixKernel kernel(args_.shape.gate_up_type, args_.shape.hidden);
      std::memcpy(exchange_.operands, args_.operand, i64(rows_) * kernel.operand_bytes);
    }
    Mailbox& mailbox = exchange_.mailbox(args_.layer);
    mailbox.rows = rows_;
    mailbox.misses = misses;
    std::memcpy(mailbox.ids, args_.ids, rows_ * exchange_.top_k * sizeof(short));
    ring(mailbox.posted, machine_.window->step);
  }

  bool await(Doorbell& bell, Fault if_silent) {
    const i64 start = now_ns();
    const bool rang = exchange_.await(bell, layer_stamp(machine_.window->step, exchange_.layers, args_.layer), if_silent);
    header_.counters.wait_ns += now_ns() - start;
    return rang;
  }

  void fetch() {
    const Plan& plan = header_.plan;
    if (plan.fetches == 0) return;
    const i64 start = now_ns(), bytes = args_.shape.blob_bytes;
    machine_.pool.run(plan.fetches, [&](int index, int) {
      std::memcpy(args_.cache + plan.fetch[index].target, args_.arena + plan.fetch[index].source, bytes);
    });
    for (int index = 0; index < plan.fetches; index++) {
      const Fetch& fetch = plan.fetch[index];
      if (fetch.victim >= 0) {
        args_.offsets[fetch.victim] = -1;
        offsets_[fetch.expert] = fetch.target;
      }
      if (fetch.computes) {
        group_[group_of_[fetch.expert]].tier = PCIE;
        add_job(group_[group_of_[fetch.expert]], fetch.target);
      }
    }
    run_jobs();
    header_.counters.fetch_ns += now_ns() - start;
    header_.counters.fetch_bytes += plan.fetches * bytes;
  }

  void combine(int row) const {
    const int hidden = args_.shape.hidden, top_k = exchange_.top_k;
    const float* products[MAX_TOP_K];
    for (int rank = 0; rank < top_k; rank++) {
      const i64 entry = row * top_k + rank;
      const bool from_cpu = group_[group_of_[args_.ids[entry]]].tier == CPU;
      products[rank] = (from_cpu ? exchange_.results : args_.products) + entry * hidden;
    }
    float* x = args_.x + i64(row) * hidden;
    for (int i = 0; i < hidden; i += LANES) {
      Floats sum = {};
      for (int rank = 0; rank < top_k; rank++) {
        sum = fused(splat<Floats>(args_.weights[row * top_k + rank]), load<Floats>(products[rank] + i), sum);
      }
      store(x + i, fused(sum, splat<Floats>(args_.scale), load<Floats>(x + i)));
    }
  }

  Machine& machine_;
  const ExpertsArgs& args_;
  const Exchange& exchange_ = args_.exchange;
  ExchangeHeader& header_ = *exchange_.header;
  i64* const offsets_ = args_.offsets + args_.layer * exchange_.experts;
  const int rows_ = machine_.window->rows;
  int groups_ = 0;
  Group group_[MAX_EXPERTS];
  int group_of_[MAX_EXPERTS];
};

void experts(Machine& machine, const ExpertsArgs& args) { PrimaryLayer(machine, args).run(); }

}  // namespace

EXPORT void record_experts(Machine* machine, const ExpertsArgs* args) { machine->record(experts, *args); }

// The CPU tier: computes each plan's CPU groups, until none has come for idle_ns or limit_ns have passed.
// Returns whether it was still busy. activated: [entries][widest operand of down].
EXPORT bool serve_misses(Machine* machine, const Exchange* exchange, const ExpertLayer* layers, const u8* arena,
                         u8* activated, i64 spin_ns, i64 idle_ns, i64 limit_ns) {
  ExchangeHeader& header = *exchange->header;
  const ExpertBuffers buffers = {exchange->operands, activated, exchange->results, exchange->top_k};
  for (const i64 begin = now_ns(); now_ns() - begin < limit_ns; spin_ns = exchange->spin_ns) {
    if (!wait_past(header.assigned, peek(header.computed), {spin_ns, idle_ns, idle_ns})) return false;
    const i64 start = now_ns();
    const u32 stamp = peek(header.assigned);
    const Plan& plan = header.plan;
    const ExpertLayer& layer = layers[plan.layer];
    for (int index = 0; index < plan.groups; index++) {
      const Group& group = plan.group[index];
      if (group.tier != CPU) continue;
      machine->jobs.add(arena + layer.offset + group.expert * layer.blob_bytes, exchange->entries + group.first, group.count);
    }
    header.counters.jobs_ns += now_ns() - start;
    machine->jobs.run(machine->pool, layer, buffers, &header.counters);
    ring(header.computed, stamp);
  }
  return true;
}
