// The threads that fill the arena's slots, from the disk or from other slots.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels/offload/exchange.h"

// A job starts only if no more urgent one can.
enum class Urgency { NEEDED, PREDICTED, BACKGROUND };

// One write to a slot. Several threads may work on its pieces at once.
struct IoJob {
  int pieces = 1;
  bool reads_disk = false;
  std::function<bool()> can_start;                // is polled; once true, it must stay true
  std::function<i64(int piece, u8* buffer)> run;  // returns the bytes that it has read
  std::function<void()> finish;                   // after the last piece

  // The queue's own.
  Urgency urgency = Urgency::BACKGROUND;
  int started = 0, finished = 0;
  bool is_cancelled = false;
};

class IoQueue {
 public:
  using Job = std::shared_ptr<IoJob>;

  // Each thread has a buffer of buffer_bytes. At most `cores` of them copy within RAM at a time.
  IoQueue(const Exchange& exchange, i64 buffer_bytes, int cores);
  ~IoQueue();

  // These three wake no thread, as that takes microseconds. Call `wake` once the plan is published.
  Job add(IoJob job, Urgency urgency);
  void hurry(const Job& job, Urgency urgency);
  void cancel(const Job& job);  // skips its remaining pieces, unless it is NEEDED; it still finishes

  void wake();

  // A predicted piece starts only while fewer than so many needed and predicted ones are in flight.
  void limit_predictions(int pieces);

  // Of the time since the last call, the share in which no read was in flight.
  double take_idle_share();

 private:
  static constexpr int URGENCIES = 3;

  void serve();
  Job next_job();
  void count_as_needed(const IoJob& job, int change);
  void count_as_running(const IoJob& job, int change);

  const Exchange& exchange_;
  const i64 buffer_bytes_;
  const int cores_;
  bool has_news_ = false;  // only the caller of add() uses it

  std::mutex mutex_;  // guards all that follows
  std::condition_variable news_;
  std::deque<Job> queues_[URGENCIES];  // a job that was hurried also stays in its old queue
  int running_[URGENCIES] = {};        // pieces
  int most_predicted_ = 0;
  int copying_ = 0;
  int needed_reads_ = 0;  // jobs that have not finished
  i64 wait_start_ns_ = 0;
  i64 period_start_ns_ = 0, idle_start_ns_ = 0, idle_ns_ = 0;  // for take_idle_share
  bool has_blocked_job_ = false, has_poller_ = false, is_stopping_ = false;
  std::vector<std::thread> threads_;
};
