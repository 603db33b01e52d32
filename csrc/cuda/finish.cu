// Adds the matmul's float32 partial sums in the order of their splits, and gates them.
//
// A launch of its own costs about what a last-arriving block would, and needs no counters that outlive the
// call, so streams and graphs cannot disturb each other.
#include "epilogue.cuh"

namespace ql::cuda {

// The grid is (outputs / 4 / kFinishThreads, tokens, results).
template <Type kType>
__global__ void __launch_bounds__(kFinishThreads) finish(const __grid_constant__ Finish call) {
  if (call.overlaps) await_previous_kernel();
  const int row = 4 * (blockIdx.x * kFinishThreads + threadIdx.x), token = blockIdx.y;
  const Output& output = call.outputs[blockIdx.z];
  if (row >= output.outputs) return;

  auto total = [&](const Output& source) {
    Four sums = {};
#pragma unroll 4
    for (int split = 0; split < source.splits; ++split) {
      const Four part = partials_at(source, split, call.tokens, token, row);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.v[i] += part.v[i];
    }
    return sums;
  };
  Four sums = total(output);
  if (call.gate != kNoGate) sums = gated(sums, total(call.outputs[1]), call.gate);
  store_result<kType>(output, token, row, sums);
}

}  // namespace ql::cuda
