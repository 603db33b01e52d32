// A matmul warp's statistics, and a table's levels, in the form that its main loop reads.
//
// Statistics cannot stream through the ring: their rows have any length and alignment. So each warp converts
// those of several stages, an epoch, into a slab of its own.
#pragma once

#include "warp.cuh"

namespace ql::cuda {

// Each lane reads its own copy of an entry, so look-ups never conflict.
template <class V>
QL_DEVICE void MatmulWarp<V>::build_table() const {
  const float level = weight.table[lane % 16] * segment.table_gain;
  const int builders = k_warps * (row_warps >> schedule.paired);
#pragma unroll 2
  for (int first = 4 * ((row_warp >> schedule.paired) * k_warps + k_warp); first < 256;
       first += 4 * builders) {
    const int byte = first + lane / 8;
    const u32 pair = round_pair<kType>(shuffle(level, byte % 16), shuffle(level, byte / 16));
    store_shared(table + 128 * first + 16 * lane, {pair, pair, pair, pair});
  }
}

// The statistics of this warp's span number `span`, counted from `start`.
template <class V>
QL_DEVICE void MatmulWarp<V>::load_span(Statistics (&statistics)[4], int start, int span) const {
  const int offset = span << span_shift;
  const int position = start + offset / kSlice * stage_codes + offset % kSlice;
  load_statistics(statistics, weight, {row_of(0), row_of(1), row_of(2), row_of(3)}, position);
}

// Weights may lie outside float16 even where their scales do not, so they are counted in a power of two
// that brings each row's largest statistic to about 256. Returns the four rows' exponents, a byte each.
template <class V>
QL_DEVICE u32 MatmulWarp<V>::choose_units(int stages) const {
  float peaks[4] = {1e-30f, 1e-30f, 1e-30f, 1e-30f};
#pragma unroll 1
  for (int span = t; span < stages * slice_spans; span += 4) {
    Statistics s[4];
    load_span(s, warp_start, span);
#pragma unroll
    for (int j = 0; j < 4; ++j) peaks[j] = fmaxf(peaks[j], fmaxf(fabsf(s[j].scale), fabsf(s[j].offset)));
  }
  u32 exponents = 0;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    peaks[j] = fmaxf(peaks[j], shuffle(peaks[j], lane ^ 1));
    peaks[j] = fmaxf(peaks[j], shuffle(peaks[j], lane ^ 2));
    exponents |= ((__float_as_uint(peaks[j]) >> 23) - 8) << 8 * j;
  }
  return exponents;
}

template <class V>
QL_DEVICE float MatmulWarp<V>::unit_of(u32 units, int j) const {
  return kHasUnit ? __uint_as_float(((units + zero) >> 8 * j & 255) << 23) : 1;
}

template <class V>
QL_DEVICE void MatmulWarp<V>::apply_units(Sums& totals, u32 units) const {
#pragma unroll
  for (int i = 0; i < 8 * kTiles; ++i) totals.at(i / 8, i / 2 % 4, i % 2) *= unit_of(units, i / 2 % 4);
}

// Also notes the largest sum of four rows' squared scales that this lane has met, for `doubtful_tokens`.
template <class V>
QL_DEVICE void MatmulWarp<V>::fill_slab(int done, int stages, u32 units) const {
  const int start = warp_start + done * stage_codes;
  float peak = D::kSumsX && done ? read_note(scales_note()) : 0;
#pragma unroll 1
  for (int span = t; span < stages * slice_spans; span += 4) {
    Statistics statistics[4];
    load_span(statistics, start, span);
    u32 first[4], second[4];
    float squares = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float factor = __fdividef(1, unit_of(units, j) * (kTable ? segment.table_gain : 1));
      D::encode(first[j], second[j], statistics[j], factor, !kTable && weight.offsets >= kFloatOffset);
      squares = fmaf(statistics[j].scale, statistics[j].scale, squares);
    }
    peak = fmaxf(peak, squares);
    store_shared(slab + span * kSpanBytes, first);
    if (D::kPlanes == 2) store_shared(slab + span * kSpanBytes + 128, second);
  }
  if constexpr (D::kSumsX) store_shared(scales_note(), __float_as_uint(peak));
}

// What the operands of one unit need from the slab. `code` is the unit's first, within the slice.
template <class V>
QL_DEVICE void MatmulWarp<V>::read_rows(typename D::Row (&rows)[4], u32 spans, int code) const {
  if constexpr (kOperand == kCentered) {
    u32 zeros[4];
    load_shared(zeros, spans + (code / kFold * kFold >> span_shift) * kSpanBytes + 128);
#pragma unroll
    for (int j = 0; j < 4; ++j) rows[j].zeros = zeros[j];
  } else if constexpr (kOperand == kScaled) {
    constexpr int kLast = kBits == 2;  // a 2-bit word's high half may belong to the next group
    u32 scales[2][4], zeros[2][4] = {};
#pragma unroll
    for (int half = 0; half <= kLast; ++half) {
      const u32 span =
          spans + ((code >> span_shift) + ((2 * D::kPairs * t + 8 * half) >> span_shift)) * kSpanBytes;
      load_shared(scales[half], span);
      if (!kTable) load_shared(zeros[half], span + 128);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (kLast) {
        rows[j] = {join_halves<0>(scales[0][j], scales[1][j]), join_halves<1>(scales[0][j], scales[1][j]),
                   join_halves<0>(zeros[0][j], zeros[1][j]), join_halves<1>(zeros[0][j], zeros[1][j])};
      } else {
        rows[j] = {repeat_half<0>(scales[0][j]), repeat_half<1>(scales[0][j]),
                   D::kSplitScale ? repeat_half<0>(zeros[0][j]) : zeros[0][j], repeat_half<1>(zeros[0][j])};
      }
    }
  }
}

}  // namespace ql::cuda
