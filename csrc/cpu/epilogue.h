// Bias and the gated activation, on float32 sums.

// value * sigmoid(gate), to about two units in the last place.
QL_INLINE F32 times_sigmoid(F32 value, F32 gate) {
  // exp(-gate) = 2^n * exp(r) with |r| <= ln(2) / 2; ln(2) is split so that n times its head is exact.
  const F32 power = gate > 87 ? splat(-87) : gate > -87 ? -gate : splat(87);
  const I32 n = round_to_int(power * 1.44269504f);
  const F32 r = power - to_float(n) * 0.693359375f + to_float(n) * 2.12194440e-4f;
  F32 series = splat(1);
  QL_UNROLL for (int order = 7; order > 0; --order) series = series * (r * (1.0f / order)) + 1;
  const F32 sigmoid = 1 / (1 + series * F32((n + 127) << 23));
  return value * (gate > -87 ? sigmoid : F32{});
}

QL_INLINE F32 activate(Activation activation, F32 gate) {
  if (activation == Activation::kSilu) return times_sigmoid(gate, gate);
  // (1 + tanh(u)) / 2 is sigmoid(2u), and here u = sqrt(2 / pi) * (x + 0.044715 x^3).
  if (activation == Activation::kGeluTanh) {
    return times_sigmoid(gate, 1.59576912f * gate * (1 + 0.044715f * gate * gate));
  }
  for (int lane = 0; lane < kLanes; ++lane) gate[lane] *= 0.5f * std::erfc(-0.707106781f * gate[lane]);
  return gate;
}

// Sums start from the bias, or from zero.
void start_sums(const Matrix& bias, int64_t row, int rows, int64_t tokens, SumRows sums) {
  std::fill_n(sums.first, sums.stride, 0.0f);
  if (bias.data) read_floats(bias.at(0, row), bias.dtype, rows, sums.first);
  for (int64_t t = 1; t < tokens; ++t) std::copy_n(sums.first, sums.stride, sums.of(t));
}

// gate = activation(gate) * up
void apply_gate(Activation activation, int64_t count, float* gate, const float* up) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(gate + i, activate(activation, load<F32>(gate + i)) * load<F32>(up + i));
  }
}
