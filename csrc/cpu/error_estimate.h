// Whether a token's result is within its bound although x was rounded to integers.
//
// It nearly always is: an input large enough to set a coarse step also makes the result large. It is not when
// that input meets zero or tiny weights, or when the result is a small difference of large sums. So the error
// is estimated from a sample of the statistics and held against the result itself.

// For sums of squares. The tolerances leave room for the output's own rounding, and for the estimate's.
bool is_within_bound(float error, float result, DType dtype) {
  const float tolerance = dtype == DType::kFloat32 ? 2.5e-6f : dtype == DType::kFloat16 ? 7e-4f : 4e-3f;
  return !(error > tolerance * tolerance * result);
}

// Sums over some outputs of one token, in units of its largest step. They are plain sums, so that the verdict
// does not depend on how the outputs are shared out.
struct Energies {
  float result = 0;                     // of squares, over all of them
  float samples = 0;                    // the rest are over so many of them
  float sampled_result = 0, noise = 0;  // of squares
  float drift = 0;

  void operator+=(const Energies& other) {
    result += other.result, samples += other.samples, sampled_result += other.sampled_result;
    noise += other.noise, drift += other.drift;
  }

  // Rows that the sample missed may be far larger, so it must also hold against its own results.
  bool within_bound(int64_t outputs, DType dtype) const {
    if (samples == 0) return true;
    return is_within_bound(noise + drift * drift / samples,
                           std::min(sampled_result, result * (samples / outputs)), dtype);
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

// For weights that were rounded as well as x, with a mean error of `bias` units.
class RoundedWeightError {
 public:
  // For each of x's spans, `squared_units` holds the sum over all outputs. They are overwritten.
  RoundedWeightError(float* squared_units, int64_t spans, float bias) : units_(squared_units), bias_(bias) {
    for (int64_t j = 0; j < spans; ++j) squared_units[j] = std::sqrt(squared_units[j]);
  }

  // The sum of squares over those outputs, in units of the token's largest step.
  float of(const Prepared& x, int64_t token) const {
    // In steps: the most that the squares of a span of x, and of an output's weights, add up to.
    constexpr float kSquares = kTablePairSum * 32768 + kMaxSpan * float(kTablePairLimit) * kTablePairLimit;
    const float per_step = x.per_largest_step(token);
    F32 noise{}, drift{};
    for (int64_t j = 0; j < x.spans(); j += kLanes) {
      const F32 unit = load<F32>(units_ + j), error = unit * (load<F32>(x.steps(token) + j) * per_step);
      noise += error * error;
      drift += unit * (load<F32>(x.sums(token) + j) * per_step);
    }
    const float shared = bias_ * sum_lanes(drift);
    return sum_lanes(noise) * (kSquares / 12) + shared * shared;
  }

 private:
  const float* units_;
  const float bias_;
};

class ErrorEstimate {
 public:
  // `sums` holds the results for rows `row .. row + rows`. Writes one entry for each token.
  void run(const Decoder& decoder, const Prepared& x, int64_t row, int rows, SumRows sums,
           Energies* energies) {
    const int64_t spans = round_up(decoder.spans, kLanes);
    float *squares = samples_.reserve(2 * spans), *levers = squares + spans;
    sample(decoder, row, rows, squares, levers);
    const float drift = drift_per_unit(decoder, x.layout);
    // A 16-bit x has its offsets subtracted from long sums, which lose as much whatever their signs.
    const bool is_signed = decoder.weight.table || x.layout.method == Method::kRow24;

    for (int64_t t = 0; t < x.tokens(); ++t) {
      const float unit = x.per_largest_step(t);
      F32 noise{}, lever{};
      for (int64_t j = 0; j < spans; j += kLanes) {
        const F32 step = load<F32>(x.steps(t) + j) * unit;
        noise += load<F32>(squares + j) * step * step;
        if (drift == 0) continue;
        const F32 term = load<F32>(levers + j) * (load<F32>(x.sums(t) + j) * unit);
        lever += is_signed ? term : F32(U32(term) & 0x7FFFFFFF);
      }
      float sampled_result = 0;
      for (int first = 0; first < rows; first += kRowsPerSample) {
        const float result = sums.of(t)[sampled_row(row, rows, first)] * unit;
        sampled_result += result * result;
      }
      // Rounding to a step adds step^2 / 12 to the variance of each input.
      energies[t] = {sum_of_squares(sums.of(t), rows, unit), float(ceil_div(rows, kRowsPerSample)),
                     sampled_result, sum_lanes(noise) * decoder.span / 12, drift * sum_lanes(lever)};
    }
  }

 private:
  static constexpr int kRowsPerSample = 16;

  // The one that stands for the task's rows from `first`.
  static QL_INLINE int sampled_row(int64_t row, int rows, int first) {
    return std::min<int>(first + (row + first) / kRowsPerSample % kRowsPerSample, rows - 1);
  }

  // Besides the noise, some errors grow with the sum of x: a rounded table's bias, and what float32 loses
  // when offsets are subtracted. This is their size for each unit of scale, or offset, times that sum.
  static float drift_per_unit(const Decoder& decoder, const Layout& layout) {
    if (!layout.span_sums) return 0;
    if (layout.method == Method::kRow24) return layout.byte_fields ? 1.5e-8f : 4e-8f;
    return decoder.weight.table ? decoder.integer_table.bias
                                : 4e-8f * std::sqrt(decoder.weight.width / 32.0f);
  }

  // For each span, sums over the sampled rows: of the mean square weight, and of what multiplies the sum of
  // x.
  __attribute__((noinline)) void sample(const Decoder& decoder, int64_t row, int rows, float* squares,
                                        float* levers) {
    const Weight& w = decoder.weight;
    const bool is_table = w.table, float_offsets = w.has_float_offsets();
    // Codes are taken to scatter about the middle level, somewhat more widely than evenly spread ones do.
    const float middle = is_table ? 0 : ((1 << w.bits) - 1) / 2.0f;
    const float scatter = is_table ? 0.6f * decoder.integer_table.largest : 0.35f * (1 << w.bits);
    std::fill(squares, levers + (levers - squares), 0.0f);
    statistics_.select(w, decoder.span, 0, decoder.spans);
    const StatisticsForm form = statistics_.form();
    for (int first = 0; first < rows; first += kRowsPerSample) {
      const RowStatistics found = statistics_.find(row + sampled_row(row, rows, first));
      for (int64_t j = 0; j < decoder.spans; j += kLanes) {
        const SpanVector stored = form.read(found, j);
        const F32 offset = float_offsets ? stored.shift : stored.shift * stored.scale;
        // A group's mean meets the sum of x's errors. That is one draw for all outputs, and so counts thrice.
        const F32 mean = 3 * (stored.scale * middle - offset), deviation = stored.scale * scatter;
        store(squares + j, load<F32>(squares + j) + mean * mean + deviation * deviation);
        store(levers + j, load<F32>(levers + j) + F32(U32(is_table ? stored.scale : offset) & 0x7FFFFFFF));
      }
    }
  }

  Statistics statistics_;
  Buffer<float> samples_;
};
