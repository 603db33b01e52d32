// The kernel for a few tokens, where memory is the limit. It streams along weight rows as they are stored:
// each lane holds consecutive codes, forms their dot product with x, and adds that, scaled, to a float sum.
// The streams share each load of x, and their steps alternate, so that none waits for its own results.

// How the lanes of one vector find their span's statistics.
enum class Reach { kWholeVector, kSeveralLanes, kOneLane };

class RowKernel {
 public:
  // Adds the products of rows `row .. row + rows` to sums[token][0 .. rows].
  void run(const Decoder& decoder, const Prepared& x, int64_t row, int rows, SumRows sums) {
    const Task task{decoder, x, row, rows, sums};
    finder_.statistics.select(decoder.weight, decoder.span, 0, decoder.spans);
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
    const StatisticsForm form = finder_.statistics.form();
    const bool float_offsets = w.has_float_offsets();
    const int lanes_shift =
        kReach == Reach::kOneLane ? 0 : __builtin_ctz(task.decoder.span / Codec::kLaneCodes);
    const auto sums_of = [&](int t) { return kOffsetsByLane ? task.x.lane_sums(t) : task.x.sums(t); };
    const float *steps = task.x.steps(token), *x_sums = sums_of(token);
    const char* inputs = task.x.values(token);
    const int64_t steps_stride = task.x.spans(), sums_stride = sums_of(1) - sums_of(0);
    const int64_t inputs_stride = task.x.values(1) - task.x.values(0);
    const I32 first_picks = lane_numbers() >> lanes_shift;
    const float unit = Codec::kIsNarrow && Codec::kIsTable ? task.decoder.integer_table.unit : 1;
    const int64_t vectors = ceil_div(w.row_bytes(), Codec::kBytes), rows = task.rows;
    const SumRows sums{task.sums.of(token), task.sums.stride};

    Streams streams(finder_, w, task.row, task.rows, vectors * Codec::kBytes + (Codec::kBits == 3 ? 8 : 0));
    while (streams.advance()) {
      F32 totals[kTokens][kStreams] = {};
      for (int64_t j = 0, v = 0; v < vectors; j += kLanes) {
        SpanVector spans[kStreams];
        form.read(streams.turn.statistics, j, spans);
        streams.prefetch_statistics(j);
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
            streams.prefetch_codes(s, v * Codec::kBytes);
            codec.decode(streams.turn.codes[s] + v * Codec::kBytes, parts[s]);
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
          if (streams.output(s) < rows) sums.of(t)[streams.output(s)] += results[s] * unit;
        }
      }
    }
  }

  TurnFinder finder_;
};
