// The kernels on the compiler's 128-bit vectors, for any little-endian machine. The primitives here define
// what the other instruction sets must provide. Some use NEON or SSE2, where compilers miss the
// instruction.
#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "kernels.h"

namespace ql::cpu::portable {
namespace {

constexpr int kLanes = 4;
constexpr int kTileTokens = 6;        // tokens in the tile kernel's registers
constexpr int kRowTokens = 2;         // and in the row kernel's
constexpr int kMostRowTokens = 4;     // beyond this the tile kernel is faster, on the usual formats
constexpr int kStreams = 2;           // weight rows that the row kernel reads side by side
constexpr bool kHasByteDot = false;   // whether `dot_planes` exists
constexpr bool kHasFusedDot = false;  // whether `dot_pairs` is one instruction

#include "vectors.h"

typedef uint16_t Shorts __attribute__((vector_size(8)));

QL_INLINE U32 widen_bytes(const void* source) {
  const uint8_t* bytes = static_cast<const uint8_t*>(source);
  return U32{bytes[0], bytes[1], bytes[2], bytes[3]};
}

QL_INLINE U32 widen_shorts(const void* source) { return __builtin_convertvector(load<Shorts>(source), U32); }

QL_INLINE U32 bytes_to_shorts(const void* source) {
#if defined(__SSE2__)
  return U32(_mm_unpacklo_epi8(_mm_loadl_epi64(static_cast<const __m128i*>(source)), _mm_setzero_si128()));
#else
  typedef uint8_t Bytes __attribute__((vector_size(8)));
  return U32(__builtin_convertvector(load<Bytes>(source), U16));
#endif
}

// Three bytes to each lane, below one of any value. Up to eight bytes after the last may be read.
QL_INLINE U32 widen_triples(const char* source) {
  return U32{load<uint32_t>(source), load<uint32_t>(source + 3), load<uint32_t>(source + 6),
             load<uint32_t>(source + 9)};
}

QL_INLINE void store_shorts(void* target, U32 values) {
  store(target, __builtin_convertvector(values, Shorts));
}

QL_INLINE F32 load_halves(const void* source) {
  const U32 bits = widen_shorts(source), magnitude = bits & 0x7FFF;
  const U32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? U32{} + (224 << 23) : U32{} + (112 << 23));
  const U32 subnormal = U32(to_float(magnitude) * 0x1p-24f);
  return F32((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Rounds to nearest even.
QL_INLINE void store_halves(void* target, F32 values) {
  const U32 bits = U32(values), magnitude = bits & 0x7FFFFFFF;
  // Adding 0.5 leaves a value below 2^-14 rounded to units of 2^-24, in the low bits.
  const U32 subnormal = U32(F32(magnitude) + 0.5f) & 0x7FF;
  const U32 normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const U32 beyond = magnitude > 0x7F800000 ? U32{} + 0x7E00 : U32{} + 0x7C00;
  const U32 half = magnitude < (113 << 23) ? subnormal : magnitude < (143 << 23) ? normal : beyond;
  store_shorts(target, half | (bits >> 16 & 0x8000));
}

// To the nearest integer, for magnitudes below 2^23.
QL_INLINE I32 round_to_int(F32 values) {
  const F32 shift = F32(U32(splat(0x1p23f)) | (U32(values) & 0x80000000));
  return __builtin_convertvector(values + shift - shift, I32);
}

QL_INLINE float sum_lanes(F32 values) { return (values[0] + values[2]) + (values[1] + values[3]); }

QL_INLINE int32_t largest_lane(I32 values) { return std::max({values[0], values[1], values[2], values[3]}); }

// Narrows two vectors to 16 bits. Of each eight entries, i and i + 4 share a lane.
QL_INLINE U32 pair_octets(U32 first, U32 second) { return (first & 0xFFFF) | second << 16; }

QL_INLINE void sum_streams(const F32* values, float (&sums)[kStreams]) {
  QL_UNROLL for (int s = 0; s < kStreams; ++s) sums[s] = sum_lanes(values[s]);
}

// Lane l takes values[picks[l]]. The picks rise from `first`, and each is taken by two lanes or more.
QL_INLINE F32 spread(const F32& values, int first, I32 picks) {
  const float* entries = reinterpret_cast<const float*>(&values);
  return picks == first ? splat(entries[first]) : splat(entries[first | 1]);
}

QL_INLINE U32 swap_middle_bytes(U32 words) {
  const U32 difference = (words ^ words >> 8) & 0xFF00;
  return words ^ difference ^ difference << 8;
}

// Lane l of words[i] takes word i of the kBytes at rows(l).
template <int kBytes, class Rows>
QL_INLINE void load_transposed(Rows rows, U32 (&words)[4]) {
  U32 units[4];
  QL_UNROLL for (int i = 0; i < 4; ++i) units[i] = load_unit<kBytes, U32>(rows(i));
#if defined(__SSE2__)
  __m128 a = __m128(units[0]), b = __m128(units[1]), c = __m128(units[2]), d = __m128(units[3]);
  _MM_TRANSPOSE4_PS(a, b, c, d);
  words[0] = U32(a), words[1] = U32(b), words[2] = U32(c), words[3] = U32(d);
#else
  QL_UNROLL for (int i = 0; i < 4; ++i) words[i] = U32{units[0][i], units[1][i], units[2][i], units[3][i]};
#endif
}

// Each lane of a and b holds two int16; adds both products to the lane's sum.
QL_INLINE U32 dot_pairs(U32 sums, U32 a, U32 b) {
#if defined(__aarch64__)
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  return sums +
         U32(vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right)));
#elif defined(__SSE2__)
  return in_register(sums + U32(_mm_madd_epi16(__m128i(a), __m128i(b))));  // see avx2.cpp
#else
  return sums + U32((I32(a << 16) >> 16) * (I32(b << 16) >> 16)) + U32((I32(a) >> 16) * (I32(b) >> 16));
#endif
}

// Per lane and stream s, the sum over planes p and fields f of 256^p times the dot product of the four
// unsigned bytes of fields[s][f] and the four signed bytes of vector p * kFields + f of x.
template <int kPlanes, int kFields>
void dot_planes(const U32 (&fields)[kStreams][kFields], const char* x, F32 (&dots)[kStreams]) = delete;

// Each lane of `words` holds eight 4-bit codes. pairs[i] takes the levels of codes i and i + 4.
#if defined(__aarch64__)
struct PairTable {
  uint8x16x2_t bytes;

  explicit PairTable(const int16_t* levels) : bytes(load<uint8x16x2_t>(levels)) {}

  QL_INLINE void lookup(U32 words, U32 (&pairs)[4]) const {
    QL_UNROLL for (int i = 0; i < 4; ++i) {
      pairs[i] = U32(vqtbl2q_u8(bytes, uint8x16_t((U16(words) >> 4 * i & 15) * 0x0202 + 0x0100)));
    }
  }
};
#else
struct PairTable {
  uint32_t both[256];  // by the code in each nibble

  explicit PairTable(const int16_t* levels) {
    for (int i = 0; i < 256; ++i)
      both[i] = uint16_t(levels[i & 15]) | uint32_t(uint16_t(levels[i >> 4])) << 16;
  }

  QL_INLINE void lookup(U32 words, U32 (&pairs)[4]) const {
    const U32 even = (words & 0x0F0F) | (words >> 12 & 0xF0F0),
              odd = (words >> 4 & 0x0F0F) | (words >> 16 & 0xF0F0);
    const U32 indices = even | odd << 16;
    QL_UNROLL for (int i = 0; i < 4; ++i) {
      const int shift = i % 2 * 16 + i / 2 * 8;
      pairs[i] = U32{both[indices[0] >> shift & 255], both[indices[1] >> shift & 255],
                     both[indices[2] >> shift & 255], both[indices[3] >> shift & 255]};
    }
  }
};
#endif

// levels[i] takes the level of code i.
struct FloatTable {
  float entries[16];

  explicit FloatTable(const float* levels) { std::memcpy(entries, levels, sizeof entries); }

  QL_INLINE void lookup(U32 words, F32 (&levels)[8]) const {
    QL_UNROLL for (int i = 0; i < 8; ++i) {
      levels[i] = F32{entries[words[0] >> 4 * i & 15], entries[words[1] >> 4 * i & 15],
                      entries[words[2] >> 4 * i & 15], entries[words[3] >> 4 * i & 15]};
    }
  }
};

#include "kernel_set.h"

}  // namespace
}  // namespace ql::cpu::portable

namespace ql::cpu {
extern const Kernels kPortable{"portable", portable::forward, portable::backward, portable::dequantize,
                               portable::describe};
}
