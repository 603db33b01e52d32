// dX = dY W: the tile kernel with the roles swapped. It sums over the weight's rows, and lanes hold its
// columns.
//
// Scales change along the sum here, so they cannot be applied after it. For bfloat16, whose own rounding is
// far coarser, each column's finished weights are rounded to 13 bits instead, a span of rows at a time.

constexpr int kStripColumns = 128;     // stored positions in one task
constexpr int kFewestPairTokens = 16;  // below this, rounding the weights costs more than it saves
constexpr float kRoundingBias = 0.1f;  // of the weights, in their units, where few distinct values repeat

class TransposedKernel {
 public:
  // Adds grad @ W[:, k .. k + kStripColumns] to `sums`. If the weights are rounded, `units` takes for each
  // span of rows the sum of the columns' squared steps.
  void run(const Decoder& decoder, const Prepared& grad, int64_t k, SumRows sums, float* units) {
    const Weight& w = decoder.weight;
    const int columns = std::min<int64_t>(kStripColumns, w.width - k);
    Strip* strips = strips_.reserve(kStripColumns / kPanelRows);
    for (int64_t row = 0; row < w.out_features; row += kPanelDepth) {
      // Rows past the last one repeat it, and meet zeros in the gradient.
      const int rows = std::min<int64_t>(kPanelDepth, w.out_features - row), depth = round_up(rows, 8);
      for (int first = 0; first < rows; first += kPanelRows) {
        for (int64_t next = row + first + kPanelRows; next < row + first + 2 * kPanelRows; ++next) {
          prefetch(w.qweight, next * w.row_bytes() + k * w.bits / 8);
          Statistics::prefetch_row(w, next, k / w.group_size, 1);
        }
        panels_.start(decoder, row + first, std::min(kPanelRows, rows - first), k + columns);
        panels_.decode<false>(k, columns, panel_);
        for_each_panel_row(panel_, columns, [=](int r, int i, U32 values) {
          strips[i / kPanelRows].values[first + r][i % kPanelRows / kLanes] = values;
        });
      }
      for (int i = 0; i < columns; i += kPanelRows) {
        const Strip& strip = strips[i / kPanelRows];
        if (grad.layout.method == Method::kTile16) {
          round_to_pairs(strip, depth, units + row / kMaxSpan);
          multiply_panel<true>({panel_.values, grad, row / kPanelDepth, depth, sums.from(i), &panel_});
        } else {
          multiply_panel<false>({strip.values, grad, row / kPanelDepth, depth, sums.from(i)});
        }
      }
    }
  }

 private:
  struct Strip {
    U32 values[kPanelDepth][kPanelVectors];
  };

  void round_to_pairs(const Strip& strip, int depth, float* units) {
    for (int j = 0; j * kMaxSpan < depth; ++j) {
      const int first = j * kMaxSpan, end = std::min(depth, first + kMaxSpan);
      for (int v = 0; v < kPanelVectors; ++v) {
        F32 largest{};
        for (int n = first; n < end; ++n) largest = larger_magnitude(largest, F32(strip.values[n][v]));
        const F32 unit = panel_.scale[j][v] = largest / kTablePairLimit,
                  inverse = unit > 0x1p-120f ? 1 / unit : F32{};
        units[j] += sum_lanes(unit * unit);
        const auto rounded = [&](int n) { return U32(round_to_int(F32(strip.values[n][v]) * inverse)); };
        for (int n = first; n < end; n += 8) {
          QL_UNROLL for (int i = 0; i < 4; ++i) {
            panel_.values[n / 2 + i][v] = (rounded(n + i) & 0xFFFF) | rounded(n + i + 4) << 16;
          }
        }
      }
    }
  }

  PanelDecoder panels_;
  Panel panel_;
  Buffer<Strip> strips_;
};

// One block of tokens through all weights.
class BackwardBlock {
 public:
  BackwardBlock(const Matrix& grad_x, int64_t width, bool rounds)
      : grad_x_(grad_x),
        stride_(width + kLanes),
        rounds_(rounds),
        totals_(grad_x.rows * stride_),
        errors_(grad_x.rows) {}

  void add(const Matrix& grad_y, const Decoder& decoder, const std::vector<int32_t>& positions) {
    const Weight& w = decoder.weight;
    const Prepared grad =
        rounds_ ? Prepared(grad_y, rounded_weights_layout(grad_y.columns, nullptr)) : prepare_dense(grad_y);
    const int64_t strips = ceil_div(w.width, kStripColumns), spans = grad.spans();
    // A permuted weight sums in its own order first.
    std::vector<float> stored(w.columns ? totals_.size() : 0), units(strips * spans);
    const SumRows sums{w.columns ? stored.data() : totals_.data(), stride_};
    in_parallel(strips, w.out_features * w.width * grad_y.rows, [&](TaskQueue& queue) {
      TransposedKernel kernel;
      queue.drain([&](int64_t strip) {
        kernel.run(decoder, grad, strip * kStripColumns, sums.from(strip * kStripColumns),
                   &units[strip * spans]);
      });
    });
    for (int64_t t = 0; t < grad_y.rows && w.columns; ++t) {
      for (int64_t k = 0; k < w.in_features; ++k) totals_[t * stride_ + k] += sums.of(t)[positions[k]];
    }
    for (int64_t i = spans; i < strips * spans; ++i) units[i % spans] += units[i];
    if (!rounds_) return;
    const RoundedWeightError error(units.data(), spans, kRoundingBias);
    for (int64_t t = 0; t < grad_y.rows; ++t) {
      const double step = grad.largest_step(t);
      errors_[t] += grad.is_held(t) ? error.of(grad, t) * step * step : INFINITY;
    }
  }

  // Writes the result. Returns whether it is within its bound.
  bool finish() {
    std::atomic<bool> is_precise{true};
    in_parallel(grad_x_.rows, 4 * grad_x_.rows * grad_x_.columns, [&](TaskQueue& queue) {
      queue.drain([&](int64_t t) {
        const float* totals = &totals_[t * stride_];
        write_floats(totals, grad_x_.columns, grad_x_.dtype, grad_x_.at(t));
        if (errors_[t] == 0) return;
        // In units of the error, which is then 1.
        const float energy = sum_of_squares(totals, grad_x_.columns, 1 / std::sqrt(errors_[t]));
        if (!std::isfinite(errors_[t]) || !is_within_bound(1, energy, grad_x_.dtype)) is_precise = false;
      });
    });
    return is_precise;
  }

 private:
  const Matrix grad_x_;
  const int64_t stride_;
  const bool rounds_;
  std::vector<float> totals_;
  std::vector<double> errors_;
};

void backward(const std::vector<Matrix>& grads, const std::vector<Weight>& weights, const Matrix& grad_x) {
  std::vector<Decoder> decoders;
  std::vector<std::vector<int32_t>> positions;
  int64_t width = 0;
  for (const Weight& w : weights) {
    decoders.emplace_back(w);
    positions.push_back(stored_positions(w));
    width = std::max(width, w.width);
  }
  for_each_token_block(grad_x.rows, ceil_div(width, kStripColumns), [&](int64_t first, int64_t tokens) {
    const Matrix result = token_block(grad_x, first, tokens);
    const auto succeeds = [&](bool rounds) {
      BackwardBlock block(result, width, rounds);
      for (size_t i = 0; i < weights.size(); ++i)
        block.add(token_block(grads[i], first, tokens), decoders[i], positions[i]);
      return block.finish();
    };
    if (!succeeds(result.dtype == DType::kBFloat16 && result.rows >= kFewestPairTokens)) succeeds(false);
  });
}
