// The dense matrix: float panels turned back into rows, with the order of the columns undone.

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
        const Upcoming codes = panels.look_ahead(k, depth, kPanelRows);
        for (int64_t at = 0; at < codes.bytes; at += kCacheLine) prefetch_far(codes.address + at);
        panels.decode<false>(k, depth, panel);
        float* target = stored.data() + k;
        for_each_panel_row(panel, depth,
                           [=](int r, int i, U32 values) { store(target + r * stride + i, values); });
      }
      for (int r = 0; r < rows; ++r) {
        const float* values = &stored[r * stride];
        for (size_t k = 0; k < positions.size(); ++k) reordered[k] = values[positions[k]];
        write_floats(w.columns ? reordered.data() : values, w.in_features, dense.dtype, dense.at(row + r));
      }
    });
  });
}
