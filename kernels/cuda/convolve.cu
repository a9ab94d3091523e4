// A causal convolution of each channel.
#include "kernels/cuda/mixers.cuh"

// Only a segment's first tile reaches back into the history, so its threads may also replace that.
static_assert(CONVOLUTION_TILE >= (TAPS - 1) * MAX_DILATION);

// Grid: [channels, four a thread][tiles of a segment's rows, strided][segments].
KERNEL(128) convolve(const ConvolveArgs args, const Batch* batch) {
  const int channel = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  float4 taps[TAPS];
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++)
    taps[tap] = load4(args.taps + tap * args.channels + channel % args.channels);
  await_previous_kernel();
  const Segment segment = batch->segment[blockIdx.z];
  if (blockIdx.z >= batch->segments || channel >= args.channels) return;
  const ConvolutionRows rows(args, segment, batch->row[segment.first]);
  const auto input = [&](int row) { return rows[row] ? load4(rows[row] + channel) : float4{}; };
  for (int first = blockIdx.y * CONVOLUTION_TILE; first < segment.rows;
       first += gridDim.y * CONVOLUTION_TILE) {
    for (int row = first; row < min(segment.rows, first + CONVOLUTION_TILE); row++) {
      float4 inputs[TAPS];
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) inputs[tap] = input(row - (TAPS - 1 - tap) * args.dilation);
      store4(args.out + i64(segment.first + row) * args.channels + channel,
             convolved(args, channel, taps, inputs));
      if (args.journal && row >= segment.kept) {
        store4(args.journal + (segment.line + row - segment.kept) * args.channels + channel,
               inputs[TAPS - 1]);
      }
    }
  }
  if (blockIdx.y > 0 || segment.kept == 0) return;
  for (int first = 0; first < rows.reach; first += TAPS - 1) {
    float4 lines[TAPS - 1];
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) lines[i] = input(segment.kept - rows.reach + first + i);
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) store4(rows.history + (first + i) * args.channels + channel, lines[i]);
  }
}
