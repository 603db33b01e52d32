// The kernel for a few tokens, where memory is the limit. It streams along weight rows as they are stored:
// each lane holds consecutive codes, forms their dot product with x, and adds that, scaled, to a float sum.
//
// One stream of addresses leaves a core far short of its bandwidth, so the rows of a task are read as
// kStreams separate runs. They share each load of x, and their steps alternate, so that none waits.

constexpr int64_t kPrefetchBytes = 2048;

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
      words = widen_shorts(codes);
      words |= words << 12;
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
      levels.decode(Octet<2>::from_halves(swap_middle_bytes(widen_shorts(codes))), parts);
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

// How the lanes of one vector find their span's statistics.
enum class Reach { kWholeVector, kSeveralLanes, kOneLane };

class RowKernel {
 public:
  // Adds the products of rows `row .. row + rows` to sums[token][0 .. rows].
  void run(const Decoder& decoder, const Prepared& x, int64_t row, int rows, SumRows sums) {
    const Task task{decoder, x, row, rows, sums};
    statistics_.select(decoder.weight, decoder.span, 0, decoder.spans);
    x.layout.method == Method::kRow16 ? choose_codec<true>(task) : choose_codec<false>(task);
  }

 private:
  struct Task {
    const Decoder& decoder;
    const Prepared& x;
    int64_t row;
    int rows;
    SumRows sums;
  };

  // One row of each stream.
  struct Turn {
    const char* codes[kStreams];
    RowStatistics statistics[kStreams];
  };

  template <bool kNarrow>
  void choose_codec(const Task& task) {
    constexpr int kPlanes = kNarrow ? 2 : 3;
    task.decoder.with_levels<kNarrow>([&](const auto& levels) {
      using Levels = std::decay_t<decltype(levels)>;
      if constexpr (Levels::kBits == 8 && !kNarrow) {
        __builtin_unreachable();  // this takes the tile kernel
      } else if constexpr (Levels::kIsTable || !kHasByteDot || Levels::kBits == 3 || Levels::kBits == 8) {
        choose_reach(task, LevelCodec<Levels, kNarrow>{levels});
      } else if constexpr (Levels::kBits == 4) {
        choose_reach(task, ByteCodec<4, 2, kPlanes>{});
      } else if (task.x.layout.byte_fields == 4) {
        choose_reach(task, ByteCodec<2, 4, kPlanes>{});
      } else {
        choose_tokens<Reach::kOneLane>(task, ByteCodec<2, 2, kPlanes>{});
      }
    });
  }

  template <class Codec>
  void choose_reach(const Task& task, const Codec& codec) {
    const int lanes = task.decoder.span / Codec::kLaneCodes;
    if constexpr (kLanes * Codec::kLaneCodes <= kMaxSpan) {
      if (lanes >= kLanes) return choose_tokens<Reach::kWholeVector>(task, codec);
    }
    lanes > 1 ? choose_tokens<Reach::kSeveralLanes>(task, codec)
              : choose_tokens<Reach::kOneLane>(task, codec);
  }

  template <Reach kReach, class Codec, int kTokens = Codec::kTokens>
  void choose_tokens(const Task& task, const Codec& codec, int token = 0) {
    for (; task.x.tokens() - token >= kTokens; token += kTokens)
      multiply<kReach, kTokens>(task, codec, token);
    if constexpr (kTokens > 1) choose_tokens<kReach, Codec, kTokens - 1>(task, codec, token);
  }

  // Finds the rows of a turn wherever they are, also at the end of the weight.
  __attribute__((noinline)) void find_turn(const Task& task, int64_t first, int64_t stream_rows,
                                           int64_t bytes_read, Turn& turn) {
    const Weight& w = task.decoder.weight;
    const int64_t row_bytes = w.row_bytes();
    for (int s = 0; s < kStreams; ++s) {
      const int64_t row = task.row + std::min<int64_t>(first + s * stream_rows, task.rows - 1);
      turn.codes[s] = w.qweight + row * row_bytes;
      // Rows are read in whole vectors. What lies past one meets zeros in x, but must be ours to read.
      if (bytes_read > (w.out_features - row) * row_bytes) {
        turn.codes[s] = padded_copy(turn.codes[s], row_bytes, last_rows_[s]);
      }
      turn.statistics[s] = statistics_.find(row, s);
    }
  }

  // The lanes' entries of `spans`, for a vector of codes that starts in span `first`.
  template <Reach kReach>
  static QL_INLINE F32 per_lane(const F32& spans, int first, I32 picks) {
    if constexpr (kReach == Reach::kWholeVector) return splat(reinterpret_cast<const float*>(&spans)[first]);
    return kReach == Reach::kSeveralLanes ? spread(spans, first, picks) : spans;
  }

  // Statistics are read a vector of spans at a time, between the codes, so that prefetching never pauses.
  template <Reach kReach, int kTokens, class Codec>
  __attribute__((noinline)) void multiply(const Task& task, const Codec codec, int token) {
    // Subtracting offsets lane by lane keeps the running sum small, as float32's bound needs.
    constexpr bool kOffsetsByLane = !Codec::kIsNarrow && !Codec::kIsTable;
    const Weight& w = task.decoder.weight;
    const StatisticsForm form = statistics_.form();
    const bool float_offsets = w.has_float_offsets();
    const int lanes_shift =
        kReach == Reach::kOneLane ? 0 : __builtin_ctz(task.decoder.span / Codec::kLaneCodes);
    const int64_t scale_bytes = Statistics::scale_bytes(w), zero_bytes = Statistics::zero_bytes(w);
    const float *steps = task.x.steps(token), *x_sums = task.x.sums(token);
    const char* inputs = task.x.values(token);
    const int64_t steps_stride = task.x.spans(), sums_stride = task.x.sums(1) - task.x.sums(0);
    const int64_t inputs_stride = task.x.values(1) - task.x.values(0);

    const I32 first_picks = lane_numbers() >> lanes_shift;

    const float unit = Codec::kIsNarrow && Codec::kIsTable ? task.decoder.integer_table.unit : 1;
    const int64_t row_bytes = w.row_bytes(), vectors = ceil_div(row_bytes, Codec::kBytes), rows = task.rows;
    const int64_t scale_row = w.groups * scale_bytes, zero_row = w.groups * zero_bytes;
    // Neighbouring rows share the coefficients of coded statistics, so those are taken side by side.
    const bool is_coded = w.offsets == Offsets::kCoded;
    const int64_t turns = ceil_div(rows, kStreams), turn_rows = is_coded ? kStreams : 1,
                  stream_rows = is_coded ? 1 : turns;
    const int64_t turns_ahead = ceil_div(kPrefetchBytes, row_bytes);
    // Rows are at least 12 bytes long, so what is read past the last one is in the weight too.
    const bool is_inside =
        rows % kStreams == 0 && statistics_.is_in_place(task.row + rows + kVectorBytes / 8);
    const SumRows sums{task.sums.of(token), task.sums.stride};
    Turn turn;
    int64_t following = 0;  // turns whose rows directly follow those of the turn before
    for (int64_t index = 0; index < turns; ++index) {
      if (following-- > 0) {
        QL_UNROLL for (int s = 0; s < kStreams; ++s) {
          turn.codes[s] += turn_rows * row_bytes;
          turn.statistics[s].scales += turn_rows * scale_row, turn.statistics[s].zeros += zero_row;
        }
      } else {
        find_turn(task, index * turn_rows, stream_rows, vectors * Codec::kBytes + (Codec::kBits == 3 ? 8 : 0),
                  turn);
        const int64_t sharing = w.shared_rows - (task.row + index * turn_rows) % w.shared_rows;
        following = !is_inside ? 0 : is_coded ? sharing / kStreams - 1 : turns;
      }
      // Near its end, a stream prefetches its counterpart in the next task.
      const bool is_near_end = index + turns_ahead >= turns;
      const int64_t rows_ahead = turns_ahead * turn_rows + (is_near_end ? rows - turns * turn_rows : 0);
      const int64_t codes_ahead = is_coded || is_near_end ? rows_ahead * row_bytes : kPrefetchBytes;
      const int64_t scales_ahead = rows_ahead * scale_row, zeros_ahead = rows_ahead * zero_row;
      F32 totals[kTokens][kStreams] = {};
      for (int64_t j = 0, v = 0; v < vectors; j += kLanes) {
        SpanVector spans[kStreams];
        form.read(turn.statistics, j, spans);
        QL_UNROLL for (int s = 0; s < kStreams; ++s) {
          prefetch(turn.statistics[s].scales, scales_ahead + j * scale_bytes);
          if (zero_bytes) prefetch(turn.statistics[s].zeros, zeros_ahead + j * zero_bytes);
        }
        if (!Codec::kIsTable && !float_offsets) {
          QL_UNROLL for (int s = 0; s < kStreams; ++s) spans[s].shift *= spans[s].scale;
        }
        F32 factors[kTokens][kStreams], offsets[kStreams];
        QL_UNROLL for (int t = 0; t < kTokens; ++t) {
          QL_UNROLL for (int s = 0; s < kStreams; ++s) {
            factors[t][s] = spans[s].scale * load<F32>(steps + t * steps_stride + j);
            if constexpr (kOffsetsByLane) {
              offsets[s] = spans[s].shift;
            } else if constexpr (!Codec::kIsTable) {
              totals[t][s] -= spans[s].shift * load<F32>(x_sums + t * sums_stride + j);
            }
          }
        }

        const int64_t end = std::min(vectors, v + (1 << lanes_shift));
        int lane = 0;
        I32 picks = first_picks;
        do {
          typename Codec::Part parts[kStreams][Codec::kParts];
          QL_UNROLL for (int s = 0; s < kStreams; ++s) {
            prefetch(turn.codes[s], codes_ahead + v * Codec::kBytes);
            codec.decode(turn.codes[s] + v * Codec::kBytes, parts[s]);
          }
          const int first = lane >> lanes_shift;
          QL_UNROLL for (int t = 0; t < kTokens; ++t) {
            F32 dots[kStreams];
            Codec::dot(parts, inputs + t * inputs_stride + v * Codec::kInputs * kVectorBytes, dots);
            QL_UNROLL for (int s = 0; s < kStreams; ++s) {
              totals[t][s] += dots[s] * per_lane<kReach>(factors[t][s], first, picks);
              if constexpr (kOffsetsByLane) {
                totals[t][s] -= per_lane<kReach>(offsets[s], first, picks) *
                                load<F32>(x_sums + t * sums_stride + v * kLanes);
              }
            }
          }
          ++v, lane += kLanes, picks += kLanes >> lanes_shift;
        } while (kReach != Reach::kOneLane && v < end);
      }

      QL_UNROLL for (int t = 0; t < kTokens; ++t) {
        float results[kStreams];
        sum_streams(totals[t], results);
        QL_UNROLL for (int s = 0; s < kStreams; ++s) {
          const int64_t output = index * turn_rows + s * stream_rows;
          if (output < rows) sums.of(t)[output] += results[s] * unit;
        }
      }
    }
  }

  Statistics statistics_;
  Buffer<char> last_rows_[kStreams];
};
