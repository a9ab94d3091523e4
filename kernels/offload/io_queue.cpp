#include "kernels/offload/io_queue.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "kernels/offload/expert_files.h"

namespace {

constexpr int THREADS = 32;          // an NVMe drive needs about so many reads in flight
constexpr int MOST_BACKGROUND = 16;  // pieces in flight
constexpr int SEARCHED_JOBS = 256;   // at the front of a queue, for one that can start
constexpr std::chrono::microseconds POLL_INTERVAL(30);

// Until it posts its first layer, the primary may be reading the rows of an n-gram table.
bool is_step_starting(const Exchange& exchange) {
  return peek(exchange.header->started) != peek(exchange.mailbox(exchange.header->first_layer).posted);
}

}  // namespace

IoQueue::IoQueue(const Exchange& exchange, i64 buffer_bytes, int cores)
    : exchange_(exchange), buffer_bytes_(buffer_bytes), cores_(cores) {
  for (int thread = 0; thread < THREADS; thread++) threads_.emplace_back([this] { serve(); });
}

IoQueue::~IoQueue() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  news_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

IoQueue::Job IoQueue::add(IoJob description, Urgency urgency) {
  const Job job = std::make_shared<IoJob>(std::move(description));
  job->urgency = urgency;
  const std::lock_guard lock(mutex_);
  queues_[int(urgency)].push_back(job);
  if (urgency == Urgency::NEEDED) count_as_needed(*job, +1);
  has_news_ = true;
  return job;
}

void IoQueue::hurry(const Job& job, Urgency urgency) {
  const std::lock_guard lock(mutex_);
  if (job->urgency <= urgency || job->finished == job->pieces) return;
  job->urgency = urgency;
  queues_[int(urgency)].push_back(job);
  if (urgency == Urgency::NEEDED) count_as_needed(*job, +1);
  has_news_ = true;
}

void IoQueue::cancel(const Job& job) {
  const std::lock_guard lock(mutex_);
  job->is_cancelled |= job->urgency != Urgency::NEEDED;
}

void IoQueue::wake() {
  if (std::exchange(has_news_, false)) news_.notify_one();  // that thread wakes further ones
}

void IoQueue::limit_predictions(int pieces) {
  const std::lock_guard lock(mutex_);
  most_predicted_ = pieces;
}

double IoQueue::take_idle_share() {
  const std::lock_guard lock(mutex_);
  const i64 now = now_ns();
  if (exchange_.header->reads_in_flight == 0) idle_ns_ += now - std::exchange(idle_start_ns_, now);
  return std::exchange(idle_ns_, 0) / (now - std::exchange(period_start_ns_, now) + 1.0);
}

void IoQueue::count_as_running(const IoJob& job, int change) {
  if (!job.reads_disk) {
    copying_ += change;
    return;
  }
  auto& reads = exchange_.header->reads_in_flight;
  if (reads == 0) idle_ns_ += now_ns() - idle_start_ns_;
  reads += change;
  if (reads == 0) idle_start_ns_ = now_ns();
}

// Keeps the count that makes polling threads give up their cores, and the time that is spent on waiting.
void IoQueue::count_as_needed(const IoJob& job, int change) {
  __atomic_fetch_add(&exchange_.hub->needed_jobs, change, __ATOMIC_RELAXED);
  if (!job.reads_disk) return;
  if (needed_reads_ == 0) wait_start_ns_ = now_ns();
  needed_reads_ += change;
  if (needed_reads_ == 0) exchange_.header->counters.disk_wait_ns += now_ns() - wait_start_ns_;
}

IoQueue::Job IoQueue::next_job() {
  has_blocked_job_ = false;
  if (exchange_.failed()) return nullptr;
  has_blocked_job_ = !queues_[int(Urgency::BACKGROUND)].empty() && is_step_starting(exchange_);
  const bool is_drive_wanted = has_blocked_job_ || needed_reads_ || running_[int(Urgency::PREDICTED)];
  const int background = is_drive_wanted ? 0 : MOST_BACKGROUND;
  const int most_running[URGENCIES] = {THREADS, most_predicted_ - running_[int(Urgency::NEEDED)], background};
  for (int urgency = 0; urgency < URGENCIES; urgency++) {
    std::deque<Job>& queue = queues_[urgency];
    int searched = 0;
    for (auto next = queue.begin(); next != queue.end() && searched < SEARCHED_JOBS;) {
      const IoJob& job = **next;
      if (job.started == job.pieces || int(job.urgency) != urgency) {
        next = queue.erase(next);
        continue;
      }
      if (running_[urgency] >= most_running[urgency]) break;
      if (job.reads_disk || copying_ < cores_) {
        if (job.can_start()) return *next;
        has_blocked_job_ = true;
      }
      ++next, ++searched;
    }
  }
  return nullptr;
}

void IoQueue::serve() {
  const std::unique_ptr<u8, void (*)(void*)> buffer(
      static_cast<u8*>(std::aligned_alloc(DISK_BLOCK, buffer_bytes_)), std::free);
  Counters& counters = exchange_.header->counters;
  std::unique_lock lock(mutex_);
  while (!is_stopping_) {
    const Job job = next_job();
    if (!job && has_blocked_job_ && !has_poller_) {  // a job may wait for a GPU, which can wake nobody
      has_poller_ = true;
      news_.wait_for(lock, POLL_INTERVAL);
      has_poller_ = false;
      continue;
    }
    if (!job) {
      news_.wait(lock);
      continue;
    }

    const int piece = job->started++, urgency = int(job->urgency);
    i64 bytes = 0;
    if (!job->is_cancelled) {
      running_[urgency]++;
      count_as_running(*job, +1);
      const int more_threads = next_job() ? 2 : has_blocked_job_ && !has_poller_;
      lock.unlock();
      for (int thread = 0; thread < more_threads; thread++) news_.notify_one();
      bytes = job->run(piece, buffer.get());
      lock.lock();
      running_[urgency]--;
      count_as_running(*job, -1);
    }
    (urgency == int(Urgency::BACKGROUND) ? counters.background_bytes : counters.disk_bytes) += bytes;
    if (needed_reads_) counters.disk_wait_bytes += bytes;
    if (++job->finished < job->pieces || exchange_.failed()) continue;  // a failed read must not look done
    if (job->urgency == Urgency::NEEDED) count_as_needed(*job, -1);
    job->finish();
  }
}
