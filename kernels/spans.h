// What each worker did when, for `strata inspect timeline`. recording.py mirrors this file.
#pragma once

#include "kernels/types.h"

// A worker does each at most once in a layer.
enum Activity : int {
  TRUNK,
  PLAN,
  AWAIT_PLAN,
  EXPERTS_RUN,
  AWAIT_ROWS,
  FETCH,     // experts that this layer needs
  FILL,      // experts for later
  ROWS_OUT,  // to host memory or to another device
  ROWS_IN,
  ACTIVITIES,
};

struct alignas(32) Span {
  i64 start_ns;  // on the worker's own clock
  i64 end_ns;
  i64 bytes;
  u32 step;
  int layer;
};

// A lane keeps a run's first so many layers, and as many of its latest.
constexpr u32 KEPT_LAYERS = 2048;

// lane: [2 * KEPT_LAYERS][ACTIVITIES], or null when nothing is recorded. A span's place follows from what it
// is, so a GPU needs no counter and no read from the host.
INLINE void record_span(Span* lane, Activity activity, u32 step, int layers, int layer, i64 start_ns,
                        i64 end_ns, i64 bytes = 0) {
  if (!lane) return;
  const u64 number = u64(step) * layers + layer;
  const u32 place = number < KEPT_LAYERS ? number : KEPT_LAYERS + number % KEPT_LAYERS;
  lane[place * ACTIVITIES + activity] = {start_ns, end_ns, bytes, step, layer};
}
