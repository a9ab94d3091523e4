// What the CPU tier knows of a stage that it serves.
// Python reads this header.
#pragma once

#include "kernels/offload/exchange.h"

struct MissClient {
  const Exchange* exchange;
  const ExpertLayer* layers;
  const u8* arena;
  u32 hint;  // the number of the last one that was followed

  ExchangeHeader& header() const { return *exchange->header; }
  bool has_misses() const {
    return peek(header().assigned) != peek(header().computed) && !exchange->failed();
  }
  u32 latest_hint() const { return __atomic_load_n(&header().hint.number, __ATOMIC_ACQUIRE); }
};
