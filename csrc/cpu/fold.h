// Small groups, made to look like groups of kMaxSpan.
//
// The tile kernel scales each span's sums, which for a span of 8 takes longer than forming them. For
// bfloat16, whose own rounding is far coarser, scales and offsets are folded into the weights instead, and
// those are rounded to 13 bits.

bool can_fold(const Decoder& decoder, int64_t tokens) {
  return !decoder.weight.table && decoder.weight.bits <= 4 && decoder.span <= 32 && tokens >= decoder.span;
}

bool is_folded(const Decoder& decoder, const Layout& layout) {
  return layout.method == Method::kTile16 && layout.span > decoder.span;
}

// Such a token reads out a column of the weight, which must come back as it is stored. `x` is bfloat16.
bool is_one_hot(const Matrix& x, int64_t token) {
  int found = 0;
  for (int64_t k = 0; k < x.columns && found < 2; ++k)
    found += (load<uint16_t>(x.at(token, k)) & 0x7FFF) != 0;
  return found == 1;
}

// Rewrites a panel of pairs. For each of its new spans, adds the rows' squared units to `squared_units`.
void fold_scales(const Decoder& decoder, int depth, Panel& panel, float* squared_units) {
  // Weights are formed in eighths of a unit. Each position of an octet rounds up from another eighth, so
  // that the errors of equal weights do not add up.
  constexpr int kFractionBits = 3;
  constexpr uint32_t kDither[4] = {0x00070000, 0x00030004, 0x00050002, 0x00010006};
  const bool float_offsets = decoder.weight.has_float_offsets();
  const float top = (1 << decoder.weight.bits) - 1;
  const int span = decoder.span, spans = ceil_div(depth, span), folded_spans = kMaxSpan / span;
  const auto twice = [](F32 values) {
    const U32 whole = U32(round_to_int(values));
    return U16((whole & 0xFFFF) | whole << 16);
  };

  for (int block = 0, first = 0; first < spans; ++block, first += folded_spans) {
    const int end = std::min(spans, first + folded_spans);
    for (int v = 0; v < kPanelVectors; ++v) {
      F32 largest = splat(0x1p-100f);
      for (int j = first; j < end; ++j) {
        const F32 scale = panel.scale[j][v],
                  offset = float_offsets ? panel.shift[j][v] : panel.shift[j][v] * scale;
        largest = larger_magnitude(larger_magnitude(largest, offset), scale * top - offset);
      }
      const F32 unit = largest / (kTablePairLimit - 2), inverse = (1 << kFractionBits) / unit;
      for (int j = first; j < end; ++j) {
        const F32 scale = panel.scale[j][v] * inverse;
        const U16 slope = twice(scale);
        U16 start{};
        if (float_offsets) {
          // The slope's rounding is made good at the level nearest to zero, about which weights gather.
          const F32 offset = panel.shift[j][v] * inverse, zero = offset / scale;
          const F32 level = zero > top ? splat(top) : zero > 0 ? zero : F32{};
          start = twice((scale - to_float(round_to_int(scale))) * level - offset);
        }
        for (int pair = j * span / 2; pair < (j + 1) * span / 2; pair += 4) {
          QL_UNROLL for (int i = 0; i < 4; ++i) {
            U32& values = panel.values[pair + i][v];
            values = U32(I16(U16(values) * slope + (start + U16(U32{} + kDither[i]))) >> kFractionBits);
          }
        }
      }
      panel.scale[block][v] = unit;
      squared_units[block] += sum_lanes(unit * unit);
    }
  }
}
