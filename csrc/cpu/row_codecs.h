// How the row kernel multiplies one vector of codes.
//
// A codec turns a vector of codes into kParts vectors, and multiplies those of all streams by a token's
// kInputs vectors. The registers have room to do that for kTokens tokens in one pass.

template <int kCodeBits, int kFields, int kPlanes>
struct ByteCodec {
  static constexpr int kBits = kCodeBits, kLaneCodes = 4 * kFields, kBytes = kLanes * kLaneCodes * kBits / 8;
  static constexpr int kParts = kFields, kInputs = kPlanes * kFields;
  static constexpr bool kIsNarrow = kPlanes == 2, kIsTable = false;
  static constexpr int kTokens = kIsNarrow ? kRowTokens : 2;
  using Part = U32;

  QL_INLINE void decode(const char* codes, U32 (&fields)[kFields]) const {
    U32 words;
    if constexpr (kBytes == kVectorBytes) {
      words = in_register(load<U32>(codes));
    } else {
      words = bytes_to_shorts(codes);
      words |= words << 4;
    }
    QL_UNROLL for (int f = 0; f < kFields; ++f) {
      fields[f] = words >> f * kBits & ((1 << kBits) - 1) * 0x01010101;
    }
  }

  static QL_INLINE void dot(const U32 (&fields)[kStreams][kFields], const char* x, F32 (&dots)[kStreams]) {
    dot_planes<kPlanes>(fields, x, dots);
  }
};

template <class Levels, bool kPairs>
struct LevelCodec {
  static constexpr int kBits = Levels::kBits, kLaneCodes = kBits == 8 ? 4 : 8,
                       kBytes = kLanes * kLaneCodes * kBits / 8;
  static constexpr int kParts = kPairs ? kLaneCodes / 2 : kLaneCodes, kInputs = kParts, kTokens = 2;
  static constexpr bool kIsNarrow = kPairs, kIsTable = Levels::kIsTable;
  using Part = std::conditional_t<kPairs, U32, F32>;
  Levels levels;

  QL_INLINE void decode(const char* codes, Part (&parts)[kParts]) const {
    if constexpr (kBits == 2) {
      levels.decode(Octet<2>::from_halves(bytes_to_shorts(codes)), parts);
    } else if constexpr (kBits == 3) {
      levels.decode(Octet<3>::from_triple(widen_triples(codes)), parts);
    } else if constexpr (kBits == 4) {
      levels.decode(Octet<4>::from_halves(in_register(load<U32>(codes))), parts);
    } else {
      const U32 words = in_register(load<U32>(codes));
      parts[0] = words & 0x00FF00FF, parts[1] = U32(U16(words) >> 8);
    }
  }

  static QL_INLINE void dot(const Part (&parts)[kStreams][kParts], const char* x, F32 (&dots)[kStreams]) {
    Part sums[kStreams] = {};
    QL_UNROLL for (int i = 0; i < kParts; ++i) {
      const Part input = Part(in_register(load<U32>(x + i * kVectorBytes)));
      QL_UNROLL for (int s = 0; s < kStreams; ++s) {
        if constexpr (kPairs) {
          sums[s] = dot_pairs(sums[s], parts[s][i], input);
          dots[s] = to_float(I32(sums[s]));
        } else {
          dots[s] = sums[s] += parts[s][i] * input;
        }
      }
    }
  }
};
