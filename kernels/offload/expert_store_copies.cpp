// The store's copies within RAM, which take unpinned experts through the bounce buffer.
#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>

#include "kernels/offload/expert_store.h"

namespace {

constexpr int MOST_IDLE_COPIES = 2;          // unfinished ones: the next is at hand when one ends
constexpr i64 IDLE_COPY_BYTES = 16 << 10;    // a few microseconds, by which a plan may start late
constexpr i64 COPY_PIECE_BYTES = 512 << 10;  // several threads share the copy that the link waits for

// Only a GPU reads the target, or a CPU much later. So the stores bypass the caches, which saves reading the
// target first. Blobs and their pieces start and end on multiples of 16 bytes.
void copy_uncached(u8* target, const u8* source, i64 bytes) {
#if defined(__x86_64__)
  constexpr int line = 64, distance = 4096, into_l2 = 2;  // as in cpu/prefetch.h
  for (i64 at = 0; at < bytes; at += sizeof(__m128i)) {
    if (at % line == 0) __builtin_prefetch(source + at + distance, 0, into_l2);
    _mm_stream_si128(reinterpret_cast<__m128i*>(target + at),
                     _mm_load_si128(reinterpret_cast<const __m128i*>(source + at)));
  }
  _mm_sfence();  // or the doorbell could overtake them
#else
  std::memcpy(target, source, bytes);
#endif
}

}  // namespace

int ExpertStore::next_bounce_slot() {
  const int slot = bounces_++ % setup_.bounce_slots;
  std::erase_if(idle_copies_, [&](const IdleCopy& copy) { return copy.bounce == slot; });
  return slot;
}

int ExpertStore::copy_to_bounce_slot(int key, int slot) {
  header_.counters.bounced_bytes += blob_bytes(key);
  if (const auto copy = std::ranges::find(idle_copies_, key, &IdleCopy::key);
      copy != idle_copies_.end() && is_finished(*copy)) {
    const int bounce = copy->bounce;
    idle_copies_.erase(copy);
    return bounce;
  }
  const int bounce = next_bounce_slot();
  add_copy(bounce, slot, blob_bytes(key), [this, blob = blob_in(slot), fetch = slots_[slot].written_back_by] {
    return exchange_.has_arrived(blob) && fetch <= fetches_done();
  });
  return bounce;
}

void ExpertStore::add_copy(int slot, int source_slot, i64 bytes, std::function<bool()> has_source) {
  const auto copy = [target = setup_.arena + shared_[slot].offset,
                     source = setup_.arena + shared_[source_slot].offset, bytes](int piece, u8*) {
    const i64 start = piece * COPY_PIECE_BYTES;
    copy_uncached(target + start, source + start, std::min(COPY_PIECE_BYTES, bytes - start));
    return 0;
  };
  const int pieces = (bytes + COPY_PIECE_BYTES - 1) / COPY_PIECE_BYTES;
  add_write(slot, {.pieces = pieces, .can_start = std::move(has_source), .run = copy}, Urgency::NEEDED);
}

// Idle copies

void ExpertStore::add_idle_copy(int key) {
  std::erase_if(idle_copies_, [&](const IdleCopy& copy) { return stamp(copy.key) != copy.stamp; });
  const int unfinished = std::ranges::count_if(idle_copies_, &IdleCopy::left_bytes);
  const bool is_listed = std::ranges::count(idle_copies_, key, &IdleCopy::key);
  if (unfinished == MOST_IDLE_COPIES || is_listed || presence(key) != READY) return;
  const int bounce = next_bounce_slot();
  if (has_pending_use(bounce) || !exchange_.has_arrived(slots_[bounce].drain)) return;
  idle_copies_.push_back({key, bounce, stamp(key), blob_bytes(key)});
}

bool ExpertStore::continue_idle_copy() {
  for (auto& [key, bounce, first_stamp, left_bytes] : idle_copies_) {
    if (left_bytes == 0 || stamp(key) != first_stamp) continue;
    const i64 start = blob_bytes(key) - left_bytes, bytes = std::min(IDLE_COPY_BYTES, left_bytes);
    copy_uncached(setup_.arena + shared_[bounce].offset + start, setup_.arena + offset(key) + start, bytes);
    left_bytes -= bytes;
    return true;
  }
  return false;
}

int ExpertStore::finished_idle_copy(int layer) const {
  for (const IdleCopy& copy : idle_copies_) {
    if (is_finished(copy) && blob_bytes(copy.key) == setup_.layers[layer].blob_bytes) return copy.key;
  }
  return -1;
}

void ExpertStore::drop_idle_copy(int key) {
  std::erase_if(idle_copies_, [&](const IdleCopy& copy) { return copy.key == key; });
}
