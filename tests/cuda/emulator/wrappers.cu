// Runs each wrapper of ptx.cuh once on a warp's inputs, so that a GPU, the emulator and CuTe can be compared.
#include "ptx.cuh"

namespace ql::cuda {

// Both are [word, lane]. tests/cuda/test_wrappers.py names the words.
struct Wrappers {
  const u32* inputs;
  u32* outputs;
};

template <Type kType>
__global__ void wrappers(const __grid_constant__ Wrappers call) {
  const int lane = threadIdx.x;
  u32 in[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) in[i] = call.inputs[32 * i + lane];
  u32* out = call.outputs + lane;
  auto put = [&](u32 value) { *out = value, out += 32; };
  auto put_four = [&](const u32(&v)[4]) { put(v[0]), put(v[1]), put(v[2]), put(v[3]); };

  float c[4] = {__uint_as_float(in[6]), __uint_as_float(in[7]), __uint_as_float(in[8]),
                __uint_as_float(in[9])};
  mma<kType>(c, {in[0], in[1], in[2], in[3]}, {in[4], in[5]});
  put_four({__float_as_uint(c[0]), __float_as_uint(c[1]), __float_as_uint(c[2]), __float_as_uint(c[3])});

  const u32 base = shared_base(), other = (7 * lane + 3) % 32;
  u32 v[4];
  prefetch_to_l2(call.inputs + lane);
  store_shared(base + 512 + 16 * lane, {~0u, ~0u, ~0u, ~0u});
  __syncthreads();
  copy_async(base + 16 * lane, call.inputs + 4 * lane);
  commit_copies();
  copy_async_or_zero(base + 512 + 16 * lane, call.inputs + 4 * lane, lane % 3);
  commit_copies();
  wait_copies<1>();
  __syncthreads();
  load_matrices(v, base + 16 * other);
  put_four(v);
  wait_copies<0>();
  __syncthreads();
  load_shared(v, base + 512 + 16 * other);
  put_four(v);

  __syncthreads();
  store_shared(base + 16 * lane, {in[10], in[11], in[12], in[13]});
  store_shared(base + 16 * lane + 4, in[0]);
  store_shared(base + 16 * lane + 10, u16(in[1]));
  __syncthreads();
  load_shared(v, base + 16 * other);
  put_four(v);
  put(load_shared(base + 4 * other));

  put(mask_and_flip(in[10], in[11], in[12]));
  put(dot_bytes(in[10], in[11], in[12]));
  put(join_halves<0>(in[10], in[11]));
  put(join_halves<1>(in[10], in[11]));
  put(repeat_half<0>(in[10]));
  put(repeat_half<1>(in[10]));
  put(fma_pair<kType>(in[13], in[14], in[15]));
  put(round_pair<kType>(__uint_as_float(in[10]), __uint_as_float(in[11])));
  put(__float_as_uint(widen_float16(u16(in[13] & 0xbfff))));
  put(__float_as_uint(shuffle(__uint_as_float(in[10]), other)));
}

}  // namespace ql::cuda
