// Whether a token's result is within its bound although x was rounded to integers.
//
// It nearly always is: an input large enough to set a coarse step also makes the result large. It is not when
// that input meets zero or tiny weights, or when the result is a small difference of large sums. So the error
// is estimated from a sample of the statistics and held against the result itself.

// Sums of squares over some outputs of one token, in units of its largest step.
struct Energies {
  float error = 0, result = 0;

  void operator+=(const Energies& other) { error += other.error, result += other.result; }

  // The tolerances leave room for the output's own rounding, and for the estimate's.
  bool within_bound(DType dtype) const {
    const float tolerance = dtype == DType::kFloat32 ? 2.5e-6f : dtype == DType::kFloat16 ? 7e-4f : 4e-3f;
    return !(error > tolerance * tolerance * result);
  }
};

// Of `count` values, each times `unit`. Reads whole vectors.
QL_INLINE float sum_of_squares(const float* values, int64_t count, float unit) {
  F32 squares{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 scaled = lane_numbers() < int(count - i) ? load<F32>(values + i) * unit : F32{};
    squares += scaled * scaled;
  }
  return sum_lanes(squares);
}

// An estimate from above, for weights that were rounded as well as x.
class RoundedWeightError {
 public:
  // For each of x's spans, `squared_units` holds the sum over all outputs. They are overwritten.
  RoundedWeightError(float* squared_units, int64_t spans) : units_(squared_units) {
    for (int64_t j = 0; j < spans; ++j) squared_units[j] = std::sqrt(squared_units[j]);
  }

  // The sum of squares over those outputs, in units of the token's largest step.
  float of(const Prepared& x, int64_t token) const {
    // In steps: the most that the squares of a span of x, and of an output's weights, add up to.
    constexpr float kSquares = kTablePairSum * 32768 + kMaxSpan * float(kTablePairLimit) * kTablePairLimit;
    constexpr float kBias = 0.1f;  // of the weights' rounding, in steps, where few distinct values repeat
    const float per_step = x.per_largest_step(token);
    F32 noise{}, drift{};
    for (int64_t j = 0; j < x.spans(); j += kLanes) {
      const F32 unit = load<F32>(units_ + j), error = unit * (load<F32>(x.steps(token) + j) * per_step);
      noise += error * error;
      drift += unit * (load<F32>(x.sums(token) + j) * per_step);
    }
    const float shared = kBias * sum_lanes(drift);
    return sum_lanes(noise) * (kSquares / 12) + shared * shared;
  }

 private:
  const float* units_;
};

class ErrorEstimate {
 public:
  // `sums` holds the results for rows `row .. row + rows`. Writes one entry for each token.
  void run(const Decoder& decoder, const Prepared& x, int64_t row, int rows, SumRows sums,
           Energies* energies) {
    const int64_t spans = round_up(decoder.spans, kLanes);
    float *squares = samples_.reserve(2 * spans), *levers = squares + spans;
    const int sampled = sample(decoder, row, rows, squares, levers);
    const bool is_table = decoder.weight.table;
    const float drift = drift_per_unit(decoder, x.layout);

    for (int64_t t = 0; t < x.tokens(); ++t) {
      const float unit = x.per_largest_step(t);
      F32 noise{}, lever{};
      for (int64_t j = 0; j < spans; j += kLanes) {
        const F32 step = load<F32>(x.steps(t) + j) * unit;
        noise += load<F32>(squares + j) * step * step;
        if (drift == 0) continue;
        const F32 term = load<F32>(levers + j) * (load<F32>(x.sums(t) + j) * unit);
        lever += is_table ? term : F32(U32(term) & 0x7FFFFFFF);
      }
      // Rounding to a step adds step^2 / 12 to the variance of each input.
      const float shared = drift * sum_lanes(lever) / sampled;
      energies[t] = {rows * (sum_lanes(noise) / sampled * decoder.span / 12 + shared * shared),
                     sum_of_squares(sums.of(t), rows, unit)};
    }
  }

 private:
  static constexpr int kRowsPerSample = 8, kMostSamples = 8;

  // Besides the noise, some errors grow with the sum of x: a rounded table's bias, and what float32 loses
  // when offsets are subtracted from a long sum. This is their size for each unit of scale, or offset, times
  // that sum.
  static float drift_per_unit(const Decoder& decoder, const Layout& layout) {
    if (!layout.span_sums) return 0;
    return decoder.weight.table ? decoder.integer_table.bias
                                : 4e-8f * std::sqrt(decoder.weight.width / 32.0f);
  }

  // For each span, sums over the sampled rows: of the mean square weight, and of what multiplies the sum of
  // x.
  __attribute__((noinline)) int sample(const Decoder& decoder, int64_t row, int rows, float* squares,
                                       float* levers) {
    const Weight& w = decoder.weight;
    const int sampled = std::min<int>(ceil_div(rows, kRowsPerSample), kMostSamples);
    const bool is_table = w.table, float_offsets = w.has_float_offsets();
    // Codes are taken to scatter about the middle level, somewhat more widely than evenly spread ones do.
    const float middle = is_table ? 0 : 1 << (w.bits - 1);
    const float scatter = is_table ? 0.6f * decoder.integer_table.largest : 0.7f * middle;
    std::fill(squares, levers + (levers - squares), 0.0f);
    statistics_.select(w, decoder.span, 0, decoder.spans);
    const StatisticsForm form = statistics_.form();
    for (int i = 0; i < sampled; ++i) {
      const RowStatistics found = statistics_.find(row + std::min(i * (rows / sampled) + i, rows - 1));
      for (int64_t j = 0; j < decoder.spans; j += kLanes) {
        const SpanVector stored = form.read(found, j);
        const F32 offset = float_offsets ? stored.shift : stored.shift * stored.scale;
        const F32 mean = stored.scale * middle - offset, deviation = stored.scale * scatter;
        store(squares + j, load<F32>(squares + j) + mean * mean + deviation * deviation);
        store(levers + j, load<F32>(levers + j) + F32(U32(is_table ? stored.scale : offset) & 0x7FFFFFFF));
      }
    }
    return sampled;
  }

  Statistics statistics_;
  Buffer<float> samples_;
};
