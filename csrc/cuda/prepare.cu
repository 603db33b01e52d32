// The one launch that may precede a matmul. It multiplies x by every LoRA A factor of the call, in float32,
// and puts x in stored order where there are too many tokens for each matmul block to gather them itself.
#include "values.cuh"

namespace ql::cuda {

// Four values of a row in one load. They stay packed until they are used, so that no load waits for another.
struct Quartet {
  u32 words[4] = {};

  QL_DEVICE void load(const char* row, Type type, int index) {
    if (type == kFloat32) {
      const Vector<u32, 4> all = reinterpret_cast<const Vector<u32, 4>*>(row)[index / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = all.v[i];
    } else {
      const Vector<u32, 2> pairs = reinterpret_cast<const Vector<u32, 2>*>(row)[index / 4];
      words[0] = pairs.v[0];
      words[1] = pairs.v[1];
    }
  }

  QL_DEVICE float at(int i, Type type) const {
    return widen(type == kFloat32 ? words[i] : words[i / 2] >> 16 * (i % 2), type);
  }
};

// A block takes kRanks rows of A and kTokens of x, and keeps kDepth loads of each in flight. Rows past the
// end repeat the last. Its sums go through lanes, then warps, in a fixed order.
template <Type kType, int kRanks, int kTokens, int kDepth>
QL_DEVICE void shrink(const Prepare& call, const Preparation& job, int first_rank, int first_token) {
  const Type type = job.lora_a.type;
  auto a_row = [&](int q) {
    return job.lora_a.data + i64(min(first_rank + q, job.rank - 1)) * call.inputs * size_of(type);
  };
  auto x_row = [&](int m) {
    return reinterpret_cast<const char*>(call.x + i64(min(first_token + m, call.tokens - 1)) * call.inputs);
  };
  // Both ways of loading add in the same order, so the result does not depend on where A starts.
  float sums[kRanks * kTokens] = {};
  if (call.inputs % 4 == 0 && reinterpret_cast<i64>(job.lora_a.data) % 16 == 0) {
    auto add_up = [&](Type a_type) {
#pragma unroll 1
      for (int first = 4 * threadIdx.x; first < call.inputs; first += 4 * kPrepareThreads * kDepth) {
        Quartet a[kDepth][kRanks], x[kDepth][kTokens];
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          const int index = min(first + 4 * kPrepareThreads * d, call.inputs - 4);
#pragma unroll
          for (int q = 0; q < kRanks; ++q) a[d][q].load(a_row(q), a_type, index);
#pragma unroll
          for (int m = 0; m < kTokens; ++m) x[d][m].load(x_row(m), kType, index);
        }
#pragma unroll
        for (int i = 0; i < 4 * kDepth; ++i) {
          const bool inside = first + 4 * kPrepareThreads * (i / 4) < call.inputs;
#pragma unroll
          for (int s = 0; s < kRanks * kTokens; ++s) {
            const float factor = a[i / 4][s / kTokens].at(i % 4, a_type);
            sums[s] = inside ? fmaf(factor, x[i / 4][s % kTokens].at(i % 4, kType), sums[s]) : sums[s];
          }
        }
      }
    };
    type == kFloat32 ? add_up(kFloat32) : add_up(type == kFloat16 ? kFloat16 : kBFloat16);
  } else {
#pragma unroll 1
    for (int k = 4 * threadIdx.x; k < call.inputs; k += k % 4 < 3 ? 1 : 4 * kPrepareThreads - 3) {
#pragma unroll
      for (int s = 0; s < kRanks * kTokens; ++s) {
        const float factor = widen(load_bits(a_row(s / kTokens), type, k), type);
        sums[s] = fmaf(factor, widen(load_bits(x_row(s % kTokens), kType, k), kType), sums[s]);
      }
    }
  }

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int s = 0; s < kRanks * kTokens; ++s) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) sums[s] += shuffle(sums[s], lane ^ distance);
    if (lane == 0) store_shared(shared_base() + 4 * (warp * kRanks * kTokens + s), __float_as_uint(sums[s]));
  }
  __syncthreads();
  const int s = threadIdx.x, q = first_rank + s / kTokens, token = first_token + s % kTokens;
  if (s >= kRanks * kTokens || q >= job.rank || token >= call.tokens) return;
  float sum = 0;
#pragma unroll
  for (int w = 0; w < kPrepareThreads / 32; ++w) {
    sum += __uint_as_float(load_shared(shared_base() + 4 * (w * kRanks * kTokens + s)));
  }
  job.hidden[i64(token) * job.rank + q] = sum * job.lora_scale;
}

QL_DEVICE void gather(const Prepare& call, const Preparation& job, int block, int first_token) {
  const int position = block * kGatherPositions + 4 * threadIdx.x;
  if (position >= job.width) return;
  int columns[4] = {position, position + 1, position + 2, position + 3};
  find_columns(columns, job.columns, job.width, call.inputs);
  Vector<u16, 4> values[kPrepareTokens];
#pragma unroll
  for (int m = 0; m < kPrepareTokens; ++m) {
    const u16* row = call.x + i64(min(first_token + m, call.tokens - 1)) * call.inputs;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[m].v[i] = columns[i] < 0 ? 0 : row[columns[i]];
  }
#pragma unroll
  for (int m = 0; m < kPrepareTokens; ++m) {
    u16* target = job.gathered + i64(first_token + m) * job.width + position;
    if (first_token + m < call.tokens) *reinterpret_cast<Vector<u16, 4>*>(target) = values[m];
  }
}

// blockIdx.x counts through the jobs' blocks, and blockIdx.y through the tokens.
template <Type kType>
__global__ void __launch_bounds__(kPrepareThreads, 1) prepare(const __grid_constant__ Prepare call) {
  if (call.overlaps) await_previous_kernel();
  int index = 0;
  while (index + 1 < call.job_count && int(blockIdx.x) >= call.jobs[index + 1].first_block) ++index;
  const Preparation& job = call.jobs[index];
  const int block = blockIdx.x - job.first_block, first_token = kPrepareTokens * blockIdx.y;
  if (!job.lora_a.data) {
    gather(call, job, block, first_token);
  } else if (call.block_ranks == 1) {
    // With few tokens only latency counts: many blocks, each with a whole row in flight.
    shrink<kType, 1, kPrepareTokens, 4>(call, job, block, first_token);
  } else {
    shrink<kType, kPrepareRanks, kPrepareTokens, 2>(call, job, kPrepareRanks * block, first_token);
  }
}

}  // namespace ql::cuda
