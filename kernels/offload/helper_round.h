// A round is as many entries as a CUDA helper computes with one graph launch. It lies in pinned RAM.
// Python reads this header.
#pragma once

#include "kernels/graph/types.h"
#include "shm/doorbell.h"

constexpr int ROUND_ENTRIES = 4096;

// On the GPU's clock.
struct alignas(16) RoundTimes {
  i64 take_ns, taken_ns, return_ns, returned_ns;
};

// Some entries of one expert, like the Item of cuda/work.h.
struct alignas(16) RoundPiece {
  i64 blob;
  int first;  // in the round
  int count;
};

struct Round {
  Doorbell returned;   // the GPU sets it to `number`
  const u8* operands;  // [rows][operand bytes]
  float* results;      // [the batch's entries][hidden]
  int entries;
  int pieces;
  int top_k;
  u32 number;
  RoundTimes times;  // the GPU writes them
  RoundPiece piece[ROUND_ENTRIES];
  int entry[ROUND_ENTRIES];  // of the batch
};
