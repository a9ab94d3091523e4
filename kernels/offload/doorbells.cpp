// Doorbells for Python, which uses them between steps.
#include "kernels/graph/types.h"
#include "shm/doorbell.h"

EXPORT void bell_ring(Doorbell* bell, u32 stamp) { ring(*bell, stamp); }

EXPORT bool bell_wait(Doorbell* bell, u32 stamp, i64 spin_ns, i64 limit_ns) {
  return wait_for(*bell, stamp, {spin_ns, limit_ns, limit_ns});
}
