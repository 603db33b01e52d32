// Takes the place of csrc/cuda/ptx.cuh and of CUDA's built-ins, so that the kernels build for the host.
#define QL_PTX

#include <math.h>
#include <string.h>

#include "arguments.cuh"
#include "machine.h"

#define QL_DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size
#define QL_SITE emulator::Site site = {__builtin_FILE(), __builtin_LINE()}

namespace ql::cuda {

inline int min(int a, int b) { return a < b ? a : b; }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline void __syncthreads(QL_SITE) { emulator::barrier(site); }

inline u32 shared_base() { return emulator::kSharedBase; }

inline u32 load_shared(u32 address, QL_SITE) {
  u32 value;
  emulator::load_shared(&value, address, 4, site);
  return value;
}

inline void load_shared(u32 (&v)[4], u32 address, QL_SITE) { emulator::load_shared(v, address, 16, site); }
inline void store_shared(u32 address, u16 value, QL_SITE) {
  emulator::store_shared(address, &value, 2, site);
}
inline void store_shared(u32 address, u32 value, QL_SITE) {
  emulator::store_shared(address, &value, 4, site);
}
inline void store_shared(u32 address, const u32 (&v)[4], QL_SITE) {
  emulator::store_shared(address, v, 16, site);
}
inline void load_matrices(u32 (&v)[4], u32 address, QL_SITE) { emulator::load_matrices(v, address, site); }

// The reads of global memory stand here, where the sanitizers see them.
inline void copy_async_or_zero(u32 address, const void* source, bool present) {
  struct alignas(16) Unit {
    u32 words[4];
  } unit = {};
  if (present) unit = *static_cast<const Unit*>(source);
  emulator::copy_async(address, &unit);
}

inline void copy_async(u32 address, const void* source) { copy_async_or_zero(address, source, true); }

inline void prefetch_to_l2(const void* source) {
  *static_cast<const volatile char*>(source);
  emulator::note_prefetch(source);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_copies(QL_SITE) {
  emulator::wait_copies(kPending, site);
}

inline void await_previous_kernel() { emulator::await_previous_kernel(); }

template <Type kType>
void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  emulator::mma(kType == kBFloat16, c, a, b);
}

inline u32 mask_and_flip(u32 value, u32 mask, u32 bits) { return (value & mask) ^ bits; }

inline u32 dot_bytes(u32 a, u32 b, u32 sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}

template <int kHalf>
u32 join_halves(u32 low, u32 high) {
  return u16(low >> 16 * kHalf) | high >> 16 * kHalf << 16;
}

template <int kHalf>
u32 repeat_half(u32 pair) {
  return join_halves<kHalf>(pair, pair);
}

template <Type kType>
u32 fma_pair(u32 a, u32 b, u32 c) {
  auto half = [&](int shift) -> u32 {
    auto value = [&](u32 pair) -> double { return emulator::widen(kType == kBFloat16, pair >> shift); };
    return emulator::narrow(kType == kBFloat16, value(a) * value(b) + value(c));
  };
  return half(0) | half(16) << 16;
}

template <Type kType>
u32 round_pair(float low, float high) {
  return emulator::narrow(kType == kBFloat16, low) | u32(emulator::narrow(kType == kBFloat16, high)) << 16;
}

inline float widen_float16(u16 bits) { return emulator::widen(false, bits); }
inline float shuffle(float value, int lane) {
  return __uint_as_float(emulator::shuffle(__float_as_uint(value), lane));
}

template <auto kKernel, class Argument>
bool add_kernel(const char* name, void (*)(Argument)) {
  emulator::kernels()[name] = [](const void* argument) { kKernel(*static_cast<const Argument*>(argument)); };
  return true;
}

}  // namespace ql::cuda
