// A layer's experts on a CPU that is the primary.
#include "kernels/cpu/cpu_tasks.h"
#include "kernels/offload/grouping.h"
#include "kernels/ops/dense.h"

namespace {

// One layer on a primary with the CPU back end. cuda/experts.cu takes the same steps.
class PrimaryLayer {
 public:
  PrimaryLayer(Machine& machine, const ExpertsArgs& args) : machine_(machine), args_(args) {}

  void run() {
    const i64 start = now_ns();
    machine_.entries.resize(rows_ * exchange_.top_k);
    groups_ = machine_.grouper.group(args_.ids, rows_ * exchange_.top_k, exchange_.experts, group_,
                                     machine_.entries.data());
    int misses = 0;
    for (int index = 0; index < groups_; index++) {
      const int expert = group_[index].expert;
      blob_of_[expert] = offsets_[expert];
      misses += offsets_[expert] < 0;
    }
    machine_.pool.give_way_to(&exchange_.hub->needed_jobs);
    const bool needs_plan = post(misses, start);
    if (exchange_.own_planner) {
      compute_from_arena();
    } else {
      compute_with_tiers(needs_plan && await(header_.planned, PLANNER_SILENT));
    }
    machine_.layer_end_ns = now_ns();
    machine_.each_row(rows_, [&](int row) { combine(row); });
    record(COMBINING, machine_.layer_end_ns);
  }

 private:
  // Without a device, this process is the planner and the CPU tier too.
  void compute_from_arena() {
    if (exchange_.failed() || !exchange_.plan_layer(exchange_.own_planner, &exchange_, args_.layer)) return;
    const i64 start = exchange_.span_clock();
    run_cpu_tasks(machine_, exchange_, args_.shape, args_.arena, buffers());
    record(COMPUTING, start);
  }

  void compute_with_tiers(bool has_plan) {
    const Plan& plan = header_.plan;
    const int waves = has_plan ? header_.waves.count : 1,
              copies = has_plan ? plan.fetches + plan.prefetches : 0;
    std::fill_n(wave_of_, exchange_.experts, waves - 1);
    if (has_plan) map_fetches();
    int copied = 0;
    const auto copy_for = [&](int wave) {
      const int first = copied;
      while (copied < copies && plan.fetch[copied].copied_in == wave) copied++;
      fetch(wave == BEFORE_WAVES ? FETCHING : FILLING, first, copied);
    };
    copy_for(BEFORE_WAVES);
    for (int wave = 0; wave < waves; wave++) {
      if (waves > 1) copy_for(wave);  // a GPU does both at once, so either order must do
      const i64 start = now_ns();
      run_jobs(wave);
      machine_.experts_ns = now_ns() - start;
      record(COMPUTING, start);
    }
    if (!has_plan) return;
    if (waves == 1) copy_for(0);
    if (plan.cpu_groups) await(header_.computed, CPU_SILENT);
    if (plan.helpers) await_helpers(plan);
  }

  void record(Activity activity, i64 start_ns, i64 bytes = 0) const {
    exchange_.record(PRIMARY_LANE, {activity, short(args_.layer), machine_.batch->step, 0, start_ns,
                                    exchange_.span_clock(), bytes});
  }

  ExpertBuffers buffers() const { return {args_.operand, args_.activated, args_.products, exchange_.top_k}; }

  void run_jobs(int wave) {
    for (int index = 0; index < groups_; index++) {
      const Group& group = group_[index];
      if (blob_of_[group.expert] < 0 || wave_of_[group.expert] != wave) continue;
      machine_.jobs.add({group.expert, args_.cache + blob_of_[group.expert],
                         machine_.entries.data() + group.first, group.count});
    }
    machine_.jobs.run(machine_.pool, args_.shape, buffers(), nullptr);
  }

  // Tells the planner what the gate chose. Returns whether the primary must wait for a plan.
  bool post(int misses, i64 start_ns) {
    Mailbox& mailbox = exchange_.mailbox(args_.layer);
    mailbox.operand_bytes = misses && !exchange_.own_planner && rows_ <= exchange_.cpu_rows
                                ? MatrixKernel(args_.shape.gate_type, args_.shape.hidden).operand_bytes
                                : 0;
    const i64 sent_bytes = i64(rows_) * mailbox.operand_bytes;
    std::memcpy(exchange_.operands, args_.operand, sent_bytes);
    mailbox.rows = rows_;
    mailbox.misses = misses;
    mailbox.predictions = 0;
    const bool lacks_prediction = args_.predictions && post_predictions(mailbox);
    mailbox.waits = misses || lacks_prediction;
    mailbox.experts_ns = std::min(machine_.experts_ns, 1'000'000'000LL);
    mailbox.trunk_ns = std::min(now_ns() - machine_.layer_end_ns, 1'000'000'000LL);
    mailbox.pending_bytes = 0;  // prefetches end with their layer here, so none is ever cancelled
    std::memcpy(mailbox.ids, args_.ids, rows_ * exchange_.top_k * sizeof(short));
    mailbox.operand_at = args_.operand - args_.cache;
    mailbox.products_at = reinterpret_cast<u8*>(args_.products) - args_.cache;
    mailbox.posted_ns = exchange_.span_clock();
    record(ROWS_OUT, start_ns, sent_bytes);
    ring(mailbox.posted, machine_.batch->step);
    nudge(exchange_.hub->planner_news);
    return mailbox.waits;
  }

  // Returns whether the cache lacks one of them.
  bool post_predictions(Mailbox& mailbox) const {
    u32 votes[MAX_EXPERTS];
    std::fill_n(votes, exchange_.experts, 0);
    for (int entry = 0; entry < rows_ * exchange_.top_k; entry++)
      votes[args_.predictions[entry]] += prediction_vote(entry % exchange_.top_k);
    bool lacks = false;
    for (int expert = 0; expert < exchange_.experts; expert++) {
      if (votes[expert] == 0) continue;
      mailbox.prediction[mailbox.predictions++] = prediction_of(expert, votes[expert]);
      lacks |= offsets_[exchange_.experts + expert] < 0;
    }
    return lacks;
  }

  bool await(Doorbell& bell, Fault if_silent) {
    const i64 start = now_ns();
    const bool rang =
        exchange_.await(bell, layer_stamp(machine_.batch->step, exchange_.layers, args_.layer), if_silent);
    header_.counters.wait_ns += now_ns() - start;
    record(if_silent == PLANNER_SILENT ? AWAIT_PLAN : AWAIT_ROWS, start);
    return rang;
  }

  void await_helpers(const Plan& plan) {
    for (int helper = 0; helper < exchange_.helpers; helper++) {
      if (plan.helpers >> helper & 1)
        await(exchange_.helper_queues[helper].computed, Fault(HELPER_SILENT + helper));
    }
    for (int index = 0; index < groups_; index++) {
      const int expert = group_[index].expert;
      if (plan.by_peer[expert / 32] >> expert % 32 & 1) blob_of_[expert] = BY_PEER;
    }
  }

  void map_fetches() {
    const Plan& plan = header_.plan;
    for (int index = 0; index < plan.fetches + plan.prefetches; index++) {
      const Fetch& fetch = plan.fetch[index];
      if (fetch.victim >= 0) args_.offsets[fetch.victim] = -1;
      if (fetch.stays) args_.offsets[fetch.key] = fetch.target;
      if (index >= plan.fetches) continue;
      blob_of_[fetch.key % exchange_.experts] = fetch.target;
      wave_of_[fetch.key % exchange_.experts] = fetch.used_in;
    }
  }

  void fetch(Activity activity, int begin, int end) {
    if (begin == end) return;
    const Fetch* fetches = header_.plan.fetch;
    const i64 start = exchange_.span_clock(), bytes_before = header_.counters.fetch_bytes;
    const auto copy_all = [&](int first, int last) {
      const i64 copy_start = now_ns();
      machine_.pool.run(last - first, [&](int index, int) { copy(fetches[first + index]); });
      header_.counters.fetch_ns += now_ns() - copy_start;
      if (const i64 number = fetches[last - 1].number) {
        __atomic_store_n(&header_.fetches_done, number, __ATOMIC_RELEASE);
      }
    };
    as_blobs_arrive(exchange_, begin, end, [&](int index) { return fetches[index].source; }, copy_all);
    for (int index = begin; index < end; index++) header_.counters.fetch_bytes += fetches[index].bytes;
    record(activity, start, header_.counters.fetch_bytes - bytes_before);
  }

  void copy(const Fetch& fetch) const {
    u8 *target = args_.cache + fetch.target, *source = args_.arena + fetch.source.offset;
    if (fetch.write_back == fetch.source.offset) {
      std::swap_ranges(target, target + fetch.bytes, source);
      return;
    }
    if (fetch.write_back >= 0) std::memcpy(args_.arena + fetch.write_back, target, fetch.bytes);
    std::memcpy(target, source, fetch.bytes);
  }

  void combine(int row) const {
    const int hidden = args_.shape.hidden, top_k = exchange_.top_k;
    const float* products[MAX_TOP_K];
    for (int rank = 0; rank < top_k; rank++) {
      const i64 entry = row * top_k + rank;
      const bool on_host = !exchange_.own_planner && blob_of_[args_.ids[entry]] == ON_HOST;
      products[rank] = (on_host ? exchange_.results : args_.products) + entry * hidden;
    }
    float* x = args_.x + i64(row) * hidden;
    for (int i = 0; i < hidden; i += LANES) {
      Floats sum = {};
      for (int rank = 0; rank < top_k; rank++) {
        sum = fused(splat<Floats>(args_.weights[row * top_k + rank]), load<Floats>(products[rank] + i), sum);
      }
      store(x + i, fused(sum, splat<Floats>(args_.scale), args_.replaces ? Floats{} : load<Floats>(x + i)));
    }
  }

  Machine& machine_;
  const ExpertsArgs& args_;
  const Exchange& exchange_ = args_.exchange;
  ExchangeHeader& header_ = *exchange_.header;
  i64* const offsets_ = args_.offsets + args_.layer * exchange_.experts;
  const int rows_ = machine_.batch->rows;
  int groups_ = 0;
  Group group_[MAX_EXPERTS];
  i64 blob_of_[MAX_EXPERTS];  // in the cache, or else ON_HOST or BY_PEER
  int wave_of_[MAX_EXPERTS];  // cached experts run in the last
};

void experts(Machine& machine, const ExpertsArgs& args) { PrimaryLayer(machine, args).run(); }

}  // namespace

EXPORT void record_experts(Machine* machine, const ExpertsArgs* args) { machine->record(experts, *args); }
