// Reading floats and statistics whose types are known only at run time. No inner loop does this.
#pragma once

#include "ptx.cuh"

namespace ql::cuda {

template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) Vector {
  Element v[kCount];
};

QL_DEVICE int size_of(Type type) { return type == kFloat32 ? 4 : 2; }

QL_DEVICE int divide(u32 value, Divisor by) { return i64(value) * by.multiplier >> by.shift; }

// Loading and widening are apart so that callers can start many loads before they wait for the first.
QL_DEVICE u32 load_bits(const char* data, Type type, i64 index) {
  return type == kFloat32 ? reinterpret_cast<const u32*>(data)[index]
                          : reinterpret_cast<const u16*>(data)[index];
}

QL_DEVICE float widen(u32 bits, Type type) {
  return type == kFloat16 ? widen_float16(u16(bits)) : __uint_as_float(type == kBFloat16 ? bits << 16 : bits);
}

template <int kCount>
QL_DEVICE void load_floats(float (&values)[kCount], const char* data, Type type,
                           const i64 (&indices)[kCount]) {
  u32 bits[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) bits[i] = load_bits(data, type, indices[i]);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = widen(bits[i], type);
}

// Turns stored positions into input columns: -1 for padding, and for any entry that is out of range. No load
// stands behind a branch of its own, where it would wait for the one before.
template <int kCount>
QL_DEVICE void find_columns(int (&positions)[kCount], const int* columns, int width, int inputs) {
  int found[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) found[i] = positions[i];
  if (columns) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) found[i] = columns[min(positions[i], width - 1)];
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    positions[i] = positions[i] < width && u32(found[i]) < u32(inputs) ? found[i] : -1;
}

struct Statistics {
  float scale, zero, offset;

  // With the roundings of the format's definition.
  QL_DEVICE float weight(float level) const { return __fmul_rn(level - zero, scale) - offset; }
};

template <int kCount>
QL_DEVICE void load_group(Statistics (&result)[kCount], const Packed& w, const int (&rows)[kCount],
                          int group) {
  const u8* scale_bytes = reinterpret_cast<const u8*>(w.scales);
  const u8* zero_bytes = reinterpret_cast<const u8*>(w.zeros);
  i64 indices[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) indices[i] = i64(rows[i]) * w.groups + group;

  if (w.offsets == kCoded) {
    u32 codes[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) codes[i] = scale_bytes[indices[i]];
    float c[4] = {};
    u32 shared_end = 0;  // rows ascend, and mostly share the coefficients of the first
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (u32(rows[i]) >= shared_end) {
        const u32 shared = divide(rows[i], w.by_shared_rows);
        const i64 first = 4 * (i64(shared) * w.groups + group);
        load_floats(c, w.zeros, w.scale_type, {first, first + 1, first + 2, first + 3});
        shared_end = (shared + 1) * w.shared_rows;
      }
      result[i] = {__fmul_rn(float(codes[i] >> 4) - c[0], c[1]), 0,
                   __fmul_rn(float(codes[i] & 15) - c[2], c[3])};
    }
    return;
  }

  u32 zeros[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    zeros[i] = w.table ? 0 : 1 << (w.bits - 1);
    if (w.offsets == kZeroPoint) zeros[i] = zero_bytes[indices[i]];
    if (w.offsets == kFloatOffset) zeros[i] = load_bits(w.zeros, w.scale_type, indices[i]);
  }
  float scales[kCount];
  load_floats(scales, w.scales, w.scale_type, indices);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    result[i] = w.offsets == kFloatOffset ? Statistics{scales[i], 0, widen(zeros[i], w.scale_type)}
                                          : Statistics{scales[i], float(zeros[i]), 0};
  }
}

// Positions past the end get the last group's.
template <int kCount>
QL_DEVICE void load_statistics(Statistics (&result)[kCount], const Packed& w, const int (&rows)[kCount],
                               int position) {
  load_group(result, w, rows, min(divide(position, w.by_group_size), w.groups - 1));
}

}  // namespace ql::cuda
