// dX and dequantize. Both turn float panels back into rows, and then undo the order of the columns.

// Where each input column is stored; empty for a weight in natural order.
std::vector<int32_t> stored_positions(const Weight& w) {
  if (!w.columns) return {};
  std::vector<int32_t> positions(w.in_features, -1);
  for (int64_t p = 0; p < w.width; ++p) {
    if (w.columns[p] >= 0) positions[w.columns[p]] = p;
  }
  const int64_t missing = std::find(positions.begin(), positions.end(), -1) - positions.begin();
  if (missing < w.in_features) throw std::invalid_argument("columns lacks input " + std::to_string(missing));
  return positions;
}

// `scratch` takes the row if it has to be reordered.
const float* in_input_order(const float* stored, const std::vector<int32_t>& positions, float* scratch) {
  if (positions.empty()) return stored;
  for (size_t k = 0; k < positions.size(); ++k) scratch[k] = stored[positions[k]];
  return scratch;
}

void dequantize(const Weight& w, const Matrix& dense) {
  const Decoder decoder(w);
  const std::vector<int32_t> positions = stored_positions(w);
  const int64_t stride =
      w.width + kLanes;  // off a power of two, so that the rows fall into different cache sets
  in_parallel(ceil_div(w.out_features, kPanelRows), 4 * w.out_features * w.width, [&](TaskQueue& queue) {
    PanelDecoder panels;
    Panel panel;
    std::vector<float> stored(kPanelRows * stride), reordered(w.width);
    queue.drain([&](int64_t task) {
      const int64_t row = task * kPanelRows;
      const int rows = std::min<int64_t>(kPanelRows, w.out_features - row);
      panels.start(decoder, row, rows, w.width);
      for (int64_t k = 0; k < w.width; k += kPanelDepth) {
        const int depth = std::min<int64_t>(kPanelDepth, w.width - k);
        panels.decode<false>(k, depth, true, panel);
        float* target = stored.data() + k;
        for_each_panel_row(panel, depth,
                           [=](int r, int i, U32 values) { store(target + r * stride + i, values); });
      }
      for (int r = 0; r < rows; ++r) {
        const float* values = in_input_order(&stored[r * stride], positions, reordered.data());
        write_floats(values, w.in_features, dense.dtype, dense.at(row + r));
      }
    });
  });
}

// Stored positions in one task of dX.
constexpr int kStripColumns = 128;

// The tile kernel with the roles swapped: it sums over the weight's rows, and lanes hold its columns.
class TransposedKernel {
 public:
  // Adds grad @ W[:, k .. k + kStripColumns] to `sums`.
  void run(const Decoder& decoder, const Prepared& grad, int64_t k, SumRows sums) {
    const Weight& w = decoder.weight;
    const int columns = std::min<int64_t>(kStripColumns, w.width - k);
    auto* strips = strips_.reserve(kStripColumns / kPanelRows);
    for (int64_t row = 0; row < w.out_features; row += kPanelDepth) {
      const int depth = std::min<int64_t>(kPanelDepth, w.out_features - row);
      // Rows past the last one repeat it, and meet zeros in the gradient.
      for (int first = 0; first < depth; first += kPanelRows) {
        for (int r = kPanelRows; r < 2 * kPanelRows; ++r)
          prefetch(w.qweight, (row + first + r) * w.row_bytes() + k * w.bits / 8);
        panels_.start(decoder, row + first, std::min(kPanelRows, depth - first), k + columns);
        panels_.decode<false>(k, columns, false, panel_);
        for_each_panel_row(panel_, columns, [=](int r, int i, U32 values) {
          strips[i / kPanelRows].values[first + r][i % kPanelRows / kLanes] = values;
        });
      }
      for (int i = 0; i < columns; i += kPanelRows) {
        multiply_panel<false>({strips[i / kPanelRows].values, grad, row / kPanelDepth, depth, sums.from(i)});
      }
    }
  }

 private:
  struct Strip {
    U32 values[kPanelDepth][kPanelVectors];
  };

  PanelDecoder panels_;
  Panel panel_;
  Buffer<Strip> strips_;
};

void backward(const std::vector<Matrix>& grads, const std::vector<Weight>& weights, const Matrix& grad_x) {
  std::vector<Decoder> decoders;
  std::vector<std::vector<int32_t>> positions;
  int64_t width = 0, out_features = 0;
  for (const Weight& w : weights) {
    decoders.emplace_back(w);
    positions.push_back(stored_positions(w));
    width = std::max(width, w.width);
    out_features = std::max(out_features, w.out_features);
  }
  const int64_t strips = ceil_div(width, kStripColumns), stride = width + kLanes;
  for_each_token_block(grad_x.rows, out_features, strips, [&](int64_t first, int64_t block_tokens) {
    const Matrix result = token_block(grad_x, first, block_tokens);
    std::vector<float> totals(result.rows * stride);
    for (size_t i = 0; i < weights.size(); ++i) {
      const Weight& w = weights[i];
      const Prepared grad = prepare_dense(token_block(grads[i], first, block_tokens));
      // A permuted weight sums in its own order first.
      std::vector<float> stored(w.columns ? totals.size() : 0), reordered(w.columns ? w.width : 0);
      float* sums = w.columns ? stored.data() : totals.data();
      in_parallel(
          ceil_div(w.width, kStripColumns), w.out_features * w.width * result.rows, [&](TaskQueue& queue) {
            TransposedKernel kernel;
            queue.drain([&](int64_t strip) {
              kernel.run(decoders[i], grad, strip * kStripColumns, {sums + strip * kStripColumns, stride});
            });
          });
      for (int64_t t = 0; t < result.rows && w.columns; ++t) {
        const float* values = in_input_order(sums + t * stride, positions[i], reordered.data());
        for (int64_t k = 0; k < w.in_features; ++k) totals[t * stride + k] += values[k];
      }
    }
    in_parallel(result.rows, 4 * result.rows * result.columns, [&](TaskQueue& queue) {
      queue.drain(
          [&](int64_t t) { write_floats(&totals[t * stride], result.columns, result.dtype, result.at(t)); });
    });
  });
}
