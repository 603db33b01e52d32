// Scales and offsets as floats, whatever their stored form.
//
// The kernels see spans, not groups. A span is a power of two from 8 to 128 that never crosses a group's
// edge, so per-channel weights and groups such as 96 need no code of their own.

constexpr int kMaxSpan = 128;

int span_of(const Weight& w) {
  return w.groups == 1 ? kMaxSpan : int(std::gcd<int64_t>(w.group_size, kMaxSpan));
}

// With float offsets W = scale * level - shift, and otherwise W = scale * (level - shift).
struct SpanVector {
  F32 scale, shift;
};

// Some groups of one row, in memory that may be read in whole vectors. Surplus lanes hold finite values.
struct StoredStatistics {
  const char *scales, *zeros;
  const float* coefficients;  // four arrays, `stride` apart
  int64_t stride;
  float middle;

  template <Offsets kOffsets, DType kDType>
  QL_INLINE SpanVector read(int64_t j) const {
    if constexpr (kOffsets == Offsets::kCoded) {
      const U32 codes = widen_bytes(scales + j);
      const float* shared = coefficients + j;
      return {(to_float(codes >> 4) - load<F32>(shared)) * load<F32>(shared + stride),
              (to_float(codes & 15) - load<F32>(shared + 2 * stride)) * load<F32>(shared + 3 * stride)};
    }
    const F32 scale = load_floats<kDType>(scales + j * size_of(kDType));
    if constexpr (kOffsets == Offsets::kSymmetric) return {scale, splat(middle)};
    if constexpr (kOffsets == Offsets::kZeroPoint) return {scale, to_float(widen_bytes(zeros + j))};
    return {scale, load_floats<kDType>(zeros + j * size_of(kDType))};
  }
};

class Statistics {
 public:
  // Calls `body(read_row)`. `read_row(row)` gives a function from j, a multiple of kLanes below `count`, to
  // the spans from `first + j` on; it is valid until the next row is read. The choice of format stays outside
  // of all loops.
  template <class Body>
  QL_INLINE void visit(const Weight& w, int span, int64_t first, int64_t count, Body body) {
    if (span == w.group_size) return visit_groups(w, first, count, body);
    body([&](int64_t row) {
      const float* repeated = repeat_groups(w, span, row, first, count);
      return [=](int64_t j) {
        return SpanVector{load<F32>(repeated + j), load<F32>(repeated + count + 2 * kLanes + j)};
      };
    });
  }

  // Asks for some groups of a row, a while before they are read.
  static QL_INLINE void prefetch_row(const Weight& w, int64_t row, int64_t first, int64_t count) {
    const int64_t index = row * w.groups + first, scale = scale_bytes(w), zero = zero_bytes(w);
    for (int64_t at = 0; at < count * scale; at += kCacheLine) prefetch(w.scales, index * scale + at);
    for (int64_t at = 0; at < count * zero; at += kCacheLine) prefetch(w.qzeros, index * zero + at);
  }

 private:
  static QL_INLINE int64_t scale_bytes(const Weight& w) {
    return w.offsets == Offsets::kCoded ? 1 : size_of(w.scale_dtype);
  }
  static QL_INLINE int64_t zero_bytes(const Weight& w) {
    return w.offsets == Offsets::kZeroPoint ? 1 : w.offsets == Offsets::kFloat ? size_of(w.scale_dtype) : 0;
  }

  template <class Body>
  QL_INLINE void visit_groups(const Weight& w, int64_t first, int64_t count, Body body) {
    if (w.offsets == Offsets::kCoded)
      return visit_as<Offsets::kCoded, DType::kFloat32>(w, first, count, body);
    with_dtype(w.scale_dtype, [&](auto type) {
      constexpr DType kDType = decltype(type)::value;
      if (w.offsets == Offsets::kSymmetric)
        return visit_as<Offsets::kSymmetric, kDType>(w, first, count, body);
      if (w.offsets == Offsets::kZeroPoint)
        return visit_as<Offsets::kZeroPoint, kDType>(w, first, count, body);
      visit_as<Offsets::kFloat, kDType>(w, first, count, body);
    });
  }

  template <Offsets kOffsets, DType kDType, class Body>
  QL_INLINE void visit_as(const Weight& w, int64_t first, int64_t count, Body body) {
    constexpr int64_t kScaleBytes = kOffsets == Offsets::kCoded ? 1 : size_of(kDType);
    constexpr int64_t kZeroBytes = kOffsets == Offsets::kZeroPoint ? 1
                                   : kOffsets == Offsets::kFloat   ? kScaleBytes
                                                                   : 0;
    const int64_t whole = round_up(count, kLanes), last_safe = w.out_features * w.groups - whole;
    const float middle = w.table ? 0 : 1 << (w.bits - 1);
    body([&](int64_t row) __attribute__((always_inline)) {
      const int64_t index = row * w.groups + first;
      StoredStatistics stored{w.scales + index * kScaleBytes, w.qzeros + index * kZeroBytes, nullptr, whole,
                              middle};
      if constexpr (kOffsets == Offsets::kCoded) stored.coefficients = coefficients(w, row, first, count);
      // Whole vectors would run past the end of the tensor.
      if (index > last_safe) {
        stored.scales = padded_copy(stored.scales, count * kScaleBytes, last_scales_);
        if constexpr (kZeroBytes > 0)
          stored.zeros = padded_copy(stored.zeros, count * kZeroBytes, last_zeros_);
      }
      return [=](int64_t j) { return stored.read<kOffsets, kDType>(j); };
    });
  }

  // Scales, and `count + 2 * kLanes` further on, shifts.
  __attribute__((noinline)) const float* repeat_groups(const Weight& w, int span, int64_t row, int64_t first,
                                                       int64_t count) {
    const int64_t spans_per_group = ceil_div(w.group_size, span), first_group = first / spans_per_group;
    const int64_t groups = (first + count - 1) / spans_per_group - first_group + 1;
    float *scales = repeated_.reserve(2 * (count + 2 * kLanes)), *shifts = scales + count + 2 * kLanes;
    visit_groups(w, first_group, groups, [&](auto read_row) {
      const auto read = read_row(row);
      SpanVector stored{};
      for (int64_t g = 0, j = 0; g < groups; ++g) {
        if (g % kLanes == 0) stored = read(g);
        const int64_t end = std::min(count, (first_group + g + 1) * spans_per_group - first);
        // What a store writes beyond `end`, the next group overwrites.
        for (; j < end + (g + 1 == groups ? kLanes : 0); j += kLanes) {
          store(scales + j, splat(stored.scale[g % kLanes]));
          store(shifts + j, splat(stored.shift[g % kLanes]));
        }
        j = end;
      }
    });
    return scales;
  }

  // They are kept for the next row, which mostly shares them.
  QL_INLINE const float* coefficients(const Weight& w, int64_t row, int64_t first, int64_t count) {
    const char* source = w.qzeros + 4 * (row / w.shared_rows * w.groups + first) * size_of(w.scale_dtype);
    if (source != coefficients_source_ || count != coefficients_count_)
      separate_coefficients(source, w.scale_dtype, count);
    return coefficients_.data();
  }

  __attribute__((noinline)) void separate_coefficients(const char* source, DType dtype, int64_t count) {
    const int64_t stride = round_up(count, kLanes);
    float* separate = coefficients_.reserve(4 * stride);
    for (int64_t j = 0; j < count; j += kLanes) {
      float interleaved[4 * kLanes] = {};
      read_floats(source + 4 * j * size_of(dtype), dtype, 4 * std::min<int64_t>(kLanes, count - j),
                  interleaved);
      U32 parts[4];
      load_transposed<16>(StridedRows{interleaved, 16}, parts);
      QL_UNROLL for (int part = 0; part < 4; ++part) store(separate + part * stride + j, parts[part]);
    }
    coefficients_source_ = source;
    coefficients_count_ = count;
  }

  Buffer<float> repeated_, coefficients_;
  Buffer<char> last_scales_, last_zeros_;
  const char* coefficients_source_ = nullptr;
  int64_t coefficients_count_ = 0;
};
