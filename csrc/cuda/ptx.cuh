// Every PTX instruction that the kernels use, one wrapper each. Nothing else in this folder holds assembly,
// so the same kernels build for the host against the emulator's version of this file (tests/cuda/emulator).
#ifndef QL_PTX
#define QL_PTX

#include "arguments.cuh"

#define QL_DEVICE __device__ __forceinline__

namespace ql::cuda {

// Shared memory is addressed by 32-bit integers that count from here.
QL_DEVICE u32 shared_base() {
  extern __shared__ __align__(128) char shared_memory[];
  return u32(__cvta_generic_to_shared(shared_memory));
}

QL_DEVICE u32 load_shared(u32 address) {
  u32 value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

QL_DEVICE void load_shared(u32 (&v)[4], u32 address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "r"(address)
               : "memory");
}

QL_DEVICE void store_shared(u32 address, u16 value) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
}

QL_DEVICE void store_shared(u32 address, u32 value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

QL_DEVICE void store_shared(u32 address, const u32 (&v)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v[0]), "r"(v[1]), "r"(v[2]),
               "r"(v[3])
               : "memory");
}

// Lane l names a row of 16 bytes. v[j] becomes word l % 4 of the row that lane 8 * j + l / 4 named.
QL_DEVICE void load_matrices(u32 (&v)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "r"(address)
               : "memory");
}

// Starts a copy of 16 bytes that bypasses L1. L2 fetches the 256 around them, which later stages will want.
QL_DEVICE void copy_async(u32 address, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}

// The same if `present`; otherwise it reads nothing and writes zeros.
QL_DEVICE void copy_async_or_zero(u32 address, const void* source, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(address),
      "l"(source), "r"(u32(present))
      : "memory");
}

QL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once this thread's copies have landed, but for the latest `kPending` commits.
template <int kPending>
QL_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

QL_DEVICE void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// Programmatic dependent launch: lets the stream's next kernel start, then waits for the end of the previous.
QL_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// c[16, 8] += a[16, 16] b[16, 8]. With r = lane / 4 and t = lane % 4, a[i] holds row r + 8 * (i % 2) and b[j]
// column r, at the two k from 2t + 8 * (i / 2) and 2t + 8j; c[i] is row r + 8 * (i / 2), column 2t + i % 2.
template <Type kType>
QL_DEVICE void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define QL_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kType == kFloat16) {
    QL_MMA("f16");
  } else {
    QL_MMA("bf16");
  }
#undef QL_MMA
}

// (value & mask) ^ bits in one instruction, where the compiler would spend two on two constants.
QL_DEVICE u32 mask_and_flip(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// sum + the dot product of two words' unsigned bytes.
QL_DEVICE u32 dot_bytes(u32 a, u32 b, u32 sum) {
  u32 result;
  asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum));
  return result;
}

// Half `kHalf` of `low` below the same half of `high`.
template <int kHalf>
QL_DEVICE u32 join_halves(u32 low, u32 high) {
  return __byte_perm(low, high, kHalf ? 0x7632 : 0x5410);
}

// join_halves(pair, pair), in a form that becomes a free modifier of the instruction that reads it.
template <int kHalf>
QL_DEVICE u32 repeat_half(u32 pair) {
  u32 result;
  asm("{ .reg .b16 h0, h1; mov.b32 {h0, h1}, %1; mov.b32 %0, {h%2, h%2}; }"
      : "=r"(result)
      : "r"(pair), "n"(kHalf));
  return result;
}

// a * b + c on both halves, with one rounding.
template <Type kType>
QL_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (kType == kFloat16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <Type kType>
QL_DEVICE u32 round_pair(float low, float high) {
  u32 result;
  if constexpr (kType == kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  }
  return result;
}

QL_DEVICE float widen_float16(u16 bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

QL_DEVICE float shuffle(float value, int lane) { return __shfl_sync(~0u, value, lane); }

}  // namespace ql::cuda

#endif
