// The kernel for more than two tokens. A tile of tokens is broadcast against a panel, with the sums in
// registers.

struct Tile {
  const U32 (*weights)[kPanelVectors];
  const Prepared& x;
  int64_t block;  // of kPanelDepth inputs
  int depth;
  SumRows sums;
  const Panel* statistics = nullptr;  // for pairs
};

template <int kTokens>
void multiply_floats(const Tile& tile, int token) {
  const float* x = reinterpret_cast<const float*>(tile.x.values(token, tile.block));
  F32 totals[kTokens][kPanelVectors] = {};
  for (int first = 0; first < tile.depth; first += 4) {
    QL_UNROLL for (int line = 0; line < kTokens * 16; line += kCacheLine) {
      prefetch(x + kTokens * kPanelDepth, first * 4 * kTokens + line);
    }
    for (int k = first; k < first + 4; ++k) {
      QL_UNROLL for (int t = 0; t < kTokens; ++t) {
        const F32 input = splat(x[t * kPanelDepth + k]);
        QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) totals[t][v] += F32(tile.weights[k][v]) * input;
      }
    }
  }
  QL_UNROLL for (int t = 0; t < kTokens; ++t) {
    float* sums = tile.sums.of(token + t);
    QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      store(sums + v * kLanes, load<F32>(sums + v * kLanes) + totals[t][v]);
    }
  }
}

// A span's products add up exactly in int32, and are scaled once.
template <int kTokens>
void multiply_pairs(const Tile& tile, int token) {
  constexpr int kTokenPairs = kPanelDepth / 2;
  const char* x = tile.x.values(token, tile.block);
  const int span_pairs = tile.x.layout.span / 2, pairs = tile.depth / 2;
  const int64_t first_span = tile.block * (kPanelDepth / tile.x.layout.span), stride = tile.x.spans();
  const float *steps = tile.x.steps(token) + first_span, *x_sums = tile.x.sums(token) + first_span;
  const bool has_offsets = tile.x.layout.span_sums && !tile.x.layout.table;
  const auto weights = tile.weights;
  const Panel& panel = *tile.statistics;
  float* sums[kTokens];
  QL_UNROLL for (int t = 0; t < kTokens; ++t) sums[t] = tile.sums.of(token + t);

  for (int j = 0, first = 0; first < pairs; ++j) {
    U32 dots[kTokens][kPanelVectors] = {};
    const int end = std::min(pairs, first + span_pairs);
    do {
      QL_UNROLL for (int line = 0; line < kTokens * 16; line += kCacheLine) {
        prefetch(x, 4 * kTokens * (kTokenPairs + first) + line);
      }
      QL_UNROLL for (int i = 0; i < 4; ++i) {
        QL_UNROLL for (int t = 0; t < kTokens; ++t) {
          const U32 input = U32{} + load<uint32_t>(x + 4 * (t * kTokenPairs + int64_t(first) + i));
          QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            dots[t][v] = dot_pairs(dots[t][v], weights[int64_t(first) + i][v], input);
          }
        }
      }
      first += 4;
    } while (first < end);
    QL_UNROLL for (int t = 0; t < kTokens; ++t) {
      QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        F32 sum = load<F32>(sums[t] + v * kLanes);
        sum += to_float(I32(dots[t][v])) * (panel.scale[j][v] * steps[t * stride + j]);
        if (has_offsets) sum -= panel.shift[j][v] * x_sums[t * stride + j];
        store(sums[t] + v * kLanes, sum);
      }
    }
  }
}

template <bool kPairs, int kTokens = kTileTokens>
QL_INLINE void multiply_tokens(const Tile& tile, int token, int tokens) {
  if (tokens == kTokens)
    return kPairs ? multiply_pairs<kTokens>(tile, token) : multiply_floats<kTokens>(tile, token);
  if constexpr (kTokens > 1) multiply_tokens<kPairs, kTokens - 1>(tile, token, tokens);
}

template <bool kPairs>
void multiply_panel(const Tile& tile) {
  for (int token = 0; token < tile.x.tokens();) {
    // The last two tiles share what is left, since a nearly empty one would wait on its own results.
    const int left = tile.x.tokens() - token;
    const int tokens = left <= kTileTokens ? left : left < 2 * kTileTokens ? left / 2 : kTileTokens;
    multiply_tokens<kPairs>(tile, token, tokens);
    token += tokens;
  }
}

class TileKernel {
 public:
  // Adds the products of rows `row .. row + rows` to sums[token][0 .. rows].
  void run(const Decoder& decoder, const Prepared& x, int64_t row, int rows, SumRows sums) {
    x.layout.method == Method::kTile16 ? run<true>(decoder, x, row, rows, sums)
                                       : run<false>(decoder, x, row, rows, sums);
  }

 private:
  template <bool kPairs>
  void run(const Decoder& decoder, const Prepared& x, int64_t row, int rows, SumRows sums) {
    const Weight& w = decoder.weight;
    for (int first = 0; first < rows; first += kPanelRows) {
      decoder_.start(decoder, row + first, std::min(kPanelRows, rows - first), w.width);
      for (int64_t k = 0; k < w.width; k += kPanelDepth) {
        const int depth = std::min<int64_t>(kPanelDepth, w.width - k);
        decoder_.decode<kPairs>(k, depth, true, panel_);
        for (int64_t r = k * kPanelRows / w.width; r < (k + depth) * kPanelRows / w.width; ++r) {
          Statistics::prefetch_row(w, row + first + kPanelRows + r, 0, w.groups);
        }
        multiply_panel<kPairs>({panel_.values, x, k / kPanelDepth, depth, sums.from(first), &panel_});
      }
    }
  }

  PanelDecoder decoder_;
  Panel panel_;
};
