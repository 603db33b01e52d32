// The dense matrix of any format, bit for bit as PackedWeight.dequantize gives it. A thread turns eight codes
// into one or two 16-byte stores; the writes are the cost, and the arithmetic hides behind them.
#include "values.cuh"

namespace ql::cuda {

// Eight weights of a row, from a position that is a multiple of 8: as float32 bits, or rounded in pairs.
template <Type kType, int kWords>
QL_DEVICE void decode_eight(u32 (&result)[kWords], const Packed& w, int row, int position) {
  const u32* words = reinterpret_cast<const u32*>(w.codes) + i64(row) * (w.width / 32 * w.bits);
  const u32 byte = position / 8 * w.bits, shift = 8 * (byte % 4);
  unsigned long long codes = words[byte / 4];
  if (shift + 8 * w.bits > 32) codes |= static_cast<unsigned long long>(words[byte / 4 + 1]) << 32;
  Statistics s[1];
  load_statistics(s, w, {row}, position);
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 code = u32(codes >> (shift + i * w.bits)) & ((1 << w.bits) - 1);
    const float level = w.table ? w.table[code] : float(code);
    values[i] = __fmul_rn(level - s[0].zero, s[0].scale) - s[0].offset;
  }
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if constexpr (kType == kFloat32) {
      result[i] = __float_as_uint(values[i]);
    } else {
      result[i] = round_pair<kType>(values[2 * i], values[2 * i + 1]);
    }
  }
}

template <class Element>
QL_DEVICE Element element_of(const u32* words, int i) {
  return sizeof(Element) == 4 ? words[i] : words[i / 2] >> 16 * (i % 2);
}

// Stores 16 bytes of a row of `inputs` elements, or those of them that exist.
template <class Element>
QL_DEVICE void store_run(Element* row, int column, int inputs, const u32* words) {
  constexpr int kRun = 16 / sizeof(Element);
  if (inputs % kRun == 0 && column < inputs) {
    *reinterpret_cast<Vector<u32, 4>*>(row + column) = {words[0], words[1], words[2], words[3]};
    return;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (column + i < inputs) row[column + i] = element_of<Element>(words, i);
  }
}

// A block takes one window of one row: the grid is (outputs, inputs / window).
template <Type kType, class Element>
__global__ void __launch_bounds__(kDequantizeThreads) dequantize(const __grid_constant__ Dequantize call) {
  static_assert(sizeof(Element) == (kType == kFloat32 ? 4 : 2));
  constexpr int kWords = 2 * sizeof(Element), kRun = 16 / sizeof(Element);
  const Packed& w = call.weight;
  const int row = blockIdx.x, start = blockIdx.y * call.window, end = min(start + call.window, w.inputs);
  Element* dense = reinterpret_cast<Element*>(call.dense) + i64(row) * w.inputs;
  u32 words[kWords];

  if (!w.columns) {
#pragma unroll 1
    for (int position = start + 8 * threadIdx.x; position < end; position += 8 * kDequantizeThreads) {
      decode_eight<kType>(words, w, row, position);
#pragma unroll
      for (int i = 0; i < 8; i += kRun) store_run(dense, position + i, w.inputs, words + 4 * i / kRun);
    }
    return;
  }

  // Scattering in shared memory keeps the writes to global memory whole.
  const u32 base = shared_base();
  const bool aligned = reinterpret_cast<i64>(w.columns) % 16 == 0;
#pragma unroll 1
  for (int position = 8 * threadIdx.x; position < w.width; position += 8 * kDequantizeThreads) {
    Vector<int, 4> columns[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int* source = w.columns + position + 4 * half;
      columns[half] = aligned ? *reinterpret_cast<const Vector<int, 4>*>(source)
                              : Vector<int, 4>{source[0], source[1], source[2], source[3]};
    }
    decode_eight<kType>(words, w, row, position);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 slot = u32(columns[i / 4].v[i % 4]) - u32(start);
      if (slot < u32(end - start)) store_shared(base + slot * sizeof(Element), element_of<Element>(words, i));
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int column = start + kRun * threadIdx.x; column < end; column += kRun * kDequantizeThreads) {
    u32 run[4];
    load_shared(run, base + (column - start) * sizeof(Element));
    store_run(dense, column, w.inputs, run);
  }
}

}  // namespace ql::cuda
