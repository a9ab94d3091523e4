// Gathers a batch's rows of the n-gram table from the model file.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <thread>
#include <vector>

#include "kernels/ops/ngrams.h"

EXPORT void tile_matrix(int type, const u8* source, int rows, int columns, u8* target);

namespace {

constexpr int TASK_ROWS = 4 * TILE_ROWS, MOST_THREADS = 8;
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

int gather_rows(const NgramSource& table, const Batch& batch, const int* earlier, int first, u8* tiles) {
  const int rows = std::min(TASK_ROWS, batch.rows - first);
  std::vector<i64> offsets;
  for (int row = first; row < first + rows; row++)
    locate(table, batch.row[row].token, earlier + 2 * row, offsets);
  std::vector<u8> bytes(offsets.size() * table.row_bytes);
  bool asked_ahead = false;
  for (size_t i = 0; i < offsets.size(); i++) {
    const auto began = std::chrono::steady_clock::now();
    const i64 count = pread(table.descriptor, &bytes[i * table.row_bytes], table.row_bytes, offsets[i]);
    if (count != table.row_bytes) return count < 0 ? errno : -1;
    // Once a row has had to come from the disk, that gets all the other requests at once.
    if (asked_ahead || std::chrono::steady_clock::now() - began < DISK_READ) continue;
    asked_ahead = true;
    for (size_t later = i + 1; later < offsets.size(); later++) {
      posix_fadvise(table.descriptor, offsets[later], table.row_bytes, POSIX_FADV_WILLNEED);
    }
  }
  tile_matrix(table.type, bytes.data(), rows * (table.width / table.columns), table.columns,
              tiles + i64(first) * table.heads * table.row_bytes);
  return 0;
}

}  // namespace

// Returns 0, an errno, or -1 if the file is too short. earlier: [rows][2].
EXPORT int gather_ngrams(const NgramSource* table, const Batch* batch, const int* earlier, u8* tiles) {
  std::atomic<int> next = 0, problem = 0;
  const auto work = [&] {
    for (int first; (first = next.fetch_add(TASK_ROWS)) < batch->rows;) {
      if (const int error = gather_rows(*table, *batch, earlier, first, tiles)) problem = error;
    }
  };
  std::vector<std::thread> threads;
  for (int i = 1; i < std::min(MOST_THREADS, batch->rows / TASK_ROWS); i++) threads.emplace_back(work);
  work();
  for (std::thread& thread : threads) thread.join();
  return problem;
}
