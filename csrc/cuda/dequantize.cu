// The dense matrix of any format, bit for bit as PackedWeight.dequantize gives it. A thread decodes 32 codes
// from one load, and reads statistics once for each group among them. The values pass through shared memory,
// which puts them in order and lets a warp write whole lines.
#include "values.cuh"

namespace ql::cuda {

// A block takes one window of one row: the grid is (outputs, inputs / window).
template <Type kType, class Element, int kBits, bool kTable>
class DequantizeBlock {
  static_assert(sizeof(Element) == (kType == kFloat32 ? 4 : 2));
  static constexpr int kRun = 16 / sizeof(Element);   // elements in 16 bytes
  static constexpr int kWords = 2 * sizeof(Element);  // of eight elements
  // Converting integers is slow, so a code goes into the mantissa of 2^23, which comes off with the zero
  // point.
  static constexpr float kBias = kTable ? 0 : 1 << 23;

  const Dequantize& call;
  const Packed& w = call.weight;
  const int row = blockIdx.x, start = blockIdx.y * call.window, end = min(start + call.window, w.inputs);
  const u32 base = shared_base();

  // In the widest loads that the address allows.
  template <int kCount>
  static QL_DEVICE void load_words(u32 (&words)[kCount], const u32* source) {
    constexpr int kWidth = kCount % 4 == 0 ? 4 : kCount % 2 == 0 ? 2 : 1;
    if (reinterpret_cast<i64>(source) % (4 * kWidth) == 0) {
#pragma unroll
      for (int i = 0; i < kCount; i += kWidth) {
        const Vector<u32, kWidth> part = *reinterpret_cast<const Vector<u32, kWidth>*>(source + i);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) words[i + j] = part.v[j];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) words[i] = source[i];
    }
  }

  QL_DEVICE float level_of(const u32 (&codes)[kBits], int index) const {
    constexpr u32 kMask = (1 << kBits) - 1;
    const int word = index * kBits / 32, shift = index * kBits % 32;
    u32 code = codes[word] >> shift;
    if (shift + kBits > 32) code |= codes[word + 1] << (32 - shift);
    if constexpr (kTable) return w.table[code & kMask];
    return __uint_as_float(mask_and_flip(code, kMask, __float_as_uint(kBias)));
  }

  QL_DEVICE Statistics statistics_of(int group) const {
    Statistics s[1];
    load_group(s, w, {row}, group);
    return {s[0].scale, s[0].zero + kBias, s[0].offset};
  }

  static QL_DEVICE Element element_of(const u32* words, int i) {
    return sizeof(Element) == 4 ? words[i] : words[i / 2] >> 16 * (i % 2);
  }

  // Swaps runs, so that neither a stride of one run nor one of 32 elements meets a bank twice.
  QL_DEVICE u32 run_address(u32 run) const { return base + 16 * (run ^ (run / 8 % (32 / kRun))); }

  template <bool kPermuted>
  QL_DEVICE void place_eight(const float (&values)[8], int position) const {
    u32 words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kType == kFloat32) {
        words[i] = __float_as_uint(values[i]);
      } else {
        words[i] = round_pair<kType>(values[2 * i], values[2 * i + 1]);
      }
    }
    if constexpr (kPermuted) {
      u32 columns[8];
      load_words(columns, reinterpret_cast<const u32*>(w.columns) + position);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const u32 slot = columns[i] - u32(start);
        if (slot < u32(end - start)) store_shared(base + slot * sizeof(Element), element_of(words, i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        store_shared(run_address(u32(position - start) / kRun + i / 4),
                     {words[i], words[i + 1], words[i + 2], words[i + 3]});
      }
    }
  }

  // Any code of a permuted row may belong to this window.
  template <bool kPermuted>
  QL_DEVICE void decode() const {
    constexpr int kStride = 32 * kDequantizeThreads;
    const u32* words = reinterpret_cast<const u32*>(w.codes) + i64(row) * (w.width / 32 * kBits);
#pragma unroll 1
    for (int first = (kPermuted ? 0 : start) + 32 * threadIdx.x; first < (kPermuted ? w.width : end);
         first += kStride) {
      u32 codes[kBits];
      load_words(codes, words + u32(first) / 32 * kBits);
      int group = divide(first, w.by_group_size);
      Statistics s = statistics_of(group);
#pragma unroll
      for (int offset = 0; offset < 32; offset += 8) {
        if (offset && first + offset == (group + 1) * w.group_size) s = statistics_of(++group);
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = s.weight(level_of(codes, offset + i));
        place_eight<kPermuted>(values, first + offset);
      }
    }
  }

  template <bool kPermuted>
  QL_DEVICE void write() const {
    Element* dense = reinterpret_cast<Element*>(call.dense) + i64(row) * w.inputs + start;
    const u32 count = end - start;
    auto load_run = [&](u32 index) {
      Vector<u32, 4> run;
      load_shared(run.v, kPermuted ? base + 16 * index : run_address(index));
      return run;
    };
    if (w.inputs % kRun == 0) {
#pragma unroll 1
      for (u32 index = threadIdx.x; index < count / kRun; index += kDequantizeThreads) {
        reinterpret_cast<Vector<u32, 4>*>(dense)[index] = load_run(index);
      }
      return;
    }
#pragma unroll 1
    for (u32 first = kRun * threadIdx.x; first < count; first += kRun * kDequantizeThreads) {
      const Vector<u32, 4> run = load_run(first / kRun);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first + i < count) dense[first + i] = element_of(run.v, i);
      }
    }
  }

 public:
  QL_DEVICE explicit DequantizeBlock(const Dequantize& call) : call(call) {}

  QL_DEVICE void run() const {
    w.columns ? decode<true>() : decode<false>();
    __syncthreads();
    w.columns ? write<true>() : write<false>();
  }
};

template <Type kType, class Element, int kBits, bool kTable>
__global__ void __launch_bounds__(kDequantizeThreads) dequantize(const __grid_constant__ Dequantize call) {
  DequantizeBlock<kType, Element, kBits, kTable>(call).run();
}

}  // namespace ql::cuda
