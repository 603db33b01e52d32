// Small groups, made to look like groups of kMaxSpan.
//
// The tile kernel scales each span's sums, which for a span of 8 takes longer than forming them. For
// bfloat16, whose own rounding is far coarser, scales and offsets are folded into the weights instead, and
// those are rounded to 13 bits.

bool can_fold(const Decoder& decoder, int64_t tokens) {
  return !decoder.weight.table && decoder.weight.bits <= 4 && decoder.span <= 32 &&
         2 * tokens >= 3 * decoder.span;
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

// Pseudo-random fractions in every 16-bit entry, the same on every run.
class Dither {
 public:
  static constexpr int kBits = 10;

  explicit Dither(uint32_t seed) {
    QL_UNROLL for (int i = 0; i < 4; ++i) {
      U32 mixed = (U32(lane_numbers()) + (4 * seed + i) * kLanes + 1) * 0x9E3779B1;
      mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B;
      states_[i] = U16(mixed ^ mixed >> 13);
    }
  }

  // There are four generators, so that none waits for its last step.
  QL_INLINE U16 next(int generator) {
    states_[generator] = states_[generator] * 25173 + 13849;
    return states_[generator] >> (16 - kBits);
  }

 private:
  U16 states_[4];
};

// A number in both halves of each lane, as a whole part and a fraction of Dither::kBits.
struct FixedPoint {
  U16 whole, fraction;

  QL_INLINE explicit FixedPoint(F32 values) {
    const auto twice = [](I32 numbers)
                           QL_INLINE_LAMBDA { return U16((U32(numbers) & 0xFFFF) | U32(numbers) << 16); };
    const I32 nearest = round_to_int(values);
    whole = twice(nearest);
    fraction = twice(round_to_int((values - to_float(nearest)) * (1 << Dither::kBits)));
  }
};

// Rewrites the panel of pairs that starts at position `k`. For each of its new spans, adds the rows' squared
// units to `squared_units[k / kMaxSpan ...]`. Weights are rounded up or down at random, so that no pattern in
// them or in x adds their errors up.
void fold_scales(const Decoder& decoder, int64_t k, int depth, Panel& panel, float* squared_units) {
  const bool float_offsets = decoder.weight.has_float_offsets();
  const float top = (1 << decoder.weight.bits) - 1;
  const int span = decoder.span, spans = ceil_div(depth, span), folded_spans = kMaxSpan / span;
  Dither dither(k / kPanelDepth);

  for (int block = 0, first = 0; first < spans; ++block, first += folded_spans) {
    const int end = std::min(spans, first + folded_spans);
    for (int v = 0; v < kPanelVectors; ++v) {
      F32 largest = splat(0x1p-100f);
      for (int j = first; j < end; ++j) {
        const F32 scale = panel.scale[j][v],
                  offset = float_offsets ? panel.shift[j][v] : panel.shift[j][v] * scale;
        largest = larger_magnitude(larger_magnitude(largest, offset), scale * top - offset);
      }
      const F32 unit = largest / (kTablePairLimit - 2), inverse = 1 / unit;
      for (int j = first; j < end; ++j) {
        // Whole zero points have been subtracted already.
        const FixedPoint slope(panel.scale[j][v] * inverse),
            start(float_offsets ? -panel.shift[j][v] * inverse : F32{});
        for (int pair = j * span / 2; pair < (j + 1) * span / 2; pair += 4) {
          QL_UNROLL for (int i = 0; i < 4; ++i) {
            const U16 levels = U16(panel.values[pair + i][v]);
            const I16 carry = I16(levels * slope.fraction + start.fraction + dither.next(i)) >> Dither::kBits;
            panel.values[pair + i][v] = U32(levels * slope.whole + start.whole + U16(carry));
          }
        }
      }
      panel.scale[block][v] = unit;
      squared_units[k / kMaxSpan + block] += sum_lanes(unit * unit);
    }
  }
}
