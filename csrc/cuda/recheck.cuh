// The raw form's sums are far larger than its results, and tensor cores cut off whatever lies 24 bits below
// their largest term. That costs an output up to about 2^-14 |x| scale, which shows only where the output
// is much smaller than |x| scale: when an outlier meets weights that are zero. So a warp measures |x|
// outside the main loop, compares afterwards, and sums such a rare token again in float32. The main loop
// has no register to spare, so what a lane has measured waits in shared memory.
#pragma once

#include "warp.cuh"

namespace ql::cuda {

template <class V>
QL_DEVICE u32 MatmulWarp<V>::scales_note() const {
  return base + 256 * warp + 4 * lane;
}

template <class V>
QL_DEVICE u32 MatmulWarp<V>::x_note(int tile) const {
  return base + 256 * warp + 128 + 4 * (8 * tile + r);
}

// Quad r measures token r of each tile. With under five tokens, the spare quads take other stages.
template <class V>
QL_DEVICE int MatmulWarp<V>::measured_shift() const {
  return kTiles > 1 || tokens > 4 ? 3 : tokens > 2 ? 2 : tokens - 1;
}

// The squares are the diagonal of x times itself. Gathered x is read from shared memory.
template <class V>
template <bool kGathered>
QL_DEVICE void MatmulWarp<V>::measure_x(int done, int stages) const {
  constexpr int kPerStage = kSlice / 32, kLoads = kGathered ? kPerStage : 8;
  const int shift = measured_shift();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int token = min(8 * tile + (r & ((1 << shift) - 1)), tokens - 1);
    float products[4] = {};
#pragma unroll 1
    for (int first = 0; first < stages; first += kLoads / kPerStage * 8 >> shift) {
      Vector<u32, 4> runs[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int stage = first + ((8 * (i / kPerStage) + r) >> shift), offset = 32 * (i % kPerStage);
        const int start = warp_start + (done + stage) * stage_codes + 8 * t;
        if (kGathered && stage < stages) {
          load_shared(runs[i].v, x_piece + stage * x_stage_bytes + token * kTokenBytes + 16 * t + 2 * offset);
        }
        if (!kGathered && offset < (stage < stages ? segment.x_width - start : 0)) {
          runs[i] =
              *reinterpret_cast<const Vector<u32, 4>*>(x + i64(token) * segment.x_width + start + offset);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kLoads; ++i) {
        const u32 low = runs[i / 2].v[2 * (i % 2)], high = runs[i / 2].v[2 * (i % 2) + 1];
        mma<kType>(products, {low, 0, high, 0}, {low, high});
      }
    }
    if (t == r / 2) {
      const float earlier = done ? read_note(x_note(tile)) : 0;
      store_shared(x_note(tile), __float_as_uint(earlier + (r % 2 ? products[1] : products[0])));
    }
  }
}

// The sum over the lanes that differ from this one only in the bits of `mask`.
template <class V>
QL_DEVICE float MatmulWarp<V>::sum_lanes(float value, int mask) const {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    if (mask & bit) value += shuffle(value, lane ^ bit);
  }
  return value;
}

// A bit for each token whose outputs are so small that the loss could near the error bound.
template <class V>
QL_DEVICE u32 MatmulWarp<V>::doubtful_tokens(Sums& totals) const {
  constexpr float kMostRatio = kType == kFloat16 ? 16 : 32;  // of |x| scale to an output
  float scales = read_note(scales_note());
  scales = fmaxf(scales, shuffle(scales, lane ^ 1));
  scales = fmaxf(scales, shuffle(scales, lane ^ 2));
  const float least = sum_lanes(scales, 28) * (1 / (kMostRatio * kMostRatio));
  u32 doubtful = 0;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const float x_squares = sum_lanes(t == r / 2 ? read_note(x_note(tile)) : 0, 3 | 28 << measured_shift());
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      float squares = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) squares = fmaf(totals.at(tile, j, e), totals.at(tile, j, e), squares);
      squares = sum_lanes(squares, 28);
      doubtful |= u32(squares < least * shuffle(x_squares, 4 * (2 * t + e))) << (8 * tile + 2 * t + e);
    }
  }
  return u32(sum_lanes(float(doubtful), 3)) & ((1 << tokens) - 1);
}

// This warp's share of one token's outputs, from global memory and without tensor cores.
template <class V>
QL_DEVICE void MatmulWarp<V>::sum_in_float32(float (&sums)[4], int token) const {
  const u16* row = x + i64(token) * segment.x_width;
#pragma unroll 1
  for (int start = warp_start; start < block_end; start += stage_codes) {
#pragma unroll 1
    for (int at = start + 8 * t; at < min(start + kSlice, weight.width); at += 32) {
      int columns[8] = {at, at + 1, at + 2, at + 3, at + 4, at + 5, at + 6, at + 7};
      find_columns(columns, weight.columns, weight.width, segment.x_width);
      Statistics s[4];
      load_statistics(s, weight, {row_of(0), row_of(1), row_of(2), row_of(3)}, at);
      u32 words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        words[j] = reinterpret_cast<const u32*>(codes_of(row_of(j)))[at / (4 * kByteCodes)] >>
                   at % (4 * kByteCodes) * kBits;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float value = columns[i] < 0 ? 0 : widen(row[columns[i]], kType);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          sums[j] = fmaf(s[j].weight(float(words[j] >> kBits * i & ((1 << kBits) - 1))), value, sums[j]);
        }
      }
    }
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) sums[j] = sum_lanes(sums[j], 3);
}

template <class V>
QL_DEVICE void MatmulWarp<V>::sum_again(Sums& totals, u32 doubtful) const {
  Sums addends;
  add_bias_and_lora(addends);
#pragma unroll 1
  for (int token = 0; token < tokens; ++token) {
    if (!(doubtful >> token & 1)) continue;
    float sums[4] = {};
    sum_in_float32(sums, token);
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) {
      const int tile = i / 8, j = i / 2 % 4, e = i % 2;
      if (token == 8 * tile + 2 * t + e) totals.at(tile, j, e) = addends.at(tile, j, e) + sums[j];
    }
  }
}

}  // namespace ql::cuda
