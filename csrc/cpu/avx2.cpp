// The kernels on AVX2, FMA and F16C. portable.cpp says what each primitive does.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

QL_BEGIN_TARGET("avx2,fma,f16c")
namespace ql::cpu::avx2 {
namespace {

constexpr int kLanes = 8;
constexpr int kTileTokens = 6;
constexpr int kRowTokens = 3, kMostRowTokens = 4;
constexpr int kStreams = 2;
constexpr bool kHasByteDot = true;
constexpr bool kHasFusedDot = false;

#include "vectors.h"

using Raw = __m256i;

QL_INLINE U32 widen_bytes(const void* source) {
  return U32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
}
QL_INLINE U32 widen_shorts(const void* source) { return U32(_mm256_cvtepu16_epi32(load<__m128i>(source))); }
QL_INLINE U32 bytes_to_shorts(const void* source) { return U32(_mm256_cvtepu8_epi16(load<__m128i>(source))); }
QL_INLINE F32 load_halves(const void* source) { return F32(_mm256_cvtph_ps(load<__m128i>(source))); }

QL_INLINE void store_halves(void* target, F32 values) {
  store(target, _mm256_cvtps_ph(__m256(values), _MM_FROUND_TO_NEAREST_INT));
}

QL_INLINE void store_shorts(void* target, U32 values) {
  store(target,
        _mm_packus_epi32(_mm256_castsi256_si128(Raw(values)), _mm256_extracti128_si256(Raw(values), 1)));
}

QL_INLINE I32 round_to_int(F32 values) { return I32(_mm256_cvtps_epi32(__m256(values))); }

QL_INLINE float sum_lanes(F32 values) {
  __m128 sums = _mm_add_ps(_mm256_castps256_ps128(__m256(values)), _mm256_extractf128_ps(__m256(values), 1));
  sums = _mm_add_ps(sums, _mm_movehl_ps(sums, sums));
  return sums[0] + sums[1];
}

QL_INLINE int32_t largest_lane(I32 values) {
  __m128i half = _mm_max_epi32(_mm256_castsi256_si128(Raw(values)), _mm256_extracti128_si256(Raw(values), 1));
  half = _mm_max_epi32(half, _mm_unpackhi_epi64(half, half));
  return std::max(_mm_cvtsi128_si32(half), _mm_extract_epi32(half, 1));
}

QL_INLINE U32 pair_octets(U32 first, U32 second) {
  return (U32(_mm256_permute2x128_si256(Raw(first), Raw(second), 0x20)) & 0xFFFF) |
         U32(_mm256_permute2x128_si256(Raw(first), Raw(second), 0x31)) << 16;
}

QL_INLINE void sum_streams(const F32* values, float (&sums)[kStreams]) {
  const __m256 pairs = _mm256_unpacklo_ps(values[0], values[1]) + _mm256_unpackhi_ps(values[0], values[1]);
  __m128 half = _mm256_castps256_ps128(pairs) + _mm256_extractf128_ps(pairs, 1);
  half += _mm_movehl_ps(half, half);
  sums[0] = half[0], sums[1] = half[1];
}

// The picks lie in one half of `values`, so the cheap shuffle within 128 bits serves.
QL_INLINE F32 spread(const F32& values, int first, I32 picks) {
  const __m128 half = load<__m128>(reinterpret_cast<const float*>(&values) + (first & 4));
  return F32(_mm256_permutevar_ps(_mm256_set_m128(half, half), Raw(picks)));
}

QL_INLINE U32 shuffle_bytes(U32 values, __m128i order) {
  return U32(_mm256_shuffle_epi8(Raw(values), _mm256_broadcastsi128_si256(order)));
}

QL_INLINE U32 widen_triples(const char* source) {
  return shuffle_bytes(U32(_mm256_set_m128i(load<__m128i>(source + 12), load<__m128i>(source))),
                       _mm_setr_epi8(0, 1, 2, 2, 3, 4, 5, 5, 6, 7, 8, 8, 9, 10, 11, 11));
}

QL_INLINE U32 swap_middle_bytes(U32 words) {
  return shuffle_bytes(words, _mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15));
}

template <int kBytes, class Rows>
QL_INLINE void load_transposed(Rows rows, U32 (&words)[4]) {
  Raw units[4];
  QL_UNROLL for (int i = 0; i < 4; ++i) {
    units[i] = _mm256_set_m128i(load_unit<kBytes, __m128i>(rows(4 + i)), load_unit<kBytes, __m128i>(rows(i)));
  }
  QL_UNROLL for (int half = 0; half < 2; ++half) {
    const Raw a =
        half ? _mm256_unpackhi_epi32(units[0], units[1]) : _mm256_unpacklo_epi32(units[0], units[1]);
    const Raw b =
        half ? _mm256_unpackhi_epi32(units[2], units[3]) : _mm256_unpacklo_epi32(units[2], units[3]);
    words[2 * half] = U32(_mm256_unpacklo_epi64(a, b));
    words[2 * half + 1] = U32(_mm256_unpackhi_epi64(a, b));
  }
}

QL_INLINE U32 dot_pairs(U32 sums, U32 a, U32 b) {
  // Left alone, GCC forms all of a tile's products before it adds any, and spills them.
  return in_register(sums + U32(_mm256_madd_epi16(Raw(a), Raw(b))));
}

template <int kPlanes, int kFields>
QL_INLINE void dot_planes(const U32 (&fields)[kStreams][kFields], const char* x, F32 (&dots)[kStreams]) {
  U32 sums[kStreams] = {};
  QL_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
    I16 pairs[kStreams] = {};  // at most 4 products of 15 * 128, or 8 of 3 * 128
    QL_UNROLL for (int f = 0; f < kFields; ++f) {
      const U32 input = in_register(load<U32>(x + (plane * kFields + f) * kVectorBytes));
      QL_UNROLL for (int s = 0; s < kStreams; ++s) {
        pairs[s] = I16(in_register(U32(pairs[s] + I16(_mm256_maddubs_epi16(Raw(fields[s][f]), Raw(input))))));
      }
    }
    QL_UNROLL for (int s = 0; s < kStreams; ++s) {
      sums[s] += U32(_mm256_madd_epi16(Raw(pairs[s]), _mm256_set1_epi16(plane ? 256 : 1)))
                 << (plane == 2 ? 8 : 0);
    }
  }
  QL_UNROLL for (int s = 0; s < kStreams; ++s) dots[s] = to_float(I32(sums[s]));
}

// A table is looked up one byte of its entries at a time. The codes are shuffled first, so that interleaving
// the results brings each back to its own lane.
template <class Entry>
struct ByteTables {
  Raw bytes[sizeof(Entry)];

  explicit ByteTables(const Entry* levels) {
    for (size_t b = 0; b < sizeof(Entry); ++b) {
      char plane[16];
      for (int i = 0; i < 16; ++i) plane[i] = reinterpret_cast<const char*>(levels + i)[b];
      bytes[b] = _mm256_broadcastsi128_si256(load<__m128i>(plane));
    }
  }

  QL_INLINE void lookup_shorts(Raw codes, int byte, Raw& first, Raw& second) const {
    const Raw low = _mm256_shuffle_epi8(bytes[byte], codes),
              high = _mm256_shuffle_epi8(bytes[byte + 1], codes);
    first = _mm256_unpacklo_epi8(low, high);
    second = _mm256_unpackhi_epi8(low, high);
  }
};

struct PairTable : ByteTables<int16_t> {
  explicit PairTable(const int16_t* levels) : ByteTables(levels) {}

  QL_INLINE void lookup(U32 words, U32 (&pairs)[4]) const {
    words = shuffle_bytes(words, _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    QL_UNROLL for (int nibble = 0; nibble < 2; ++nibble) {
      Raw first, second;
      lookup_shorts(Raw(words >> 4 * nibble & 0x0F0F0F0F), 0, first, second);
      pairs[nibble] = U32(first);
      pairs[2 + nibble] = U32(second);
    }
  }
};

struct FloatTable : ByteTables<float> {
  explicit FloatTable(const float* levels) : ByteTables(levels) {}

  QL_INLINE void lookup(U32 words, F32 (&levels)[8]) const {
    words = shuffle_bytes(words, _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    QL_UNROLL for (int nibble = 0; nibble < 2; ++nibble) {
      const Raw codes = Raw(words >> 4 * nibble & 0x0F0F0F0F);
      Raw low[2], high[2];
      lookup_shorts(codes, 0, low[0], low[1]);
      lookup_shorts(codes, 2, high[0], high[1]);
      QL_UNROLL for (int half = 0; half < 2; ++half) {
        levels[4 * half + nibble] = F32(_mm256_unpacklo_epi16(low[half], high[half]));
        levels[4 * half + 2 + nibble] = F32(_mm256_unpackhi_epi16(low[half], high[half]));
      }
    }
  }
};

#include "kernel_set.h"

}  // namespace
}  // namespace ql::cpu::avx2
QL_END_TARGET

namespace ql::cpu {
extern const Kernels kAvx2{"avx2", avx2::forward, avx2::backward, avx2::dequantize, avx2::describe};
}
#endif
