// Scales and offsets as floats, whatever their stored form.
//
// The kernels see spans, not groups. A span is a power of two from 8 to 128 that never crosses a group's
// edge, so per-channel weights and groups such as 96 need no code of their own.

constexpr int kMaxSpan = 128;

int span_of(const Weight& w) {
  return w.groups == 1 ? kMaxSpan : int(std::gcd<int64_t>(w.group_size, kMaxSpan));
}

// Fills `scale` and `shift`, both [rows][count]. With float offsets W = scale * level - shift, and otherwise
// W = scale * (level - shift). A vector of zeros follows each array.
class Statistics {
 public:
  float* scale = nullptr;
  float* shift = nullptr;

  void read(const Weight& w, int64_t row, int64_t rows, int64_t first_span, int64_t count) {
    const int64_t size = rows * count + 2 * kLanes;
    scale = spans_.reserve(2 * size);
    shift = scale + size;
    const int span = span_of(w);
    if (span == w.group_size) {
      read_groups(w, row, rows, first_span, count, scale, shift);
    } else {
      repeat_groups(w, row, rows, first_span, count, span);
    }
    store(scale + rows * count, F32{});
    store(shift + rows * count, F32{});
  }

 private:
  void repeat_groups(const Weight& w, int64_t row, int64_t rows, int64_t first_span, int64_t count,
                     int span) {
    const int64_t spans_per_group = ceil_div(w.group_size, span), first = first_span / spans_per_group;
    const int64_t groups = (first_span + count - 1) / spans_per_group - first + 1,
                  size = rows * groups + kLanes;
    float* stored = groups_.reserve(2 * size);
    read_groups(w, row, rows, first, groups, stored, stored + size);
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t g = 0, j = 0; g < groups; ++g) {
        const int64_t end = std::min(count, (first + g + 1) * spans_per_group - first_span);
        // What a store writes beyond `end`, the next group overwrites.
        for (; j < end; j += kLanes) {
          store(scale + r * count + j, splat(stored[r * groups + g]));
          store(shift + r * count + j, splat(stored[size + r * groups + g]));
        }
        j = end;
      }
    }
  }

  void read_groups(const Weight& w, int64_t row, int64_t rows, int64_t first, int64_t count, float* scales,
                   float* shifts) {
    // Whole rows follow each other in memory, and make one run.
    const bool one_run = count == w.groups && w.offsets != Offsets::kCoded;
    for (int64_t r = 0; r < (one_run ? 1 : rows); ++r) {
      read_run(w, row + r, first, one_run ? rows * count : count, scales + r * count, shifts + r * count);
    }
  }

  void read_run(const Weight& w, int64_t row, int64_t first, int64_t count, float* scales, float* shifts) {
    const int64_t index = row * w.groups + first, bytes = size_of(w.scale_dtype);
    if (w.offsets == Offsets::kCoded) {
      const int64_t stride = round_up(count, kLanes);
      const float* shared = coefficients(w, row / w.shared_rows * w.groups + first, count);
      return for_each_vector<1>(w.scales + index, count, [=](int64_t j, const char* at) {
        const U32 codes = widen_bytes(at);
        store(scales + j, (to_float(codes >> 4) - load<F32>(shared + j)) * load<F32>(shared + stride + j));
        store(shifts + j, (to_float(codes & 15) - load<F32>(shared + 2 * stride + j)) *
                              load<F32>(shared + 3 * stride + j));
      });
    }
    read_floats(w.scales + index * bytes, w.scale_dtype, count, scales);
    if (w.offsets == Offsets::kFloat) {
      read_floats(w.qzeros + index * bytes, w.scale_dtype, count, shifts);
    } else if (w.offsets == Offsets::kZeroPoint) {
      for_each_vector<1>(w.qzeros + index, count,
                         [=](int64_t j, const char* at) { store(shifts + j, to_float(widen_bytes(at))); });
    } else {
      const F32 middle = splat(w.table ? 0 : 1 << (w.bits - 1));
      for (int64_t j = 0; j < count; j += kLanes) store(shifts + j, middle);
    }
  }

  // Four arrays, one for each coefficient. They are kept for the next row, which mostly shares them.
  const float* coefficients(const Weight& w, int64_t first, int64_t count) {
    const char* source = w.qzeros + 4 * first * size_of(w.scale_dtype);
    if (source != coefficients_source_ || count != coefficients_count_) {
      const int64_t stride = round_up(count, kLanes);
      float* separate = coefficients_.reserve(4 * stride);
      for (int64_t j = 0; j < count; j += kLanes) {
        float interleaved[4 * kLanes] = {};
        read_floats(source + 4 * j * size_of(w.scale_dtype), w.scale_dtype,
                    4 * std::min<int64_t>(kLanes, count - j), interleaved);
        U32 parts[4];
        load_transposed<16>(StridedRows{interleaved, 16}, parts);
        QL_UNROLL for (int part = 0; part < 4; ++part) store(separate + part * stride + j, parts[part]);
      }
      coefficients_source_ = source;
      coefficients_count_ = count;
    }
    return coefficients_.data();
  }

  Buffer<float> spans_, groups_, coefficients_;
  const char* coefficients_source_ = nullptr;
  int64_t coefficients_count_ = 0;
};

// Asks for the statistics of rows that are about to be used, a share at a time.
class StatisticsPrefetcher {
 public:
  StatisticsPrefetcher(const Weight& w, int64_t row, int64_t rows, int64_t shares) : w_(w) {
    scale_bytes_ = w.offsets == Offsets::kCoded ? 1 : size_of(w.scale_dtype);
    zero_bytes_ = w.offsets == Offsets::kZeroPoint ? 1 : w.offsets == Offsets::kFloat ? scale_bytes_ : 0;
    next_ = row * w.groups;
    share_ = ceil_div(rows * w.groups, shares);
  }

  QL_INLINE void advance() {
    for (int64_t at = 0; at < share_ * scale_bytes_; at += kCacheLine)
      prefetch(w_.scales, next_ * scale_bytes_ + at);
    for (int64_t at = 0; at < share_ * zero_bytes_; at += kCacheLine)
      prefetch(w_.qzeros, next_ * zero_bytes_ + at);
    next_ += share_;
  }

 private:
  const Weight& w_;
  int64_t scale_bytes_, zero_bytes_, next_, share_;
};
