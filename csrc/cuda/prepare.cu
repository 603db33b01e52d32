// The one launch that may precede a matmul. It multiplies x by every LoRA A factor of the call, in float32,
// and puts x in stored order where there are too many tokens for each matmul block to gather them itself.
#include "values.cuh"

namespace ql::cuda {

// Four values from `index` on, as one load where the row allows it; zeros past the row's end.
QL_DEVICE void load_four(u32 (&bits)[4], const char* row, Type type, int index, int end, bool aligned) {
  if (aligned && index < end && type == kFloat32) {
    const Vector<u32, 4> words = reinterpret_cast<const Vector<u32, 4>*>(row)[index / 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = words.v[i];
  } else if (aligned && index < end) {
    const Vector<u16, 4> halves = reinterpret_cast<const Vector<u16, 4>*>(row)[index / 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = halves.v[i];
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = index + i < end ? load_bits(row, type, index + i) : 0;
  }
}

// A block takes kRanks rows of A and kTokens of x, and keeps kDepth loads of each in flight. Rows past the
// end repeat the last. Its sums go through lanes, then warps, in a fixed order.
template <Type kType, int kRanks, int kTokens, int kDepth>
QL_DEVICE void shrink(const Prepare& call, const Preparation& job, int first_rank, int first_token) {
  const Type type = job.lora_a.type;
  const bool aligned = call.inputs % 4 == 0 && reinterpret_cast<i64>(job.lora_a.data) % 16 == 0;
  float sums[kRanks * kTokens] = {};
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < call.inputs; first += 4 * kPrepareThreads * kDepth) {
    u32 a[kDepth][kRanks][4], x[kDepth][kTokens][4];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const int index = first + 4 * kPrepareThreads * d;
#pragma unroll
      for (int q = 0; q < kRanks; ++q) {
        const i64 row = i64(min(first_rank + q, job.rank - 1)) * call.inputs;
        load_four(a[d][q], job.lora_a.data + row * size_of(type), type, index, call.inputs, aligned);
      }
#pragma unroll
      for (int m = 0; m < kTokens; ++m) {
        const u16* row = call.x + i64(min(first_token + m, call.tokens - 1)) * call.inputs;
        load_four(x[d][m], reinterpret_cast<const char*>(row), kType, index, call.inputs, aligned);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kDepth; ++i) {
#pragma unroll
      for (int s = 0; s < kRanks * kTokens; ++s) {
        sums[s] += widen(a[i / 4][s / kTokens][i % 4], type) * widen(x[i / 4][s % kTokens][i % 4], kType);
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
  int columns[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) columns[i] = column_of(job.columns, position + i, job.width, call.inputs);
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
