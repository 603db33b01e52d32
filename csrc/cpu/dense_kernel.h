// Products with a dense matrix: LoRA's factors.

constexpr int kDenseRowTokens = 2;
constexpr int64_t kDensePrefetchBytes = 1024;

// Asks for the start of each stream of `multiply_dense_rows`, which prefetches the rest itself.
QL_INLINE void prefetch_dense_rows(const Matrix& matrix, int64_t row, int rows) {
  const int64_t stream_bytes = ceil_div(rows, kStreams) * matrix.row_bytes();
  for (int64_t at = 0; at < std::min(kDensePrefetchBytes, stream_bytes); at += kCacheLine) {
    QL_UNROLL for (int s = 0; s < kStreams; ++s) prefetch(matrix.at(row), s * stream_bytes + at);
  }
}

// For one or two tokens: plain dot products along the rows, which need no transpose.
template <DType kDType>
void multiply_dense_rows(const Matrix matrix, const Prepared& x, int64_t row, int rows, SumRows sums) {
  const int64_t whole = matrix.columns / kLanes * kLanes, rest = matrix.columns - whole;
  const int turns = ceil_div(rows, kStreams);
  const I32 in_row = lane_numbers() < int(rest);
  char last[kVectorBytes] = {};
  for (int64_t token = 0; token < x.tokens(); ++token) {
    const char* values = x.values(token);
    const int64_t block_bytes = x.values(token, 1) - values;
    const auto inputs = [=](uint64_t k) {
      return load<F32>(values + k / kPanelDepth * block_bytes + k % kPanelDepth * sizeof(float));
    };
    for (int turn = 0; turn < turns; ++turn) {
      const char* starts[kStreams];
      QL_UNROLL for (int s = 0; s < kStreams; ++s) starts[s] =
          matrix.at(row + std::min(s * turns + turn, rows - 1));
      F32 totals[kStreams] = {};
      for (int64_t k = 0; k < whole; k += kLanes) {
        const F32 input = inputs(k);
        QL_UNROLL for (int s = 0; s < kStreams; ++s) {
          prefetch(starts[s], k * size_of(kDType) + kDensePrefetchBytes);
          totals[s] += load_floats<kDType>(starts[s] + k * size_of(kDType)) * input;
        }
      }
      QL_UNROLL for (int s = 0; s < kStreams && rest > 0; ++s) {
        const char* source = starts[s] + whole * size_of(kDType);
        if (matrix.at(matrix.rows) - source < kLanes * size_of(kDType)) {
          source = static_cast<const char*>(std::memcpy(last, source, rest * size_of(kDType)));
        }
        totals[s] += F32(I32(load_floats<kDType>(source)) & in_row) * inputs(whole);
      }
      float results[kStreams];
      sum_streams(totals, results);
      QL_UNROLL for (int s = 0; s < kStreams; ++s) {
        if (s * turns + turn < rows) sums.of(token)[s * turns + turn] += results[s];
      }
    }
  }
}

// Columns k .. k + depth of a dense matrix as a float panel, padded with zeros to a multiple of four.
void load_dense_panel(const Matrix& matrix, int64_t row, int rows, int64_t k, int depth, Panel& panel) {
  for (int v = 0; v < kPanelVectors; ++v) {
    float staged[kLanes][kPanelDepth + kLanes];
    const char* starts[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      starts[lane] = matrix.at(row + std::min(v * kLanes + lane, rows - 1), k);
      if (matrix.dtype == DType::kFloat32 && depth % 4 == 0) continue;
      read_floats(starts[lane], matrix.dtype, depth, staged[lane]);
      starts[lane] = reinterpret_cast<const char*>(staged[lane]);
    }
    for (int i = 0; i < depth; i += 4) {
      U32 words[4];
      load_transposed<16>([&](int lane) QL_INLINE_LAMBDA { return starts[lane] + i * sizeof(float); }, words);
      QL_UNROLL for (int j = 0; j < 4; ++j) panel.values[i + j][v] = words[j];
    }
  }
}

// Adds the products of rows `row .. row + rows` to sums[token][0 .. rows]. With more than kDenseRowTokens
// tokens, whole panels of `sums` are written.
void multiply_dense(const Matrix& matrix, const Prepared& x, int64_t row, int rows, SumRows sums) {
  if (x.tokens() <= kDenseRowTokens) {
    return with_dtype(matrix.dtype, [&](auto type) {
      multiply_dense_rows<decltype(type)::value>(matrix, x, row, rows, sums);
    });
  }
  Panel panel;
  for (int first = 0; first < rows; first += kPanelRows) {
    for (int64_t k = 0; k < matrix.columns; k += kPanelDepth) {
      const int depth = std::min<int64_t>(kPanelDepth, matrix.columns - k);
      load_dense_panel(matrix, row + first, std::min(kPanelRows, rows - first), k, depth, panel);
      multiply_panel<false>({panel.values, x, k / kPanelDepth, depth, sums.from(first)});
    }
  }
}
