// The start and the end of a matmul warp's sums. Bias and LoRA are their first values, and cost little
// because the ring is filling meanwhile.
#pragma once

#include "warp.cuh"

namespace ql::cuda {

// The warps along K, in every split, take LoRA's ranks in turn. The first also takes the bias.
template <class V>
QL_DEVICE void MatmulWarp<V>::add_bias_and_lora(Sums& totals) const {
  const int turn = blockIdx.z * k_warps + k_warp;
  float column[4];
  if (segment.bias.data && turn == 0) {
    load_floats(column, segment.bias.data, segment.bias.type, {row_of(0), row_of(1), row_of(2), row_of(3)});
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) totals.at(i / 8, i / 2 % 4, i % 2) += column[i / 2 % 4];
  }
  const i64 rank = segment.rank;
#pragma unroll 1
  for (int q = turn; q < rank; q += gridDim.z * k_warps) {
    float hidden[2 * kTiles];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      hidden[i] = segment.hidden[(first_token + min(8 * (i / 2) + 2 * t + i % 2, tokens - 1)) * rank + q];
    }
    load_floats(column, segment.lora_b.data, segment.lora_b.type,
                {row_of(0) * rank + q, row_of(1) * rank + q, row_of(2) * rank + q, row_of(3) * rank + q});
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) {
      totals.at(i / 8, i / 2 % 4, i % 2) += column[i / 2 % 4] * hidden[2 * (i / 8) + i % 2];
    }
  }
}

// The sums take the ring's place, and leave the notes that slower warps have yet to read.
template <class V>
QL_DEVICE u32 MatmulWarp<V>::sums_at() const {
  return base + (D::kSumsX ? schedule.codes_at : 0);
}

// Four outputs of one token, added over the warps along K in their order.
template <class V>
QL_DEVICE Four MatmulWarp<V>::sum_warps(int of_row_warp, int token) const {
  Four sums = {};
#pragma unroll 2
  for (int k = 0; k < k_warps; ++k) {
    u32 part[4];
    load_shared(part,
                sums_at() + ((of_row_warp * k_warps + k) * tokens + token) * kSumBytes + 16 * (lane % 8));
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.v[i] += __uint_as_float(part[i]);
  }
  return sums;
}

template <class V>
QL_DEVICE void MatmulWarp<V>::write_results(Sums& totals) const {
#pragma unroll
  for (int i = 0; i < 8 * kTiles; ++i) {
    const int j = i % 4, e = i / 4 % 2, token = 8 * (i / 8) + 2 * t + e;
    const u32 target = sums_at() + (warp * tokens + token) * kSumBytes + 4 * (r + 8 * j);
    if (token < tokens) store_shared(target, __float_as_uint(totals.at(i / 8, j, e)));
  }
  __syncthreads();
  const int row = first_row + 4 * (lane % 8);
  if (row >= weight.outputs) return;
#pragma unroll 1
  for (int token = 4 * (side * k_warps + k_warp) + lane / 8; token < tokens;
       token += 4 * k_warps << schedule.paired) {
    Four sums = sum_warps(row_warp - side, token);
    if (schedule.paired) sums = gated(sums, sum_warps(row_warp - side + 1, token), call.gate);
    if (segment.output.partials) {
      partials_at(segment.output, blockIdx.z, call.tokens, first_token + token, row) = sums;
    } else {
      store_result<kType>(segment.output, first_token + token, row, sums);
    }
  }
}

}  // namespace ql::cuda
