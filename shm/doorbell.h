// A word in shared memory that one side sets and the other waits for. A GPU can be either side.
// Python reads this header.
#pragma once

struct alignas(64) Doorbell {
  unsigned stamp;
  unsigned sleepers;
};

#ifndef __CUDACC__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

inline long long now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline unsigned peek(const Doorbell& bell) { return __atomic_load_n(&bell.stamp, __ATOMIC_ACQUIRE); }

inline void ring(Doorbell& bell, unsigned stamp) {
  __atomic_store_n(&bell.stamp, stamp, __ATOMIC_SEQ_CST);
  if (__atomic_load_n(&bell.sleepers, __ATOMIC_SEQ_CST)) {
    syscall(SYS_futex, &bell.stamp, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

// For a waiter that sleeps on this bell but watches other words. Call it after one of those has been rung.
inline void nudge(Doorbell& bell) {
  if (!__atomic_load_n(&bell.sleepers, __ATOMIC_SEQ_CST)) return;
  __atomic_fetch_add(&bell.stamp, 1, __ATOMIC_SEQ_CST);
  syscall(SYS_futex, &bell.stamp, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

struct Patience {
  long long spin_ns;                       // poll this long before sleeping
  long long nap_ns;                        // the longest sleep: a GPU's store cannot wake a futex
  long long limit_ns;                      // then give up
  const unsigned* cores_wanted = nullptr;  // while this is not 0, sleep in place of polling
};

// Waits until ready(stamp). Returns false if the limit passes first. Time in which this process was paused
// does not count, since whoever it waits for was probably paused too.
template <class Ready>
bool wait_until(Doorbell& bell, Patience patience, Ready ready) {
  if (ready(peek(bell))) return true;
  constexpr long long slack_ns = 100'000'000;  // a longer delay is taken for a pause
  const long long nap_ns = std::min(patience.nap_ns, std::max(patience.limit_ns / 8, slack_ns));
  const timespec nap = {nap_ns / 1'000'000'000, nap_ns % 1'000'000'000};
  for (long long waited = 0, before = now_ns(); waited < patience.limit_ns;) {
    if (waited < patience.spin_ns &&
        !(patience.cores_wanted && __atomic_load_n(patience.cores_wanted, __ATOMIC_RELAXED))) {
      for (int poll = 0; poll < 32; poll++) {
        if (ready(peek(bell))) return true;
        relax();
      }
    } else {
      __atomic_fetch_add(&bell.sleepers, 1, __ATOMIC_SEQ_CST);  // before the last look, or a nudge is lost
      const unsigned seen = peek(bell);
      const bool is_ready = ready(seen);
      if (!is_ready) syscall(SYS_futex, &bell.stamp, FUTEX_WAIT, seen, &nap, nullptr, 0);
      __atomic_fetch_sub(&bell.sleepers, 1, __ATOMIC_SEQ_CST);
      if (is_ready) return true;
    }
    const long long now = now_ns();
    waited += std::min(now - before, nap_ns + slack_ns);
    before = now;
  }
  return ready(peek(bell));
}

inline bool wait_for(Doorbell& bell, unsigned stamp, Patience patience) {
  return wait_until(bell, patience, [=](unsigned seen) { return seen == stamp; });
}

inline bool wait_past(Doorbell& bell, unsigned stamp, Patience patience) {
  return wait_until(bell, patience, [=](unsigned seen) { return seen != stamp; });
}
#endif
