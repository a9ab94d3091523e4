// The op of gated_read.h, in two steps. STREAMS, WIDTH, RANK, DOWN_WARPS, UP_ROWS and EPILOGUE (whether
// any matrix has one) are set at compile time.
//   down  multiplies each stream by its part of `down` and `inject`. The norm's factor is applied afterwards,
//         so that no product waits for a sum of squares.
//   up    adds the streams' products, multiplies them by `up`, and gates the streams. Both steps apply the
//         pending write, but only this one stores it, as here no two blocks read the same columns.
// Small and large batches add the same numbers in the same order.
#include "kernels/cuda/gated_read_down.cuh"
#include "kernels/cuda/gated_read_up.cuh"
