// The kernels on AVX-512 with VNNI. portable.cpp says what each primitive does.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

QL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace ql::cpu::avx512 {
namespace {

constexpr int kLanes = 16;
constexpr int kTileTokens = 12;
constexpr int kRowTokens = 4, kMostRowTokens = 10;
constexpr int kStreams = 4;
constexpr bool kHasByteDot = true;
constexpr bool kHasFusedDot = true;

#include "vectors.h"

using Raw = __m512i;

QL_INLINE U32 widen_bytes(const void* source) { return U32(_mm512_cvtepu8_epi32(load<__m128i>(source))); }
QL_INLINE U32 widen_shorts(const void* source) { return U32(_mm512_cvtepu16_epi32(load<__m256i>(source))); }
QL_INLINE U32 bytes_to_shorts(const void* source) { return U32(_mm512_cvtepu8_epi16(load<__m256i>(source))); }
QL_INLINE U32 widen_triples(const char* source) {
  const Raw words =
      _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(source)), load<__m256i>(source + 24), 1);
  const Raw units =
      _mm512_permutexvar_epi32(Raw(I32{0, 1, 2, 0, 3, 4, 5, 0, 8, 9, 10, 0, 11, 12, 13, 0}), words);
  const __m128i order = _mm_setr_epi8(0, 1, 2, 2, 3, 4, 5, 5, 6, 7, 8, 8, 9, 10, 11, 11);
  return U32(_mm512_shuffle_epi8(units, _mm512_broadcast_i32x4(order)));
}
QL_INLINE F32 load_halves(const void* source) { return F32(_mm512_cvtph_ps(load<__m256i>(source))); }

QL_INLINE void store_halves(void* target, F32 values) {
  store(target, _mm512_cvtps_ph(__m512(values), _MM_FROUND_TO_NEAREST_INT));
}

QL_INLINE void store_shorts(void* target, U32 values) { store(target, _mm512_cvtepi32_epi16(Raw(values))); }
QL_INLINE I32 round_to_int(F32 values) { return I32(_mm512_cvtps_epi32(__m512(values))); }
QL_INLINE float sum_lanes(F32 values) { return _mm512_reduce_add_ps(__m512(values)); }

QL_INLINE int32_t largest_lane(I32 values) { return _mm512_reduce_max_epi32(Raw(values)); }

QL_INLINE U32 pair_octets(U32 first, U32 second) {
  const I32 low = 2 * (lane_numbers() + (lane_numbers() & 12));  // as an index of 16-bit entries
  return U32(_mm512_permutex2var_epi16(Raw(first), Raw(low | (low + 8) << 16), Raw(second)));
}

QL_INLINE void sum_streams(const F32* values, float (&sums)[kStreams]) {
  const auto merge = [](F32 a, F32 b)
                         QL_INLINE_LAMBDA { return _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b); };
  const __m512 all = merge(merge(values[0], values[2]), merge(values[1], values[3]));
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  store(sums, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
}

QL_INLINE F32 spread(const F32& values, int, I32 picks) {
  return F32(_mm512_permutexvar_ps(Raw(picks), __m512(values)));
}

QL_INLINE U32 swap_middle_bytes(U32 words) {
  const __m128i order = _mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
  return U32(_mm512_shuffle_epi8(Raw(words), _mm512_broadcast_i32x4(order)));
}

template <int kBytes, class Rows>
QL_INLINE void load_transposed(Rows rows, U32 (&words)[4]) {
  Raw units[4];
  QL_UNROLL for (int i = 0; i < 4; ++i) {
    units[i] = _mm512_castsi128_si512((load_unit<kBytes, __m128i>(rows(i))));
    units[i] = _mm512_inserti32x4(units[i], (load_unit<kBytes, __m128i>(rows(4 + i))), 1);
    units[i] = _mm512_inserti32x4(units[i], (load_unit<kBytes, __m128i>(rows(8 + i))), 2);
    units[i] = _mm512_inserti32x4(units[i], (load_unit<kBytes, __m128i>(rows(12 + i))), 3);
  }
  QL_UNROLL for (int half = 0; half < 2; ++half) {
    const Raw a =
        half ? _mm512_unpackhi_epi32(units[0], units[1]) : _mm512_unpacklo_epi32(units[0], units[1]);
    const Raw b =
        half ? _mm512_unpackhi_epi32(units[2], units[3]) : _mm512_unpacklo_epi32(units[2], units[3]);
    words[2 * half] = U32(_mm512_unpacklo_epi64(a, b));
    words[2 * half + 1] = U32(_mm512_unpackhi_epi64(a, b));
  }
}

QL_INLINE U32 dot_pairs(U32 sums, U32 a, U32 b) {
  return U32(_mm512_dpwssd_epi32(Raw(sums), Raw(a), Raw(b)));
}

template <int kPlanes, int kFields>
QL_INLINE void dot_planes(const U32 (&fields)[kStreams][kFields], const char* x, F32 (&dots)[kStreams]) {
  U32 sums[kStreams] = {};
  QL_UNROLL for (int plane = kPlanes - 1; plane >= 0; --plane) {
    QL_UNROLL for (int f = 0; f < kFields; ++f) {
      const U32 input = in_register(load<U32>(x + (plane * kFields + f) * kVectorBytes));
      QL_UNROLL for (int s = 0; s < kStreams; ++s) {
        sums[s] = U32(_mm512_dpbusd_epi32(Raw(f ? sums[s] : sums[s] << 8), Raw(fields[s][f]), Raw(input)));
      }
    }
  }
  QL_UNROLL for (int s = 0; s < kStreams; ++s) dots[s] = to_float(I32(sums[s]));
}

// The permutes ignore the high bits of an index, so codes need no mask. The one for 16-bit entries reads five
// bits, and so holds the table twice.
struct PairTable {
  Raw entries;

  explicit PairTable(const int16_t* levels) : entries(_mm512_broadcast_i64x4(load<__m256i>(levels))) {}

  QL_INLINE void lookup(U32 words, U32 (&pairs)[4]) const {
    QL_UNROLL for (int i = 0; i < 4; ++i) pairs[i] =
        U32(_mm512_permutexvar_epi16(Raw(words >> 4 * i), entries));
  }
};

struct FloatTable {
  __m512 entries;

  explicit FloatTable(const float* levels) : entries(load<__m512>(levels)) {}

  QL_INLINE void lookup(U32 words, F32 (&levels)[8]) const {
    QL_UNROLL for (int i = 0; i < 8; ++i) levels[i] =
        F32(_mm512_permutexvar_ps(Raw(words >> 4 * i), entries));
  }
};

#include "kernel_set.h"

}  // namespace
}  // namespace ql::cpu::avx512
QL_END_TARGET

namespace ql::cpu {
extern const Kernels kAvx512{"avx512", avx512::forward, avx512::backward, avx512::dequantize,
                             avx512::describe};
}
#endif
