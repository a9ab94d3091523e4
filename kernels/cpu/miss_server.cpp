// The CPU tier: it computes the misses that a plan gives it, and between plans it follows the hints.
#include <utility>

#include "kernels/cpu/cpu_tasks.h"
#include "kernels/cpu/miss_client.h"

namespace {

ExpertBuffers buffers_of(const Exchange& exchange) {
  return {exchange.operands, exchange.activated, exchange.results, exchange.top_k};
}

// One thread's part of the round's hint. It ends when the hint's layer is posted, since a guest may have to
// plan that.
template <class IsInterrupted>
void warm(const MissClient& client, int thread, int threads, const IsInterrupted& is_interrupted) {
  ExchangeHeader& header = client.header();
  const Hint& hint = header.cpu_round.hint;
  ExpertJob jobs[Hint::MOST];
  for (int i = 0; i < hint.count; i++) jobs[i] = {hint.expert[i], client.arena + hint.offset[i], nullptr, 0};
  const Doorbell& posted = client.exchange->mailbox(hint.layer).posted;
  const u32 step = peek(header.started);
  const auto goes_on = [&](i64 bytes) {
    if (thread == 0) __atomic_store_n(&header.warmed, u64(hint.number) << 32 | bytes, __ATOMIC_RELAXED);
    return peek(posted) != step && client.latest_hint() == hint.number && !is_interrupted();
  };
  warm_experts(thread, threads, client.layers[hint.layer], std::span(jobs, hint.count), std::cref(goes_on));
}

template <class IsInterrupted>
void follow_hint(Pool& pool, MissClient& client, const IsInterrupted& is_interrupted) {
  client.hint = client.latest_hint();
  const Hint& hint = client.header().cpu_round.hint = client.header().hint;
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
  if (client.hint % 2 || client.latest_hint() != client.hint || hint.count == 0) return;
  pool.run(
      pool.threads(), [&](int index, int) { warm(client, index, pool.threads(), is_interrupted); }, WARMING);
}

void compute_misses(Machine& machine, const MissClient& client) {
  const Exchange& exchange = *client.exchange;
  const i64 start = exchange.span_clock();
  ExchangeHeader& header = client.header();
  const u32 stamp = peek(header.assigned);
  const int layer = header.plan.layer;
  if (!run_cpu_tasks(machine, exchange, client.layers[layer], client.arena, buffers_of(exchange))) return;
  exchange.record(CPU_LANE, {COMPUTING, short(layer), peek(header.started), header.assigned_ns, start,
                             exchange.span_clock()});
  ring(header.computed, stamp);
}

}  // namespace

EXPORT Machine* miss_machine_create(int threads, int guests, const MissClient* client) {
  return new Machine(threads, client->exchange->spin_ns, nullptr, guests, &client->header().cpu_round.shares);
}

// Computes each plan's CPU groups, until none has come for idle_ns or limit_ns have passed. Returns whether
// it was still busy.
EXPORT bool serve_misses(Machine* machine, MissClient* clients, int count, i64 spin_ns, i64 idle_ns,
                         i64 limit_ns) {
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
      compute_misses(*machine, *client);
    } else if (client = with_hint(); client != end) {
      follow_hint(machine->pool, *client, [&] { return with_misses() != end; });
    }
  }
  return true;
}

// A thread of another worker in the CPU tier's pool; see CpuRound. Nobody waits for a guest to come: the
// others take its share.
class Guest {
 public:
  Guest(const MissClient& client, int number) : client_(client), number_(number) {}

  // Returns whether there was a new round.
  bool work() {
    const u32 posted = peek(round_.shares.posted);
    if (posted == std::exchange(seen_, posted) || number_ >= round_.shares.guests) return false;
    claim_tasks(round_.shares, round_.shares.threads + number_, [&](int index) { run_task(index); });
    return true;
  }

  // It gives up once the pool would sleep, so that the caller can see whether its device has failed.
  void work_through(u32 step) {
    const auto is_over = [&] { return peek(client_.header().drained) == step && !client_.has_misses(); };
    for (i64 last_ns = now_ns(); !is_over() && now_ns() - last_ns < exchange_.spin_ns; relax()) {
      if (work()) last_ns = now_ns();
    }
  }

 private:
  void run_task(int index) {
    const int threads = round_.shares.threads + round_.shares.guests;
    const auto phase = ExpertPhase(round_.shares.label);
    if (phase == WARMING) return warm(client_, index, threads, [] { return false; });
    const Plan& plan = client_.header().plan;
    if (std::exchange(first_task_, round_.first_task) != round_.first_task) {
      const int begin = first_task_ - plan.earlier_cpu_tasks;
      jobs_.clear();
      add_cpu_tasks(jobs_, exchange_, client_.arena, begin, begin + round_.tasks);
    }
    jobs_.run_task(threads, client_.layers[plan.layer], buffers_of(exchange_), phase, index);
  }

  const MissClient client_;
  const int number_;
  const Exchange& exchange_ = *client_.exchange;
  CpuRound& round_ = client_.header().cpu_round;
  u32 seen_ = 0;
  i64 first_task_ = -1;  // of `jobs_`
  ExpertJobs jobs_;
};

EXPORT Guest* guest_create(const MissClient* client, int number) { return new Guest(*client, number); }

EXPORT void guest_destroy(Guest* guest) { delete guest; }

EXPORT bool guest_work(Guest* guest) { return guest->work(); }

EXPORT void guest_work_through(Guest* guest, u32 step) { guest->work_through(step); }
