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

// Some spans of one row, in memory that may be read in whole vectors. Surplus lanes hold zeros or the next
// row's values, which are finite in a weight that has passed its check.
struct RowStatistics {
  const char *scales, *zeros;  // with coded statistics, `zeros` holds four vectors of coefficients at a time
};

// How a RowStatistics is stored. The branches on it always go the same way, and are shared between rows, so
// they cost less than a kernel for each form would in code.
struct StatisticsForm {
  Offsets offsets;
  DType dtype;
  float middle;

  // The spans from `j`, a multiple of kLanes.
  template <int kRows>
  QL_INLINE void read(const RowStatistics (&rows)[kRows], int64_t j, SpanVector (&spans)[kRows]) const {
    if (offsets == Offsets::kCoded) {
      QL_UNROLL for (int r = 0; r < kRows; ++r) {
        const U32 codes = widen_bytes(rows[r].scales + j);
        const auto coefficient = [&](int i) { return load<F32>(rows[r].zeros + 16 * j + i * kVectorBytes); };
        spans[r] = {(to_float(codes >> 4) - coefficient(0)) * coefficient(1),
                    (to_float(codes & 15) - coefficient(2)) * coefficient(3)};
      }
      return;
    }
    with_dtype(dtype, [&](auto type) QL_INLINE_LAMBDA {
      QL_UNROLL for (int r = 0; r < kRows; ++r) {
        spans[r].scale = load_floats<type>(rows[r].scales + j * size_of(type));
      }
    });
    if (offsets == Offsets::kZeroPoint) {
      QL_UNROLL for (int r = 0; r < kRows; ++r) spans[r].shift = to_float(widen_bytes(rows[r].zeros + j));
    } else if (offsets == Offsets::kSymmetric) {
      QL_UNROLL for (int r = 0; r < kRows; ++r) spans[r].shift = splat(middle);
    } else {
      with_dtype(dtype, [&](auto type) QL_INLINE_LAMBDA {
        QL_UNROLL for (int r = 0; r < kRows; ++r) {
          spans[r].shift = load_floats<type>(rows[r].zeros + j * size_of(type));
        }
      });
    }
  }

  QL_INLINE SpanVector read(RowStatistics row, int64_t j) const {
    SpanVector spans[1];
    read({row}, j, spans);
    return spans[0];
  }
};

// Finds the same spans in one row after another.
class Statistics {
 public:
  void select(const Weight& w, int span, int64_t first, int64_t count) {
    weight_ = &w;
    spans_per_group_ = ceil_div(w.group_size, span);
    first_ = first, count_ = count;
    first_group_ = first / spans_per_group_;
    groups_ = (first + count - 1) / spans_per_group_ - first_group_ + 1;
    stored_ = {w.offsets, w.scale_dtype, float(w.table ? 0 : 1 << (w.bits - 1))};
    scale_bytes_ = scale_bytes(w), zero_bytes_ = zero_bytes(w);
    direct_rows_ = spans_per_group_ == 1 ? w.out_features - ceil_div(kLanes, w.groups) : 0;
    for (Copies& copies : copies_) copies.first_row = -w.shared_rows;
  }

  StatisticsForm form() const {
    return spans_per_group_ == 1 ? stored_ : StatisticsForm{Offsets::kFloat, DType::kFloat32, 0};
  }

  // Whether the rows up to this one are read where they are stored, coefficients apart.
  bool is_in_place(int64_t row) const { return row < direct_rows_; }

  // Up to kStreams rows can be in use at once. They are found in the order of their `stream`, and are valid
  // until stream 0 finds another.
  QL_INLINE RowStatistics find(int64_t row, int stream = 0) {
    if (is_in_place(row) && stored_.offsets != Offsets::kCoded) return in_place(row);
    return spans_per_group_ == 1 ? find_groups(row, stream) : repeat_groups(row, stream);
  }

  // Asks for some groups of a row, a while before they are read.
  static QL_INLINE void prefetch_row(const Weight& w, int64_t row, int64_t first, int64_t count) {
    const int64_t index = row * w.groups + first, scale = scale_bytes(w), zero = zero_bytes(w);
    for (int64_t at = 0; at < count * scale; at += kCacheLine) prefetch(w.scales, index * scale + at);
    for (int64_t at = 0; at < count * zero; at += kCacheLine) prefetch(w.qzeros, index * zero + at);
  }

  static QL_INLINE int64_t scale_bytes(const Weight& w) {
    return w.offsets == Offsets::kCoded ? 1 : size_of(w.scale_dtype);
  }
  static QL_INLINE int64_t zero_bytes(const Weight& w) {
    return w.offsets == Offsets::kZeroPoint ? 1 : w.offsets == Offsets::kFloat ? size_of(w.scale_dtype) : 0;
  }

 private:
  struct Copies {
    Buffer<char> scales, zeros;
    Buffer<float> repeated, coefficients;
    int64_t first_row;  // of those that share `coefficients`
  };

  QL_INLINE RowStatistics in_place(int64_t row) const {
    const int64_t index = row * weight_->groups + first_group_;
    return {weight_->scales + index * scale_bytes_, weight_->qzeros + index * zero_bytes_};
  }

  __attribute__((noinline)) RowStatistics find_groups(int64_t row, int stream) {
    const Weight& w = *weight_;
    RowStatistics found = in_place(row);
    // Whole vectors would run past the end of the tensor.
    if (first_group_ + round_up(groups_, kLanes) > (w.out_features - row) * w.groups) {
      found.scales = padded_copy(found.scales, groups_ * scale_bytes_, copies_[stream].scales);
      if (zero_bytes_) found.zeros = padded_copy(found.zeros, groups_ * zero_bytes_, copies_[stream].zeros);
    }
    if (w.offsets == Offsets::kCoded) {
      const auto serves = [&](const Copies& c) {
        return uint64_t(row - c.first_row) < uint64_t(w.shared_rows);
      };
      Copies& copies = copies_[serves(copies_[0]) ? 0 : stream];
      if (!serves(copies)) separate_coefficients(row / w.shared_rows, copies);
      found.zeros = reinterpret_cast<const char*>(copies.coefficients.data());
    }
    return found;
  }

  __attribute__((noinline)) RowStatistics repeat_groups(int64_t row, int stream) {
    const RowStatistics groups = find_groups(row, stream);
    const int64_t stride = count_ + 2 * kLanes;
    float *scales = copies_[stream].repeated.reserve(2 * stride), *shifts = scales + stride;
    SpanVector stored{};
    for (int64_t g = 0, j = 0; g < groups_; ++g) {
      if (g % kLanes == 0) stored = stored_.read(groups, g);
      const int64_t end = std::min(count_, (first_group_ + g + 1) * spans_per_group_ - first_);
      // What a store writes beyond `end`, the next group overwrites.
      for (; j < end + (g + 1 == groups_ ? kLanes : 0); j += kLanes) {
        store(scales + j, splat(stored.scale[g % kLanes]));
        store(shifts + j, splat(stored.shift[g % kLanes]));
      }
      j = end;
    }
    return {reinterpret_cast<const char*>(scales), reinterpret_cast<const char*>(shifts)};
  }

  __attribute__((noinline)) void separate_coefficients(int64_t index, Copies& copies) {
    const Weight& w = *weight_;
    const int64_t whole = 4 * round_up(groups_, kLanes), group_bytes = 4 * size_of(w.scale_dtype);
    const char* source = w.qzeros + (index * w.groups + first_group_) * group_bytes;
    float* values = copies.coefficients.reserve(whole);
    read_floats(source, w.scale_dtype, 4 * groups_, values);
    std::fill(values + 4 * groups_, values + whole, 0.0f);
    for (int64_t i = 0; i < whole; i += 4 * kLanes) {
      for (int64_t at = 0; at < kLanes * group_bytes; at += kCacheLine) {
        prefetch(source, (w.groups + i / 4) * group_bytes + at);
      }
      U32 parts[4];
      load_transposed<16>(StridedRows{values + i, 16}, parts);
      QL_UNROLL for (int part = 0; part < 4; ++part) store(values + i + part * kLanes, parts[part]);
    }
    copies.first_row = index * w.shared_rows;
  }

  const Weight* weight_ = nullptr;
  StatisticsForm stored_{};
  int64_t first_ = 0, count_ = 0, first_group_ = 0, groups_ = 0, spans_per_group_ = 0;
  int64_t scale_bytes_ = 0, zero_bytes_ = 0;
  int64_t direct_rows_ = 0;
  Copies copies_[kStreams];
};
