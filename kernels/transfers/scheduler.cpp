// The exchange scheduler, for replays.
#include "kernels/transfers/scheduler.h"

#include "shm/doorbell.h"

// priority: a Priority, or -1 for the one that the planner would choose. starts: [count].
EXPORT void schedule_phase(const Transfer* transfers, int count, const Dependency* dependencies, int edges,
                           int priority, i64 wave_bytes, i64* starts, Replayed* replayed) {
  const Phase phase = {{transfers, transfers + count}, {dependencies, dependencies + edges}};
  Scheduler scheduler;
  const i64 begin = now_ns();
  scheduler.run(phase, priority < 0 ? chosen_priority(phase) : Priority(priority), wave_bytes);
  replayed->schedule_ns = now_ns() - begin;
  replayed->fingerprint = scheduler.fingerprint();
  for (int index = 0; index < count; index++) starts[index] = scheduler.start(index);
}
