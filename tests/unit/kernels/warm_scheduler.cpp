// Runs one scheduler over the same phases twice, and counts the allocations of the second round.
#include <cstdio>
#include <cstdlib>

#include "kernels/transfers/scheduler.h"

int allocations = 0;

void* operator new(size_t bytes) {
  allocations++;
  return std::malloc(bytes);
}

void fill(Phase& phase, int seed) {
  std::srand(seed);
  phase.clear();
  for (int count = 1 + std::rand() % 300; count > 0; count--) {
    const int source = std::rand() % 5, target = (source + 1 + std::rand() % 4) % 5;
    const int index = phase.add({u64(1) << target, 1 + std::rand() % 100, 0, source});
    if (index > 0 && std::rand() % 4 == 0) phase.order(std::rand() % index, index);
  }
}

int main() {
  constexpr int PHASES = 50;
  Phase phase;
  Scheduler warm;
  u64 fingerprints[PHASES];
  for (int seed = 0; seed < PHASES; seed++) {
    fill(phase, seed);
    Scheduler fresh;
    fresh.run(phase, chosen_priority(phase));
    fingerprints[seed] = fresh.fingerprint();
    warm.run(phase, chosen_priority(phase));
  }
  allocations = 0;
  int changed = 0;
  for (int seed = PHASES - 1; seed >= 0; seed--) {
    fill(phase, seed);
    warm.run(phase, chosen_priority(phase));
    changed += warm.fingerprint() != fingerprints[seed];
  }
  std::printf("%d allocations, %d changed schedules\n", allocations, changed);
}
