// What the CPU tier knows of a stage that it serves.
// Python reads this header.
#pragma once

#include "kernels/offload/exchange.h"

struct MissClient {
  const Exchange* exchange;
  const ExpertLayer* layers;
  const u8* arena;
  u64 hint;  // the last that was followed

  ExchangeHeader& header() const { return *exchange->header; }
  bool has_misses() const { return peek(header().assigned) != peek(header().computed); }
  u64 latest_hint() const { return __atomic_load_n(&header().hint, __ATOMIC_ACQUIRE); }
  const u8* blob(const ExpertLayer& layer, int expert) const {
    return arena + layer.offset + expert * layer.blob_bytes;
  }
};
