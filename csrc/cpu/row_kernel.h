// The kernel for one or two tokens, where memory is the limit. It streams along weight rows as they are
// stored: each lane holds consecutive codes, forms their dot product with x, and adds that, scaled, to a
// float sum.

// Weight rows in one task. Sums are kept as [token][kBlockRows].
constexpr int kBlockRows = 32;

// The hardware's prefetcher alone leaves half of the bandwidth unused.
constexpr int64_t kPrefetchBytes = 4096;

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
  void run(const Decoder& decoder, const Prepared& x, int64_t row, int rows, float* sums) {
    const Task task{decoder, x, row, rows, sums};
    x.layout.method == Method::kRow16 ? choose_codec<true>(task) : choose_codec<false>(task);
  }

 private:
  struct Task {
    const Decoder& decoder;
    const Prepared& x;
    int64_t row;
    int rows;
    float* sums;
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
    const int64_t row_bytes = w.row_bytes(), spans = task.decoder.spans, stride = task.x.spans() + kLanes;
    const int64_t vectors = ceil_div(row_bytes, Codec::kBytes);
    const int span_shift = __builtin_ctz(task.decoder.span);
    I32 index;
    for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane * Codec::kLaneCodes >> span_shift;
    const float unit = task.x.layout.method == Method::kRow16 ? task.decoder.integer_table.unit : 1;

    // Each row's scale * step, then its offsets. Reads may run past a row's spans, into zeros.
    float* factors = factors_.reserve(2 * kRowsTogether * stride);
    if (stride != zeroed_stride_ || spans != zeroed_spans_)
      std::fill_n(factors, 2 * kRowsTogether * stride, 0.0f);
    zeroed_stride_ = stride, zeroed_spans_ = spans;
    float* offsets = factors + kRowsTogether * stride;

    // Statistics are read for as many rows as fit the first-level cache with ease.
    const int batch = spans <= 32 ? kBlockRows : spans <= 128 ? 8 : kRowsTogether;
    StatisticsPrefetcher upcoming(w, task.row + std::max<int64_t>(2 * batch, kPrefetchBytes / row_bytes),
                                  kRowsTogether, 1);
    for (int first = 0; first < task.rows; first += kRowsTogether) {
      if (first % batch == 0)
        statistics_.read(w, task.row + first, std::min(batch, task.rows - first), 0, spans);
      upcoming.advance();
      const int live = std::min(kRowsTogether, task.rows - first);
      const char* codes = readable_rows(w, task.row + first, live, vectors * Codec::kBytes);

      for (size_t slot = 0; slot < task.x.tokens.size(); ++slot) {
        const float *steps = task.x.steps(slot), *x_sums = task.x.sums(slot);
        F32 totals[kRowsTogether] = {};
        QL_UNROLL for (int r = 0; r < kRowsTogether; ++r) {
          const int64_t at = (first % batch + std::min(r, live - 1)) * spans;
          const float *scale = statistics_.scale + at, *shift = statistics_.shift + at;
          const bool needs_sums = task.x.layout.needs_sums, float_offsets = w.has_float_offsets();
          for (int64_t j = 0; j < spans; j += kLanes) {
            const F32 scales = load<F32>(scale + j);
            if (!needs_sums) {
              store(factors + r * stride + j, scales * load<F32>(steps + j) * unit);
              continue;
            }
            store(factors + r * stride + j, scales * load<F32>(steps + j));
            const F32 offset = float_offsets ? load<F32>(shift + j) : load<F32>(shift + j) * scales;
            // Subtracting offsets lane by lane keeps the running sum small, as float32's bound needs.
            if constexpr (Codec::kOffsetsByLane) {
              store(offsets + r * stride + j, offset);
            } else {
              totals[r] -= offset * load<F32>(x_sums + j);
            }
          }
        }

        const char* inputs = task.x.values(slot);
        const int64_t ahead = kRowsTogether * row_bytes + kPrefetchBytes;
        for (int64_t v = 0; v < vectors; ++v) {
          QL_UNROLL for (int line = 0; line < kRowsTogether * Codec::kBytes; line += kCacheLine) {
            prefetch(codes, ahead + v * kRowsTogether * Codec::kBytes + line);
          }
          U32 x[Codec::kInputs];
          QL_UNROLL for (int i = 0; i < Codec::kInputs; ++i) {
            x[i] = load<U32>(inputs + (v * Codec::kInputs + i) * kVectorBytes);
          }
          const int64_t j = v * kLanes * Codec::kLaneCodes >> span_shift;
          QL_UNROLL for (int r = 0; r < kRowsTogether; ++r) {
            const F32 dot = codec.dot(codes + r * row_bytes + v * Codec::kBytes, x);
            const F32 factor = per_lane<kReach>(factors + r * stride + j, index);
            if constexpr (Codec::kOffsetsByLane) {
              totals[r] += dot * factor -
                           per_lane<kReach>(offsets + r * stride + j, index) * load<F32>(x_sums + v * kLanes);
            } else {
              totals[r] += dot * factor;
            }
          }
        }
        float* sums = task.sums + task.x.tokens[slot] * kBlockRows + first;
        QL_UNROLL for (int r = 0; r < kRowsTogether; ++r) sums[r] += sum_lanes(totals[r]);
      }
    }
  }

  // The loop reads kRowsTogether rows, each in whole vectors; what lies past a row's end meets zeros in x. At
  // the end of the matrix that memory is not ours, so the rows are copied.
  const char* readable_rows(const Weight& w, int64_t row, int live, int64_t read_bytes) {
    const int64_t row_bytes = w.row_bytes(), reach = (kRowsTogether - 1) * row_bytes + read_bytes;
    const char* codes = w.qweight + row * row_bytes;
    if (reach <= (w.out_features - row) * row_bytes) return codes;
    std::memset(last_rows_.reserve(reach), 0, reach);
    return static_cast<char*>(std::memcpy(last_rows_.data(), codes, live * row_bytes));
  }

  Statistics statistics_;
  Buffer<float> factors_;
  Buffer<char> last_rows_;
  int64_t zeroed_stride_ = 0, zeroed_spans_ = 0;
};
