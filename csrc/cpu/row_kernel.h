// The kernel for one or two tokens, where memory is the limit. It streams along weight rows as they are
// stored: each lane holds consecutive codes, forms their dot product with x, and adds that, scaled, to a
// float sum.

constexpr int kMaxRowTokens = 2;

// One stream of addresses leaves a core far short of its bandwidth, so the rows of a task are read as
// kStreams separate runs. They also share each load of x.
constexpr int64_t kPrefetchBytes = 1024;

// A codec says how a vector of codes is loaded and multiplied by its vectors of x.
template <int kBits, int kFields, int kPlanes>
struct ByteCodec {
  static constexpr int kLaneCodes = 4 * kFields, kBytes = kLanes * kLaneCodes * kBits / 8;
  static constexpr int kInputs = kPlanes * kFields;
  static constexpr bool kOffsetsByLane = kPlanes == 3;

  QL_INLINE F32 dot(const char* codes, const U32 (&x)[kInputs]) const {
    U32 words;
    if constexpr (kBytes == kVectorBytes) {
      words = load<U32>(codes);
    } else {
      words = widen_shorts(codes);
      words |= words << 12;
    }
    U32 fields[kFields];
    QL_UNROLL for (int f = 0; f < kFields; ++f) fields[f] =
        words >> f * kBits & ((1 << kBits) - 1) * 0x01010101;
    return to_float(I32(dot_planes<kFields, kPlanes>(fields, x)));
  }
};

template <class Levels, bool kPairs>
struct OctetCodec {
  static constexpr int kBits = Levels::kBits, kLaneCodes = 8, kBytes = kLanes * kBits;
  static constexpr int kInputs = kPairs ? 4 : 8;
  static constexpr bool kOffsetsByLane = !kPairs && !Levels::kIsTable;
  Levels levels;

  QL_INLINE F32 dot(const char* codes, const U32 (&x)[kInputs]) const {
    const auto octet =
        Octet<kBits>::from_halves(kBits == 4 ? load<U32>(codes) : swap_middle_bytes(widen_shorts(codes)));
    std::conditional_t<kPairs, U32, F32> decoded[kInputs];
    levels.decode(octet, decoded);
    if constexpr (kPairs) {
      const U32 even = dot_pairs(dot_pairs(U32{}, decoded[0], x[0]), decoded[2], x[2]);
      return to_float(I32(dot_pairs(dot_pairs(even, decoded[1], x[1]), decoded[3], x[3])));
    } else {
      F32 sums[2] = {decoded[0] * F32(x[0]), decoded[1] * F32(x[1])};
      QL_UNROLL for (int i = 2; i < 8; ++i) sums[i % 2] += decoded[i] * F32(x[i]);
      return sums[0] + sums[1];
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
      if constexpr (Levels::kBits == 3 || Levels::kBits == 8) {
        __builtin_unreachable();  // these always take the tile kernel
      } else if constexpr (Levels::kIsTable || !kHasByteDot) {
        choose_reach(task, OctetCodec<Levels, kNarrow>{levels});
      } else if (task.x.layout.byte_fields == 2) {
        choose_reach(task, ByteCodec<Levels::kBits, 2, kPlanes>{});
      } else if constexpr (Levels::kBits == 2) {
        choose_reach(task, ByteCodec<2, 4, kPlanes>{});
      }
    });
  }

  template <class Codec>
  void choose_reach(const Task& task, const Codec& codec) {
    const int lanes = task.decoder.span / Codec::kLaneCodes;
    if (lanes >= kLanes) return multiply<Reach::kWholeVector>(task, codec);
    lanes > 1 ? multiply<Reach::kSeveralLanes>(task, codec) : multiply<Reach::kOneLane>(task, codec);
  }

  template <Reach kReach>
  static QL_INLINE F32 per_lane(const float* statistics, I32 index) {
    if constexpr (kReach == Reach::kWholeVector) return splat(*statistics);
    return kReach == Reach::kSeveralLanes ? spread(statistics, index) : load<F32>(statistics);
  }

  template <Reach kReach, class Codec>
  __attribute__((noinline)) void multiply(const Task& task, const Codec codec) {
    const Weight& w = task.decoder.weight;
    const int64_t row_bytes = w.row_bytes(), vectors = ceil_div(row_bytes, Codec::kBytes);
    const int span_shift = __builtin_ctz(task.decoder.span);
    I32 index;
    for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane * Codec::kLaneCodes >> span_shift;
    const int64_t stride = task.x.spans() + kLanes;
    float *factors = zeroed_factors(stride, task.decoder.spans), *offsets = factors + kStreams * stride;

    // Neighbouring rows share the coefficients of coded statistics, so those are taken side by side.
    const int turns = ceil_div(task.rows, kStreams);
    const int turn_rows = w.offsets == Offsets::kCoded ? kStreams : 1,
              stream_rows = turn_rows == 1 ? turns : 1;
    const int64_t turns_ahead = ceil_div(kPrefetchBytes, row_bytes);
    for (int turn = 0; turn < turns; ++turn) {
      // Near its end, a stream prefetches its counterpart in the next task.
      const int64_t rows_ahead =
          turns_ahead * turn_rows + (turn + turns_ahead < turns ? 0 : task.rows - turns * turn_rows);
      int64_t rows[kStreams];
      const char* codes[kStreams];
      QL_UNROLL for (int s = 0; s < kStreams; ++s) {
        rows[s] = task.row + std::min(turn * turn_rows + s * stream_rows, task.rows - 1);
        codes[s] = w.qweight + rows[s] * row_bytes;
        // Rows are read in whole vectors. What lies past one meets zeros in x, but must be ours to read.
        if (vectors * Codec::kBytes > (w.out_features - rows[s]) * row_bytes) {
          codes[s] = padded_copy(codes[s], row_bytes, last_rows_[s]);
        }
        Statistics::prefetch_row(w, rows[s] + rows_ahead, 0, w.groups);
      }

      for (int64_t token = 0; token < task.x.tokens(); ++token) {
        F32 totals[kStreams];
        scale_steps<Codec::kOffsetsByLane>(task, token, rows, factors, stride, offset_totals_);
        QL_UNROLL for (int s = 0; s < kStreams; ++s) totals[s] = offset_totals_[s];
        const char* inputs = task.x.values(token);
        const float* x_sums = task.x.sums(token);
        for (int64_t v = 0; v < vectors; ++v) {
          U32 x[Codec::kInputs];
          QL_UNROLL for (int i = 0; i < Codec::kInputs; ++i) {
            x[i] = load<U32>(inputs + (v * Codec::kInputs + i) * kVectorBytes);
          }
          const int64_t j = v * kLanes * Codec::kLaneCodes >> span_shift;
          QL_UNROLL for (int s = 0; s < kStreams; ++s) {
            prefetch(codes[s], rows_ahead * row_bytes + v * Codec::kBytes);
            const F32 dot = codec.dot(codes[s] + v * Codec::kBytes, x);
            const F32 factor = per_lane<kReach>(factors + s * stride + j, index);
            if constexpr (Codec::kOffsetsByLane) {
              totals[s] += dot * factor -
                           per_lane<kReach>(offsets + s * stride + j, index) * load<F32>(x_sums + v * kLanes);
            } else {
              totals[s] += dot * factor;
            }
          }
        }
        float* sums = task.sums.of(token);
        QL_UNROLL for (int s = 0; s < kStreams; ++s) {
          const int output = turn * turn_rows + s * stream_rows;
          if (output < task.rows) sums[output] += sum_lanes(totals[s]);
        }
      }
    }
  }

  // Writes each row's scale * step to `factors`. Offsets either go into `totals` at once, or after the
  // factors, to be subtracted lane by lane: that keeps the running sum small, as float32's bound needs.
  template <bool kOffsetsByLane>
  __attribute__((noinline)) void scale_steps(const Task& task, int token, const int64_t (&rows)[kStreams],
                                             float* factors, int64_t stride, F32 (&totals)[kStreams]) {
    const Weight& w = task.decoder.weight;
    const int64_t spans = task.decoder.spans;
    const float *steps = task.x.steps(token), *x_sums = task.x.sums(token);
    const bool is_table = w.table, float_offsets = w.has_float_offsets();
    const float unit = task.x.layout.method == Method::kRow16 ? task.decoder.integer_table.unit : 1;
    statistics_.visit(w, task.decoder.span, 0, spans, [&](auto read_row) __attribute__((always_inline)) {
      for (int s = 0; s < kStreams; ++s) {
        const auto read = read_row(rows[s]);
        float *factor = factors + s * stride, *offsets = factor + kStreams * stride;
        F32 total{};
        for (int64_t j = 0; j < spans && is_table; j += kLanes)
          store(factor + j, read(j).scale * load<F32>(steps + j) * unit);
        for (int64_t j = 0; j < spans && !is_table; j += kLanes) {
          const SpanVector stored = read(j);
          store(factor + j, stored.scale * load<F32>(steps + j));
          const F32 offset = float_offsets ? stored.shift : stored.shift * stored.scale;
          if constexpr (kOffsetsByLane) {
            store(offsets + j, offset);
          } else {
            total -= offset * load<F32>(x_sums + j);
          }
        }
        totals[s] = total;
      }
    });
  }

  // The last vector of a row may reach past its spans, and must find zeros there.
  float* zeroed_factors(int64_t stride, int64_t spans) {
    float* factors = factors_.reserve(2 * kStreams * stride);
    for (int s = 0; s < 2 * kStreams; ++s)
      std::fill(factors + s * stride + spans, factors + (s + 1) * stride, 0.0f);
    return factors;
  }

  Statistics statistics_;
  Buffer<float> factors_;
  Buffer<char> last_rows_[kStreams];
  F32 offset_totals_[kStreams];
};
