// The same kernel twice: with -DTWIN on CuTe's and CUDA's wrappers, and otherwise on ours. Equal machine code
// means equal instructions and operand orders.
#ifdef TWIN
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>
#endif

#include "ptx.cuh"

using namespace ql::cuda;

template <class To, class From>
__device__ To as(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

template <int>
__global__ void cute_twin(const uint4* in, u32* out) {
  extern __shared__ __align__(128) char shared_memory[];
  const u32 lane = threadIdx.x;
  const uint4 words = in[lane];
  const u32 b[2] = {words.x, words.y};
  u32 a[4];
  float c[4] = {as<float>(words.x), as<float>(words.y), as<float>(words.z), as<float>(words.w)};
  char* row = shared_memory + 16 * lane;
#ifdef TWIN
  auto& unit = *reinterpret_cast<cute::uint128_t*>(row);
  cute::SM80_CP_ASYNC_CACHEGLOBAL<cute::uint128_t>::copy(reinterpret_cast<const cute::uint128_t*>(in)[lane],
                                                         unit);
  cute::cp_async_fence();
  cute::cp_async_wait<2>();
  __syncthreads();
  cute::SM75_U32x4_LDSM_N::copy(unit, a[0], a[1], a[2], a[3]);
  cute::SM80_16x8x16_F32F16F16F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0],
                                          c[1], c[2], c[3]);
  cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0],
                                            c[1], c[2], c[3]);
  const u32 half =
      as<u32>(__hfma2(__floats2half2_rn(c[0], c[1]), as<half2>(b[0]), __high2half2(as<half2>(b[1]))));
  const u32 brain =
      as<u32>(__hfma2(__floats2bfloat162_rn(c[2], c[3]), as<nv_bfloat162>(half), as<nv_bfloat162>(b[1])));
  out[lane] = as<u32>(__half2float(__ushort_as_half(__dp4a(brain, b[0], b[1]))));
#else
  const u32 unit = __cvta_generic_to_shared(row);
  copy_async(unit, in + lane);
  commit_copies();
  wait_copies<2>();
  __syncthreads();
  load_matrices(a, unit);
  mma<kFloat16>(c, a, b);
  mma<kBFloat16>(c, a, b);
  const u32 half = fma_pair<kFloat16>(round_pair<kFloat16>(c[0], c[1]), b[0], repeat_half<1>(b[1]));
  const u32 brain = fma_pair<kBFloat16>(round_pair<kBFloat16>(c[2], c[3]), half, b[1]);
  out[lane] = as<u32>(widen_float16(dot_bytes(brain, b[0], b[1])));
#endif
}
