// The last step of a result, shared by the matmul and by `finish`. Both handle four outputs a thread.
#pragma once

#include "values.cuh"

namespace ql::cuda {

using Four = Vector<float, 4>;

QL_DEVICE float activate(float value, Gate gate) {
  if (gate == kGelu) return 0.5f * value * (1 + erff(0.70710678f * value));
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  const float argument = gate == kSilu ? value : 1.59576912f * (value + 0.044715f * value * value * value);
  return __fdividef(value, 1 + expf(-argument));
}

QL_DEVICE Four gated(Four gates, const Four& ups, Gate gate) {
#pragma unroll
  for (int i = 0; i < 4; ++i) gates.v[i] = activate(gates.v[i], gate) * ups.v[i];
  return gates;
}

QL_DEVICE Four& partials_at(const Output& output, int split, int tokens, int token, int row) {
  const i64 pitch = (output.outputs + 3) / 4;
  return reinterpret_cast<Four*>(output.partials)[(i64(split) * tokens + token) * pitch + row / 4];
}

template <Type kType>
QL_DEVICE void store_result(const Output& output, int token, int row, const Four& sums) {
  const Vector<u32, 2> pairs = {round_pair<kType>(sums.v[0], sums.v[1]),
                                round_pair<kType>(sums.v[2], sums.v[3])};
  u16* y = reinterpret_cast<u16*>(output.y) + i64(token) * output.outputs + row;
  if (output.outputs % 4 == 0) {
    *reinterpret_cast<Vector<u32, 2>*>(y) = pairs;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row + i < output.outputs) y[i] = u16(pairs.v[i / 2] >> 16 * (i % 2));
  }
}

}  // namespace ql::cuda
