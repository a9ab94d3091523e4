// Gathers a batch's rows of the n-gram table from the model file.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/ops/ngrams.h"

EXPORT void tile_matrix(int type, const u8* source, int rows, int columns, u8* target);

namespace {

constexpr int TASK_ROWS = TILE_ROWS, THREAD_ROWS = 2 * TILE_ROWS, MOST_THREADS = 8;
constexpr std::chrono::microseconds DISK_READ(25);  // at least

// Appends the file offset of each head's row. earlier: the last two tokens, -1 before the start.
void locate(const NgramSource& table, int token, const int* earlier, std::vector<i64>& offsets) {
  const u64 last = earlier[0] < 0 ? table.boundary : earlier[0];
  const u64 before = earlier[1] < 0 || int(last) == table.boundary ? table.boundary : earlier[1];
  const u64 pair = token * table.multipliers[0] ^ last * table.multipliers[1];
  for (int head = 0; head < table.heads; head++) {
    const u64 hash = head < table.heads_per_order ? pair : pair ^ before * table.multipliers[2];
    offsets.push_back(table.start +
                      (hash % table.head_sizes[head] + table.head_offsets[head]) * table.row_bytes);
  }
}

long times_slept() {
  rusage usage = {};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

// `is_cold` says whether a row of the last call came from the disk, and then whether one of these did.
int gather_rows(const NgramSource& table, const Batch& batch, const int* earlier, int first, u8* tiles,
                bool& is_cold) {
  const int rows = std::min(TASK_ROWS, batch.rows - first);
  std::vector<i64> offsets;
  offsets.reserve(rows * table.heads);
  for (int row = first; row < first + rows; row++)
    locate(table, batch.row[row].token, earlier + 2 * row, offsets);
  std::vector<u8> bytes(offsets.size() * table.row_bytes);
  // The disk gets all requests at once. That would only slow rows that are in the page cache.
  size_t asked_from = offsets.size();
  const auto ask_from = [&](size_t start) {
    for (size_t i = start; i < asked_from; i++)
      posix_fadvise(table.descriptor, offsets[i], table.row_bytes, POSIX_FADV_WILLNEED);
    asked_from = std::min(asked_from, start);
  };
  if (std::exchange(is_cold, false)) ask_from(0);
  const long slept = times_slept();  // a read is also slow if its code has left the processor's caches
  for (size_t i = 0; i < offsets.size(); i++) {
    const auto began = std::chrono::steady_clock::now();
    const i64 count = pread(table.descriptor, &bytes[i * table.row_bytes], table.row_bytes, offsets[i]);
    if (count != table.row_bytes) return count < 0 ? errno : -1;
    if (is_cold || std::chrono::steady_clock::now() - began < DISK_READ || times_slept() == slept) continue;
    is_cold = true;
    ask_from(i + 1);
  }
  tile_matrix(table.type, bytes.data(), rows * (table.width / table.columns), table.columns,
              tiles + i64(first) * table.heads * table.row_bytes);
  return 0;
}

}  // namespace

// Returns 0, an errno, or -1 if the file is too short. earlier: [rows][2].
EXPORT int gather_ngrams(NgramSource* table, const Batch* batch, const int* earlier, u8* tiles) {
  std::atomic<int> next = 0, problem = 0;
  const auto work = [&](bool is_cold) {
    for (int first; (first = next.fetch_add(TASK_ROWS)) < batch->rows;) {
      if (const int error = gather_rows(*table, *batch, earlier, first, tiles, is_cold)) problem = error;
    }
    return is_cold;
  };
  std::vector<std::thread> threads;
  for (int i = 1; i < std::min(MOST_THREADS, batch->rows / THREAD_ROWS); i++)
    threads.emplace_back(work, table->is_cold);
  table->is_cold = work(table->is_cold);
  for (std::thread& thread : threads) thread.join();
  return problem;
}
