// Runs work on blobs of the arena, which may still be on their way from the disk.
#pragma once

#include "kernels/cpu/machine.h"

// Calls run(begin, end) on consecutive ranges of the items, as their blobs arrive. The store may be waiting
// to reuse the slots of one range for the next, so `run` must publish its progress. False on a fault.
template <class BlobOf, class Run>
bool as_blobs_arrive(const Exchange& exchange, int begin, int end, BlobOf blob_of, Run run) {
  while (begin < end) {
    if (!exchange.await(blob_of(begin))) return false;
    int arrived = begin + 1;
    while (arrived < end && exchange.has_arrived(blob_of(arrived))) arrived++;
    run(begin, arrived);
    begin = arrived;
  }
  return true;
}

inline void add_cpu_tasks(ExpertJobs& jobs, const Exchange& exchange, const u8* arena, int begin, int end) {
  const Plan& plan = exchange.header->plan;
  for (const CpuTask& task : std::span(plan.cpu_task + begin, end - begin)) {
    const Group& group = plan.group[task.group];
    jobs.add({group.expert, arena + task.blob.offset, exchange.entries + group.first, group.count,
              task.warm_bytes});
  }
}

// Computes the experts that the current plan gives to the CPU. False on a fault.
inline bool run_cpu_tasks(Machine& machine, const Exchange& exchange, const ExpertLayer& layer,
                          const u8* arena, const ExpertBuffers& buffers) {
  ExchangeHeader& header = *exchange.header;
  const Plan& plan = header.plan;
  const auto run = [&](int begin, int end) {
    const i64 start = now_ns();
    add_cpu_tasks(machine.jobs, exchange, arena, begin, end);
    header.cpu_round.first_task = plan.earlier_cpu_tasks + begin;
    header.cpu_round.tasks = end - begin;
    header.counters.jobs_ns += now_ns() - start;
    machine.jobs.run(machine.pool, layer, buffers, &header.counters);
    __atomic_store_n(&header.cpu_tasks_done, plan.earlier_cpu_tasks + end, __ATOMIC_RELEASE);
  };
  return as_blobs_arrive(
      exchange, 0, plan.cpu_groups, [&](int index) { return plan.cpu_task[index].blob; }, run);
}
