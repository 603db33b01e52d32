// The kernel for many tokens. A tile of tokens is broadcast against a panel, with the sums in
// registers.

struct Tile {
  const U32 (*weights)[kPanelVectors];
  const Prepared& x;
  int64_t block;  // of kPanelDepth inputs
  int depth;
  SumRows sums;
  Panel* panel = nullptr;  // for pairs
  // A burst of prefetches would stall, so the multiply asks for one address with every four inputs.
  uintptr_t ahead = 0;
  int64_t ahead_step = 0;
};

template <int kTokens>
void multiply_floats(const Tile& tile, int token) {
  const float* x = reinterpret_cast<const float*>(tile.x.values(token, tile.block));
  F32 totals[kTokens][kPanelVectors] = {};
  for (int first = 0; first < tile.depth; first += 4) {
    QL_UNROLL for (int line = 0; line < kTokens * 16; line += kCacheLine) {
      prefetch(x + kTokens * kPanelDepth, first * 4 * kTokens + line);
    }
    prefetch_far(tile.ahead + first / 4 * tile.ahead_step);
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

// Winograd's identity takes two pairs with one multiply and two additions:
//
//   w0 . x0 + w1 . x1 = (w0 + x1) . (w1 + x0) - w0 . w1 - x0 . x1
//
// The last two terms, the cross terms, belong to the panel alone and to the token alone, and are found once.
// In integers that wrap around, the result has the same bits. Where only two of four vector units multiply,
// all four are busy when two tokens in three are taken this way.
constexpr bool goes_crosswise(int token_in_tile) { return token_in_tile % 3 != 2; }

// Writes minus the cross term of each span.
void find_cross_terms(Panel& panel, int depth, int span) {
  for (int j = 0, pair = 0; pair < depth / 2; ++j) {
    U32 terms[2][kPanelVectors] = {};
    for (const int end = std::min(depth, (j + 1) * span) / 2; pair < end; pair += 4) {
      QL_UNROLL for (int i = 0; i < 2; ++i) {
        QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          terms[i][v] =
              dot_pairs(terms[i][v], panel.values[pair + 2 * i][v], panel.values[pair + 2 * i + 1][v]);
        }
      }
    }
    QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) panel.cross[j][v] = -(terms[0][v] + terms[1][v]);
  }
}

// A span's products add up exactly in int32, and are scaled once.
template <int kTokens, bool kCrosswise>
void multiply_pairs(const Tile& tile, int token) {
  constexpr int kTokenBytes = 2 * kPanelDepth;
  const Layout& layout = tile.x.layout;
  const char* x = tile.x.values(token, tile.block);
  const char* upcoming = x + kTokens * kTokenBytes;
  const SpanTerms* terms = tile.x.terms(tile.block * kPanelDepth >> __builtin_ctz(layout.span)) + token;
  const bool has_offsets = layout.span_sums && !layout.table;
  const Panel& panel = *tile.panel;
  const int64_t span_pairs = layout.span / 2, tokens = tile.x.tokens();
  const SumRows sums{tile.sums.of(token), tile.sums.stride};
  auto weights = tile.weights;
  uintptr_t ahead = tile.ahead;

  for (int64_t j = 0, left = tile.depth / 2; left > 0; ++j, left -= span_pairs, terms += tokens) {
    U32 dots[kTokens][kPanelVectors];
    QL_UNROLL for (int t = 0; t < kTokens; ++t) {
      QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        dots[t][v] = kCrosswise && goes_crosswise(t) ? panel.cross[j][v] - terms[t].cross : U32{};
      }
    }
    QL_UNROLL for (size_t line = 0; line < kTokens * sizeof *terms; line += kCacheLine) {
      prefetch(terms + kTokens, line);
    }
    const auto end = weights + std::min(left, span_pairs);
    do {
      constexpr int kPairs = kCrosswise ? 2 : 4;
      QL_UNROLL for (int line = 0; line < kTokens * 4 * kPairs; line += kCacheLine) prefetch(upcoming, line);
      QL_UNROLL for (int i = 0; i < kPairs; i += 2, ahead += tile.ahead_step) prefetch_far(ahead);
      const auto input = [&](int t, int i) { return U32{} + load<uint32_t>(x + t * kTokenBytes + 4 * i); };
      if constexpr (kCrosswise) {
        QL_UNROLL for (int t = 0; t < kTokens; ++t) {
          const U32 x0 = input(t, 0), x1 = input(t, 1);
          QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            const U32 w0 = weights[0][v], w1 = weights[1][v];
            dots[t][v] = goes_crosswise(t) ? dot_pairs(dots[t][v], add_shorts(w0, x1), add_shorts(w1, x0))
                                           : dot_pairs(dot_pairs(dots[t][v], w0, x0), w1, x1);
          }
        }
      } else {
        QL_UNROLL for (int i = 0; i < kPairs; ++i) {
          QL_UNROLL for (int t = 0; t < kTokens; ++t) {
            QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[t][v] =
                dot_pairs(dots[t][v], weights[i][v], input(t, i));
          }
        }
      }
      weights += kPairs, x += 4 * kPairs, upcoming += kTokens * 4 * kPairs;
    } while (weights < end);

    const auto add_to_sums = [&](auto with_offsets) QL_INLINE_LAMBDA {
      F32 scale[kPanelVectors], shift[kPanelVectors];
      QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        scale[v] = panel.scale[j][v], shift[v] = with_offsets ? panel.shift[j][v] : F32{};
      }
      float* target = sums.first;
      QL_UNROLL for (int t = 0; t < kTokens; ++t, target += sums.stride) {
        const F32 step = splat(terms[t].step), x_sum = splat(terms[t].sum);
        QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const F32 sum = load<F32>(target + v * kLanes) + to_float(I32(dots[t][v])) * (scale[v] * step);
          store(target + v * kLanes, with_offsets ? sum - shift[v] * x_sum : sum);
        }
      }
    };
    has_offsets ? add_to_sums(std::true_type{}) : add_to_sums(std::false_type{});
  }
}

template <bool kPairs, int kTokens = kTileTokens>
QL_INLINE void multiply_tokens(const Tile& tile, int token, int tokens) {
  if (tokens < kTokens) {
    if constexpr (kTokens > 1) multiply_tokens<kPairs, kTokens - 1>(tile, token, tokens);
  } else if constexpr (!kPairs) {
    multiply_floats<kTokens>(tile, token);
  } else if (tile.x.is_crosswise()) {
    multiply_pairs<kTokens, kHasFusedDot && 2 * kTokens >= kTileTokens>(tile, token);
  } else {
    multiply_pairs<kTokens, false>(tile, token);
  }
}

template <bool kPairs>
void multiply_panel(Tile tile, Upcoming upcoming = {}) {
  const int64_t steps = ceil_div(tile.x.tokens(), kTileTokens) * ceil_div(tile.depth, 4);
  for (; upcoming.bytes > steps * kCacheLine; upcoming.bytes -= kCacheLine, upcoming.address += kCacheLine) {
    prefetch_far(upcoming.address);
  }
  tile.ahead = upcoming.bytes ? upcoming.address : reinterpret_cast<uintptr_t>(tile.weights);
  tile.ahead_step = ceil_div(upcoming.bytes, steps);
  if (kPairs && tile.x.is_crosswise()) find_cross_terms(*tile.panel, tile.depth, tile.x.layout.span);
  for (int token = 0; token < tile.x.tokens();) {
    // The last two tiles share what is left, since a nearly empty one would wait on its own results.
    const int left = tile.x.tokens() - token;
    const int tokens = left <= kTileTokens ? left : left < 2 * kTileTokens ? left / 2 : kTileTokens;
    multiply_tokens<kPairs>(tile, token, tokens);
    token += tokens;
    tile.ahead += tile.depth / 4 * tile.ahead_step;
  }
}

class TileKernel {
 public:
  // Adds the products of rows `row .. row + rows` to sums[token][0 .. rows].
  void run(const Decoder& decoder, const Prepared& x, int64_t row, int rows, SumRows sums) {
    if (is_folded(decoder, x.layout)) squared_units_.assign(x.spans(), 0);
    // When x outgrows the second-level cache, several panels use each block of it before the next is read.
    const int sweep_rows =
        kPanelRows * (x.tokens() >= 48 && x.bytes() > kCachedInputBytes ? kSweepPanels : 1);
    for (int first = 0; first < rows; first += sweep_rows) {
      const int count = std::min(sweep_rows, rows - first);
      x.layout.method == Method::kTile16 ? sweep<true>(decoder, x, row + first, count, sums.from(first))
                                         : sweep<false>(decoder, x, row + first, count, sums.from(first));
    }
  }

  // After a run on folded weights: see `fold_scales`.
  float* squared_units() { return squared_units_.data(); }

 private:
  static constexpr int kSweepPanels = 4;
  static constexpr int64_t kCachedInputBytes = 384 << 10;

  template <bool kPairs>
  void sweep(const Decoder& decoder, const Prepared& x, int64_t row, int rows, SumRows sums) {
    const Weight& w = decoder.weight;
    const int panels = ceil_div(rows, kPanelRows);
    for (int i = 0; i < panels; ++i) {
      decoders_[i].start(decoder, row + i * kPanelRows, std::min(kPanelRows, rows - i * kPanelRows), w.width);
    }
    for (int64_t k = 0; k < w.width; k += kPanelDepth) {
      const int depth = std::min<int64_t>(kPanelDepth, w.width - k);
      for (int i = 0; i < panels; ++i) {
        decoders_[i].decode<kPairs>(k, depth, panel_);
        if (is_folded(decoder, x.layout)) fold_scales(decoder, k, depth, panel_, squared_units_.data());
        multiply_panel<kPairs>({panel_.values, x, k / kPanelDepth, depth, sums.from(i * kPanelRows), &panel_},
                               decoders_[i].look_ahead(k, depth, panels * kPanelRows));
      }
    }
  }

  PanelDecoder decoders_[kSweepPanels];
  Panel panel_;
  std::vector<float> squared_units_;
};
