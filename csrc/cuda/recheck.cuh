// Finds the rare tokens that the raw form of integer codes would get wrong, and sums them again in float32.
//
// That form's sums are far larger than its results, and tensor cores cut off whatever lies 24 bits below
// their largest term. This shows where an output is much smaller than |x| scale, as when an outlier meets
// weights that are zero. Terms are cut towards zero, so inputs of one sign also add their losses up along the
// row. A warp therefore measures |x| and the balance of its signs outside the main loop, and compares
// afterwards. The main loop has no register to spare, so what a lane has measured waits in shared memory.
#pragma once

#include "warp.cuh"

namespace ql::cuda {

// Of one token: the sum of x squared, and how many more of every fourth input are positive than negative.
enum Measure : int { kSquares, kBalance };

QL_DEVICE int balance_of(u32 pair) {
  const u32 nonzero = ((pair & 0x7fff7fff) + 0x7fff7fff) & 0x80008000;
  return __popc(nonzero) - 2 * __popc(nonzero & pair);
}

template <class V>
QL_DEVICE u32 MatmulWarp<V>::scales_note() const {
  return base + 256 * warp + 4 * lane;
}

template <class V>
QL_DEVICE u32 MatmulWarp<V>::x_note(int measure) const {
  return base + 256 * warp + 128 + 32 * measure + 4 * r;
}

// Quad r measures token r. With under five tokens, the spare quads take other stages.
template <class V>
QL_DEVICE int MatmulWarp<V>::measured_shift() const {
  return tokens > 4 ? 3 : tokens > 2 ? 2 : tokens - 1;
}

// The squares are the diagonal of x times itself. Gathered x is read from shared memory.
template <class V>
template <bool kGathered>
QL_DEVICE void MatmulWarp<V>::measure_x(int done, int stages) const {
  constexpr int kPerStage = kSlice / 32, kLoads = kGathered ? kPerStage : 8;
  const int shift = measured_shift(), token = min(r & ((1 << shift) - 1), tokens - 1);
  float products[4] = {};
  int balance = 0;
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
        runs[i] = *reinterpret_cast<const Vector<u32, 4>*>(x + i64(token) * segment.x_width + start + offset);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      const u32 low = runs[i / 2].v[2 * (i % 2)], high = runs[i / 2].v[2 * (i % 2) + 1];
      mma<kType>(products, {low, 0, high, 0}, {low, high});
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) balance += balance_of(runs[i].v[i % 4]);
  }
  const float measures[] = {r % 2 ? products[1] : products[0], sum_lanes(float(balance), 3)};
  if (t != r / 2) return;
#pragma unroll
  for (int i = kSquares; i <= kBalance; ++i) {
    store_shared(x_note(i), __float_as_uint((done ? read_note(x_note(i)) : 0) + measures[i]));
  }
}

// Of token r, over all that this warp has read.
template <class V>
QL_DEVICE float MatmulWarp<V>::read_measure(int measure) const {
  return sum_lanes(t == r / 2 ? read_note(x_note(measure)) : 0, 3 | 28 << measured_shift());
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
QL_DEVICE u32 MatmulWarp<V>::doubtful_tokens(Sums& totals, int stages) const {
  // A warp past the last output holds one row 32 times, which is often small by chance.
  if (first_row >= weight.outputs) return 0;
  // The least share of |x| scale that an output may be. The second is for 128 inputs of one sign, and grows
  // with the root of the row's length. The worst such inputs, an outlier among ones 10^4 times smaller, lose
  // 5e-5 of |x| scale in float16 and 4e-4 in bfloat16, and somewhat less at 2 bits.
  constexpr float kShare = 1.f / (kType == kFloat16 ? 16 : 32);
  constexpr float kOneSignedShare =
      1.f / (kType == kFloat16 ? (kBits == 4 ? 18 : 26) : (kBits == 4 ? 12 : 14));
  float scales = read_note(scales_note());
  scales = fmaxf(scales, shuffle(scales, lane ^ 1));
  scales = fmaxf(scales, shuffle(scales, lane ^ 2));
  const float lean = __fdividef(read_measure(kBalance), stages * (kSlice / 4)) * kOneSignedShare;
  const float shares = kShare * kShare + lean * lean * (weight.width * (1 / 128.f));
  const float least = sum_lanes(scales, 28) * shares * read_measure(kSquares);
  u32 doubtful = 0;
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    float squares = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) squares = fmaf(totals.at(0, j, e), totals.at(0, j, e), squares);
    squares = sum_lanes(squares, 28);
    doubtful |= u32(squares < shuffle(least, 4 * (2 * t + e))) << (2 * t + e);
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
        words[j] =
            reinterpret_cast<const u32*>(codes_of(row_of(j)))[at / kWordCodes] >> at % kWordCodes * kBits;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float value = columns[i] < 0 ? 0 : widen(row[columns[i]], kType);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float code = words[j] >> kBits * i & ((1 << kBits) - 1);
          sums[j] = fmaf(fmaf(code - s[j].zero, s[j].scale, -s[j].offset), value, sums[j]);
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
    for (int i = 0; i < 8; ++i) {
      const int j = i / 2, e = i % 2;
      if (token == 2 * t + e) totals.at(0, j, e) = addends.at(0, j, e) + sums[j];
    }
  }
}

}  // namespace ql::cuda
