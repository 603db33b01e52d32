// Stands in for the compiler's header, so that the AVX-512 source runs on SIMDe's emulation on any AVX2
// machine.
#pragma once

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 lacks these. Each acts lane by lane, so two AVX2 halves give it.
template <class Whole, class Half>
inline Whole join(Half low, Half high) {
  const Half halves[2] = {low, high};
  Whole whole;
  __builtin_memcpy(&whole, halves, sizeof whole);
  return whole;
}

template <class Half, class Whole>
inline Half half(Whole whole, int index) {
  Half halves[2];
  __builtin_memcpy(halves, &whole, sizeof whole);
  return halves[index];
}

inline float sum_of_lanes(simde__m512 values) {
  float sum = 0;
  for (int lane = 0; lane < 16; ++lane) sum += values[lane];
  return sum;
}

inline int largest_of_lanes(simde__m512i values) {
  typedef int Ints __attribute__((vector_size(64)));
  int largest = Ints(values)[0];
  for (int lane = 1; lane < 16; ++lane) largest = Ints(values)[lane] > largest ? Ints(values)[lane] : largest;
  return largest;
}

inline __m256i low_shorts(simde__m512i values) {
  typedef int Ints __attribute__((vector_size(64)));
  typedef short Shorts __attribute__((vector_size(32)));
  return __m256i(__builtin_convertvector(Ints(values), Shorts));
}

// The instruction wraps around, where SIMDe's signed sum would overflow.
inline simde__m512i wrapping_dot(simde__m512i sums, simde__m512i a, simde__m512i b) {
  const auto part = [&](int i) {
    return _mm256_add_epi32(half<__m256i>(sums, i),
                            _mm256_madd_epi16(half<__m256i>(a, i), half<__m256i>(b, i)));
  };
  return join<simde__m512i>(part(0), part(1));
}

#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepu8_epi16
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtps_ph
#undef _mm512_dpwssd_epi32
#undef _mm512_extractf32x8_ps
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_epi32
#define BY_HALVES(Result, Half, op, a) join<Result>(op(half<Half>(a, 0)), op(half<Half>(a, 1)))
#define _mm512_cvtepi32_epi16 low_shorts
#define _mm512_cvtepu16_epi32(a) BY_HALVES(simde__m512i, __m128i, _mm256_cvtepu16_epi32, a)
#define _mm512_cvtepu8_epi16(a) BY_HALVES(simde__m512i, __m128i, _mm256_cvtepu8_epi16, a)
#define _mm512_cvtepu8_epi32(a) \
  join<simde__m512i>(_mm256_cvtepu8_epi32(a), _mm256_cvtepu8_epi32(_mm_srli_si128(a, 8)))
#define _mm512_cvtph_ps(a) BY_HALVES(simde__m512, __m128i, _mm256_cvtph_ps, a)
#define _mm512_cvtps_epi32(a) BY_HALVES(simde__m512i, __m256, _mm256_cvtps_epi32, a)
#define _mm512_cvtps_ph(a, mode) \
  join<__m256i>(_mm256_cvtps_ph(half<__m256>(a, 0), mode), _mm256_cvtps_ph(half<__m256>(a, 1), mode))
#define _mm512_dpwssd_epi32 wrapping_dot
#define _mm512_extractf32x8_ps ::half<__m256>
#define _mm512_reduce_add_ps sum_of_lanes
#define _mm512_reduce_max_epi32 largest_of_lanes
