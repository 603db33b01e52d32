// From a word of codes to tensor-core operands: the one decode that every matmul variant shares.
//
// Weights are the 16-row operand and tokens the 8-column one. A lane holds one word of a row, and one mask
// lifts a code out of each half of it, which pairs code f with code f + kPairs. A dot product does not care
// about the order of k, so the activations are paired the same way, and the stored order stays natural.
#pragma once

#include "values.cuh"

namespace ql::cuda {

// What the tensor cores multiply by x. The first two are exact, and leave the scale to float32.
enum Operand : int {
  kRaw,       // a table's level, or code + a power of two. Offsets come off later, times the sum of x.
  kCentered,  // code - zero point. It needs no sum of x, which is worth more than the subtraction from 32
              // tokens.
  kScaled,    // the weight itself, for groups so small that one instruction spans several
};

template <Type kType, int kBits, bool kTable, Operand kOperand>
struct Decode {
  static_assert(kType != kFloat32 && (kBits == 4 || (kBits == 2 && !kTable)));
  static_assert(!(kTable && kOperand == kCentered), "a table has no zero point");

  static constexpr int kPairs = 16 / kBits;         // in a word
  static constexpr int kUnitCodes = 128 / kBits;    // in 16 bytes: a word for each lane of a quad
  static constexpr int kPlanes = kTable ? 1 : 2;    // words of statistics for a row and span
  static constexpr int kTableBytes = 256 * 32 * 4;  // each byte's two levels, once for each bank
  static constexpr bool kSumsX = kOperand == kRaw && !kTable;

  static constexpr int kMantissa = kType == kFloat16 ? 10 : 7;
  static constexpr u32 kBothHalves = 0x10001;
  static constexpr u32 kSigns = 0x8000 * kBothHalves;
  static constexpr u32 kOnes = ((kType == kFloat16 ? 15 : 127) << kMantissa) * kBothHalves;

  // A code at mantissa bit p, under the exponent of 2^(kMantissa - p), reads as that power of two plus the
  // code. So one shift serves every code that it brings into a window of the mantissa. Where the power stays
  // in the operand it must be small, or the tensor cores' truncated sums lose the codes: float16's 1024
  // would.
  static constexpr int kLowestBit = kOperand == kRaw && kType == kFloat16 ? 4 : 0;
  static constexpr int kWindow = kBits == 2 ? 6 : kOperand != kRaw && kType == kFloat16 ? 8 : 4;
  // Better still is no power. Float16's subnormals allow that where all codes land on the same bits.
  static constexpr bool kSubnormal = kWindow == kBits && kSumsX && kType == kFloat16;
  // Bfloat16 holds a float16 scale only as a sum of two, and a weight must be rounded once.
  static constexpr bool kSplitScale = kOperand == kScaled && kType == kBFloat16 && !kTable;

  static constexpr QL_DEVICE int bit_of(int pair) {
    return kLowestBit + (kBits * pair - kLowestBit + kWindow) % kWindow;
  }

  static constexpr QL_DEVICE u32 power_of(int pair) {
    return kSubnormal ? 0 : kOnes + ((kMantissa - bit_of(pair)) << kMantissa) * kBothHalves;
  }

  // The order in which pairs go to the tensor cores, two at a time. At 2 bits it is 0 1, 3 4, 6 7, 2 5, so
  // that the first three instructions see the same two powers.
  static constexpr QL_DEVICE int pair_at(int index) {
    return kBits == 4 ? index : 0x52764310 >> 4 * index & 15;
  }

  static constexpr QL_DEVICE u32 mask_of(int pair) {
    return (((1 << kBits) - 1) << bit_of(pair)) * kBothHalves;
  }

  // What a code of 0 reads as in the raw form. Odd lanes flip the sign and the code's bits, which gives
  // code - (power + the largest code). The powers then cancel inside each instruction, even if x has one
  // sign.
  static QL_DEVICE u32 origin_of(int pair, int lane) {
    return power_of(pair) ^ (!kSubnormal && lane % 2 ? kSigns | mask_of(pair) : 0);
  }

  static QL_DEVICE u32 code_plus(u32 origin, u32 word, int pair) {
    const int shift = kBits * pair - bit_of(pair);
    return mask_and_flip(shift < 0 ? word << -shift : word >> shift, mask_of(pair), origin);
  }

  // Every step is exact: both terms are small integers.
  static QL_DEVICE u32 code_minus_zero(u32 word, int pair, u32 zeros) {
    return fma_pair<kType>(fma_pair<kType>(zeros, kOnes, power_of(pair)), kOnes | kSigns,
                           code_plus(power_of(pair), word, pair));
  }

  // The dot product picks the byte, scales it to an entry and adds the lane's address, all in one
  // instruction.
  static QL_DEVICE u32 look_up(u32 word, int pair, u32 lane_table) {
    return load_shared(dot_bytes(word, 128u << 8 * pair, lane_table));
  }

  // One row's statistics as the operand's low and high halves need them. Only 2-bit words span two groups.
  struct Row {
    u32 scales, remainders, zeros, scale_tails;
  };

  static QL_DEVICE u32 weights(u32 word, int pair, const Row& row, u32 origin, u32 lane_table) {
    u32 levels;
    if constexpr (kTable) {
      levels = look_up(word, pair, lane_table);
    } else if constexpr (kOperand == kRaw) {
      levels = code_plus(kSubnormal ? 0 : origin, word, pair);
    } else {
      levels = code_minus_zero(word, pair, row.zeros);
    }
    if constexpr (kOperand != kScaled) return levels;
    const u32 rest = kSplitScale ? fma_pair<kType>(levels, row.scale_tails, row.remainders) : row.remainders;
    return fma_pair<kType>(levels, row.scales, kTable ? kSigns : rest);
  }

  // The activations that meet `weights(word, pair)`, out of the word's 2 * kPairs in their natural order.
  static QL_DEVICE u32 activations(const u32 (&x)[kPairs / 4][4], int pair) {
    if constexpr (kTable) return x[0][pair];
    const int upper = (pair + kPairs) / 2;
    const u32 low = x[0][pair / 2], high = x[upper / 4][upper % 4];
    return pair % 2 ? join_halves<1>(low, high) : join_halves<0>(low, high);
  }

  // The one form that the inner loop reads, however the statistics were stored:
  //   kRaw       float32 scale                          float32 offset
  //   kCentered  float32 scale                          the zero point, twice
  //   kScaled    scale and remainder, times `factor`    the zero point, and it again or the scale's tail
  // `factor` undoes a table's gain, and brings scaled weights into float16's range.
  static QL_DEVICE void encode(u32& first, u32& second, Statistics s, float factor, bool has_offset) {
    if constexpr (kOperand == kScaled) {
      // A float offset is mostly a whole number of steps. Rounding only the rest to 16 bits keeps a group's
      // weights from all erring the same way, which inputs of one sign would add up.
      const float steps = has_offset ? fminf(fmaxf(rintf(__fdividef(s.offset, s.scale)), 0), 1 << kBits) : 0;
      const float zero = s.zero + steps;
      first = round_pair<kType>(s.scale * factor, fmaf(s.scale, steps, -s.offset) * factor);
      second = round_pair<kType>(zero, kSplitScale ? s.scale - widen(first & 0xffff, kType) : zero);
    } else {
      first = __float_as_uint(kTable       ? s.scale * factor
                              : kSubnormal ? s.scale * (1 << (24 - kLowestBit))
                                           : s.scale);
      second = kOperand == kRaw ? __float_as_uint(fmaf(s.scale, s.zero, s.offset))
                                : round_pair<kType>(s.zero, s.zero);
    }
  }
};

}  // namespace ql::cuda
