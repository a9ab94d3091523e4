// What the host thread of a CUDA helper works with.
// Python reads this header.
#pragma once

#include "kernels/offload/helper_loop.h"
#include "kernels/offload/helper_round.h"

constexpr int HELPER_STREAMS = 2, GRAPH_SIZES = 4;

// cuda/helper.py fills it in.
struct CudaHelperSetup {
  // The driver's, so that this library need not link with it.
  int (*launch_graph)(void* graph, void* stream);
  int (*copy_to_device)(void* target, const void* source, u64 bytes, void* stream);
  int (*query_stream)(void* stream);

  const HelperMemory* memory;
  void** graphs;  // [layers][GRAPH_SIZES][HELPER_STREAMS]
  void* fill_stream;
  void* stream[HELPER_STREAMS];
  Round* round[HELPER_STREAMS];
  int most_rows[GRAPH_SIZES];   // of a batch, for each size of graph
  int piece_rows[GRAPH_SIZES];  // the most entries of a piece
  int error;                    // the driver's first
};
