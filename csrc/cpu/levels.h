// Codes to levels, eight codes a lane at a time: an octet.
//
// Levels come as floats, or as int16 pairs, of which pair i holds codes i and i + 4. Every bit width gives
// the same order, so x is arranged once for all of them.

// A table's levels become integers up to this. With `kTablePairSum` it keeps a span's sum inside int32, and
// as a multiple of 192 it holds FP4 exactly.
constexpr int kTablePairLimit = 4032;
constexpr float kTablePairSum = 530'000;  // the most that the magnitudes of a span of x may add up to

struct IntegerTable {
  int16_t levels[16] = {};
  float largest = 0, unit = 1;
  float bias = 0;        // the mean rounding error of the levels, with an allowance for uneven use of them
  bool is_close = true;  // whether rounding moves no level by more than half of float16's error bound

  explicit IntegerTable(const float* table) {
    if (!table) return;
    for (int i = 0; i < 16; ++i) largest = std::max(largest, std::fabs(table[i]));
    unit = largest / kTablePairLimit;
    float sum = 0, squares = 0;
    for (int i = 0; i < 16 && is_close; ++i) {
      const float exact = table[i] / unit, rounded = __builtin_rintf(exact), error = rounded - exact;
      is_close = std::isfinite(exact) && std::fabs(error) <= 5e-4f * std::fabs(exact);
      if (is_close) levels[i] = int16_t(rounded);
      sum += error, squares += error * error;
    }
    bias = unit * (std::fabs(sum / 16) + std::sqrt(squares / 16) / 8);
  }
};

// Codes 0, 1, 4 and 5 are in `first`, at bits 0, kBits, 16 and 16 + kBits; codes 2, 3, 6 and 7 in `second`.
template <int kBits>
struct Octet {
  U32 first, second;

  // From a word with codes 0 to 3 in its low half, and 4 to 7 in its high half.
  static QL_INLINE Octet from_halves(U32 word) { return {word, word >> 2 * kBits}; }
  // From the low 24 bits of a word.
  static QL_INLINE Octet from_triple(U32 word) {
    return from_halves((word & 0xFFF) | (word << 4 & 0xFFF0000));
  }
};

// A row is read in units of 16 bytes, or 12 at 3 bits.
template <int kBits>
constexpr int kUnitBytes = kBits == 3 ? 12 : 16;

template <int kBits>
QL_INLINE Octet<kBits> octet_of_unit(const U32 (&words)[4], int index) {
  if constexpr (kBits == 2) {
    return Octet<2>::from_halves(swap_middle_bytes(words[index / 2]) >> index % 2 * 8);
  } else if constexpr (kBits == 3) {
    const int word = index * 24 / 32, shift = index * 24 % 32;
    const U32 bits =
        shift > 8 ? words[word] >> shift | words[word + 1] << (32 - shift) : words[word] >> shift;
    return Octet<3>::from_triple(bits);
  } else if constexpr (kBits == 4) {
    return Octet<4>::from_halves(words[index]);
  } else {
    const U32 low = words[2 * index], high = words[2 * index + 1];
    return {(low & 0xFFFF) | high << 16, low >> 16 | (high & 0xFFFF0000)};
  }
}

template <int kBitsPerCode>
struct IntegerLevels {
  static constexpr int kBits = kBitsPerCode;
  static constexpr uint32_t kMask = (1 << kBits) - 1;
  static constexpr bool kIsTable = false;

  QL_INLINE void decode(Octet<kBits> octet, U32 (&pairs)[4]) const {
    QL_UNROLL for (int i = 0; i < 4; ++i) {
      pairs[i] = (i < 2 ? octet.first : octet.second) >> i % 2 * kBits & kMask * 0x10001;
    }
  }

  QL_INLINE void decode(Octet<kBits> octet, F32 (&levels)[8]) const {
    QL_UNROLL for (int i = 0; i < 8; ++i) {
      levels[i] = to_float((i % 4 < 2 ? octet.first : octet.second) >> (i % 2 * kBits + i / 4 * 16) & kMask);
    }
  }
};

template <class Table>
struct TableLevels {
  static constexpr int kBits = 4;
  static constexpr bool kIsTable = true;
  Table table;

  template <class Levels>
  QL_INLINE void decode(Octet<4> octet, Levels& levels) const {
    table.lookup(octet.first, levels);
  }
};

// A weight, with what its kernels share between calls within one op.
struct Decoder {
  const Weight& weight;
  int span;
  int64_t spans;
  IntegerTable integer_table;
  std::unique_ptr<TableLevels<PairTable>> pair_levels;
  std::unique_ptr<TableLevels<FloatTable>> float_levels;

  explicit Decoder(const Weight& w)
      : weight(w), span(span_of(w)), spans(ceil_div(w.width, span)), integer_table(w.table) {
    if (!w.table) return;
    pair_levels.reset(new TableLevels<PairTable>{PairTable(integer_table.levels)});
    float_levels.reset(new TableLevels<FloatTable>{FloatTable(w.table)});
  }

  // Calls `body(levels)` with the decoder for this weight, which gives pairs or floats.
  template <bool kPairs, class Body>
  QL_INLINE void with_levels(Body body) const {
    if (weight.table) {
      if constexpr (kPairs) {
        return body(*pair_levels);
      } else {
        return body(*float_levels);
      }
    }
    if (weight.bits == 2) return body(IntegerLevels<2>{});
    if (weight.bits == 3) return body(IntegerLevels<3>{});
    if (weight.bits == 4) return body(IntegerLevels<4>{});
    body(IntegerLevels<8>{});
  }
};
