// x in the forms that the kernels read.
//
// Integer multiplies are two to four times as fast as float ones, so each block of 128 inputs is scaled by a
// power of two and rounded to 16 or 24 bits. error_estimate.h finds the rare tokens for which that is too
// coarse.

enum class Method {
  kRow16,      // row kernel, x in 16 bits
  kRow24,      // row kernel, x in 24 bits
  kTile16,     // tile kernel, x in 16 bits
  kTileFloat,  // tile kernel in float32; takes any token
};

constexpr int kStepBlock = kMaxSpan;  // inputs that share a step, the value of one integer unit
constexpr int kPanelDepth = 256;      // inputs that the tile kernel covers in one pass

// Everything that the prepared form of a token depends on. Weights with equal layouts share it.
struct Layout {
  Method method;
  int span;
  int64_t width;
  const int32_t* columns;
  int bits;         // for the row kernel
  int lane_codes;   // for the row kernel: consecutive codes in one lane
  int byte_fields;  // for the row kernel: codes in one byte, or 0 if x is not split into bytes
  bool table;       // weights have 13 bits, as a table's levels do, so the sum of a span is limited
  bool span_sums;   // for offsets, which are applied as offset * sum(x), or for the error estimate

  bool operator==(const Layout& other) const {
    return method == other.method && span == other.span && width == other.width && bits == other.bits &&
           table == other.table && span_sums == other.span_sums && !columns == !other.columns &&
           (columns == other.columns || std::memcmp(columns, other.columns, width * sizeof(int32_t)) == 0);
  }
};

bool takes_byte_planes(const Weight& w) { return kHasByteDot && !w.table && (w.bits == 2 || w.bits == 4); }

// For finished weights that are rounded as a table's levels are, with one unit for kMaxSpan inputs.
Layout rounded_weights_layout(int64_t width, const int32_t* columns) {
  return {Method::kTile16, kMaxSpan, width, columns, 0, 0, 0, true, true};
}

Layout layout_of(const Decoder& decoder, Method method) {
  const Weight& w = decoder.weight;
  if (method == Method::kTileFloat) return {method, kMaxSpan, w.width, w.columns, 0, 0, 0, false, false};
  const bool table = w.table != nullptr;
  if (method == Method::kTile16) {
    return {method, decoder.span, w.width, w.columns, 0, 0, 0, table, table || w.has_float_offsets()};
  }
  const bool bytes = takes_byte_planes(w);
  const int lane_codes = w.bits == 8 ? 4 : bytes && w.bits == 2 && decoder.span > 8 ? 16 : 8;
  return {method,
          decoder.span,
          w.width,
          w.columns,
          w.bits,
          lane_codes,
          bytes ? lane_codes / 4 : 0,
          table,
          method == Method::kRow16 || !table};
}

// Divides kStepBlock values by a power of two and rounds them to integers of so many bits. Returns that step:
// 0 for a block of zeros, and -1, with the block unchanged, for one that is not finite or too large.
QL_INLINE float round_block(float* values, int bits, bool meets_table) {
  F32 largest{}, total{};
  QL_UNROLL for (int i = 0; i < kStepBlock; i += kLanes) {
    largest = larger_magnitude(largest, load<F32>(values + i));
    total += F32(load<I32>(values + i) & 0x7FFFFFFF);
  }
  const int32_t peak_bits = largest_lane(I32(largest));
  const float peak = load<float>(&peak_bits);
  // The range of steps keeps step * scale clear of overflow and underflow.
  if (!(peak < 0x1p50f)) return -1;
  if (peak == 0) return 0;
  // Splitting into signed bytes adds 128 to each lower one, which must not overflow the highest.
  // Adding a weight, as the tile kernel may, must not overflow 16 bits either.
  float least_step = std::max(peak / ((meets_table ? 112 : 127) << (bits - 8)), 0x1p-70f);
  if (meets_table && bits == 16) least_step = std::max(least_step, sum_lanes(total) / kTablePairSum);
  const uint32_t power_of_two = (load<uint32_t>(&least_step) + 0x7FFFFF) & 0x7F800000;
  const float step = load<float>(&power_of_two), inverse = 1 / step;
  QL_UNROLL for (int i = 0; i < kStepBlock; i += kLanes) {
    store(values + i, to_float(round_to_int(load<F32>(values + i) * inverse)));
  }
  return step;
}

// What the tile kernel needs of one token's span, besides its values.
struct SpanTerms {
  float step, sum;
  uint32_t cross;  // see tile_kernel.h
};

// A block of tokens, prepared for one method.
class Prepared {
 public:
  Layout layout;

  Prepared() {}

  // A matrix without data stands for zeros, in kTileFloat.
  Prepared(const Matrix& x, const Layout& form) : layout(form), tokens_(x.rows) {
    padded_ = round_up(layout.width, kPanelDepth);
    spans_ = round_up(padded_ / layout.span, kLanes);
    const bool is_tile = layout.method == Method::kTile16 || layout.method == Method::kTileFloat;
    value_bytes_ = layout.method == Method::kRow16 || layout.method == Method::kTile16 ? 2 : 4;
    lanes_ = layout.method == Method::kRow24 && !layout.table ? padded_ / layout.lane_codes : 0;
    const int64_t value_floats = tokens_ * padded_ * value_bytes_ / 4;
    values_ = reinterpret_cast<char*>(storage_.reserve(value_floats + tokens_ * (2 * spans_ + lanes_ + 1)));
    steps_ = storage_.data() + value_floats;
    sums_ = steps_ + tokens_ * spans_;
    lane_sums_ = sums_ + tokens_ * spans_;
    largest_steps_ = lane_sums_ + tokens_ * lanes_;
    if (layout.method == Method::kTile16) terms_.reserve((padded_ / layout.span + 1) * tokens_);
    is_crosswise_ =
        kHasFusedDot && layout.method == Method::kTile16 && 2 * tokens_ >= kTileTokens && has_spare_adders;
    block_stride_ = (is_tile ? tokens_ : 1) * kPanelDepth * value_bytes_;
    token_stride_ = (is_tile ? kPanelDepth : padded_) * value_bytes_;

    if (!x.data) {
      std::fill_n(storage_.data(), value_floats, 0.0f);
      return;
    }
    in_parallel(tokens_, tokens_ * padded_ * 16, [&](TaskQueue& queue) {
      Buffer<float> scratch(2 * padded_ + kLanes + padded_ / kStepBlock);
      queue.drain([&](int64_t token) { fill(x, token, scratch.data()); });
    });
  }

  int64_t tokens() const { return tokens_; }
  int64_t spans() const { return spans_; }
  int64_t bytes() const { return tokens_ * padded_ * value_bytes_; }
  bool is_crosswise() const { return is_crosswise_; }

  // The tile kernel's layout is [block of kPanelDepth][token][input], the row kernel's [token][input].
  char* values(int64_t token, int64_t block = 0) const {
    return values_ + block * block_stride_ + token * token_stride_;
  }
  // For each span, the value of one unit of x.
  float* steps(int64_t token) const { return steps_ + token * spans_; }
  // The sum of x over each span, and for kRow24 over each lane.
  float* sums(int64_t token) const { return sums_ + token * spans_; }
  float* lane_sums(int64_t token) const { return lane_sums_ + token * lanes_; }
  // For kTile16, those of all tokens.
  SpanTerms* terms(int64_t span) const { return terms_.data() + span * tokens_; }
  float largest_step(int64_t token) const { return largest_steps_[token]; }
  float per_largest_step(int64_t token) const {
    return largest_steps_[token] > 0 ? 1 / largest_steps_[token] : 0;
  }
  // A token with NaN, infinity or a huge value is replaced by zeros, and needs kTileFloat.
  bool is_held(int64_t token) const { return largest_steps_[token] >= 0; }

 private:
  void fill(const Matrix& x, int64_t token, float* scratch) {
    float* row = scratch;
    read_row(x, token, row, scratch + padded_);
    largest_steps_[token] = 0;
    if (layout.method == Method::kTileFloat) {
      for (int64_t k = 0; k < padded_; k += kPanelDepth) {
        std::memcpy(values(token, k / kPanelDepth), row + k, kPanelDepth * sizeof(float));
      }
      return;
    }
    float* block_steps = scratch + 2 * padded_ + kLanes;
    for (int64_t k = 0; k < padded_; k += kStepBlock) {
      const float step = round_block(row + k, value_bytes_ == 2 ? 16 : 24, layout.table);
      if (step < 0) {
        std::fill_n(scratch, 2 * padded_ + kLanes + padded_ / kStepBlock, 0.0f);
        largest_steps_[token] = step;
        break;
      }
      block_steps[k / kStepBlock] = step;
      largest_steps_[token] = std::max(largest_steps_[token], step);
    }
    // Spans past the row's end get a step of zero, which cancels whatever scale is read for them.
    const int64_t used = ceil_div(layout.width, layout.span);
    const int shift = __builtin_ctz(kStepBlock / layout.span);
    float* span_steps = steps(token);
    for (int64_t j = 0; j < used; ++j) span_steps[j] = block_steps[j >> shift];
    std::fill(span_steps + used, span_steps + spans_, 0.0f);
    if (layout.span_sums) write_sums(row, token, layout.span, scratch + padded_, sums(token), spans_);
    if (lanes_) write_sums(row, token, layout.lane_codes, scratch + padded_, lane_sums(token), lanes_);

    if (layout.method == Method::kTile16) {
      write_tile_pairs(row, token);
      write_terms(row, token, reinterpret_cast<uint32_t*>(scratch + padded_));
    } else if (layout.byte_fields == 4) {
      write_byte_planes<4>(row, token);
    } else if (layout.byte_fields == 2) {
      write_byte_planes<2>(row, token);
    } else {
      layout.lane_codes == 4 ? write_levels<4>(row, token) : write_levels<8>(row, token);
    }
  }

  // The token in stored order, with zeros for padding.
  void read_row(const Matrix& x, int64_t token, float* row, float* scratch) const {
    int64_t filled = x.columns;
    if (const int32_t* columns = layout.columns) {
      scratch[0] = 0;  // for column -1
      read_floats(x.at(token), x.dtype, x.columns, scratch + 1);
      filled = layout.width;
      for (int64_t p = 0; p < filled; ++p) row[p] = scratch[columns[p] + 1];
    } else {
      read_floats(x.at(token), x.dtype, x.columns, row);
    }
    std::fill(row + filled, row + padded_, 0.0f);
  }

  // out[i] holds element i of each lane's run of kCodes.
  template <int kCodes>
  static QL_INLINE void load_lanes(const float* source, F32 (&out)[kCodes]) {
    QL_UNROLL for (int i = 0; i < kCodes; i += 4) {
      U32 words[4];
      load_transposed<16>(StridedRows{source + i, kCodes * sizeof(float)}, words);
      QL_UNROLL for (int j = 0; j < 4; ++j) out[i + j] = F32(words[j]);
    }
  }

  // Writes for each run of `length` inputs the sum of `of_octet` over its octets.
  template <class Number, class OfOctet>
  QL_INLINE void sum_runs(const float* row, int length, Number* totals, OfOctet of_octet) const {
    for (int64_t k = 0; k < padded_; k += 8 * kLanes) {
      F32 v[8];
      load_lanes(row + k, v);
      store(totals + k / 8, of_octet(v));
    }
    for (int64_t merged = 8; merged < length; merged *= 2) {
      for (int64_t j = 0; j < padded_ / merged / 2; ++j) totals[j] = totals[2 * j] + totals[2 * j + 1];
    }
  }

  void write_terms(const float* row, int64_t token, uint32_t* cross) const {
    if (is_crosswise_) {
      sum_runs(row, layout.span, cross, [](const F32(&v)[8]) QL_INLINE_LAMBDA {
        return dot_pairs(dot_pairs(U32{}, to_pair(v[0], v[4]), to_pair(v[1], v[5])), to_pair(v[2], v[6]),
                         to_pair(v[3], v[7]));
      });
    }
    const float *span_steps = steps(token), *span_sums = sums(token);
    for (int64_t j = 0; j * layout.span < layout.width; ++j) {
      terms(j)[token] = {span_steps[j], layout.span_sums ? span_sums[j] : 0, is_crosswise_ ? cross[j] : 0};
    }
  }

  // Of runs of `length` inputs, with zeros after them up to `count`.
  void write_sums(const float* row, int64_t token, int length, float* octet_sums, float* target,
                  int64_t count) const {
    sum_runs(row, length, octet_sums, [](const F32(&v)[8]) QL_INLINE_LAMBDA {
      return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
    });
    const int shift = __builtin_ctz(layout.span / length);
    const float* span_steps = steps(token);
    for (int64_t j = 0; j < padded_ / length; ++j) target[j] = octet_sums[j] * span_steps[j >> shift];
    std::fill(target + padded_ / length, target + count, 0.0f);
  }

  static QL_INLINE U32 to_bits(F32 whole_numbers) { return U32(__builtin_convertvector(whole_numbers, I32)); }
  static QL_INLINE U32 to_pair(F32 low, F32 high) { return (to_bits(low) & 0xFFFF) | to_bits(high) << 16; }

  // For each octet, its four pairs one after the other.
  void write_tile_pairs(const float* row, int64_t token) const {
    for (int64_t k = 0; k < padded_; k += kPanelDepth) {
      char* target = values(token, k / kPanelDepth);
      QL_UNROLL for (int i = 0; i < kPanelDepth; i += 2 * kLanes) {
        store(target + 2 * i,
              pair_octets(to_bits(load<F32>(row + k + i)), to_bits(load<F32>(row + k + i + kLanes))));
      }
    }
  }

  // For each vector of codes, the vectors that meet its levels: floats, or pairs half a lane apart.
  template <int kCodes>
  void write_levels(const float* row, int64_t token) const {
    const bool as_floats = layout.method == Method::kRow24;
    for (int64_t k = 0; k < padded_; k += kCodes * kLanes) {
      F32 v[kCodes];
      load_lanes(row + k, v);
      char* target = values(token) + k * value_bytes_;
      for (int i = 0; i < (as_floats ? kCodes : kCodes / 2); ++i) {
        store(target + i * kVectorBytes, as_floats ? U32(v[i]) : to_pair(v[i], v[i + kCodes / 2]));
      }
    }
  }

  // For each vector of codes, [plane][field] vectors of signed bytes, with x = sum of 256^plane * byte.
  template <int kFields>
  void write_byte_planes(const float* row, int64_t token) const {
    const int planes = value_bytes_ == 2 ? 2 : 3;
    char* target = values(token);
    for (int64_t k = 0; k < padded_; k += 4 * kFields * kLanes) {
      F32 v[4 * kFields];
      load_lanes(row + k, v);
      U32 digits[4 * kFields];
      QL_UNROLL for (int i = 0; i < 4 * kFields; ++i) digits[i] = (to_bits(v[i]) + 0x808080) ^ 0x808080;
      for (int plane = 0; plane < planes; ++plane) {
        QL_UNROLL for (int field = 0; field < kFields; ++field) {
          U32 bytes{};
          QL_UNROLL for (int b = 0; b < 4; ++b) {
            bytes |= (digits[b * kFields + field] >> 8 * plane & 0xFF) << 8 * b;
          }
          store(target, bytes);
          target += kVectorBytes;
        }
      }
    }
  }

  Buffer<float> storage_;
  Buffer<SpanTerms> terms_;
  bool is_crosswise_ = false;
  char* values_ = nullptr;
  float *steps_ = nullptr, *sums_ = nullptr, *lane_sums_ = nullptr, *largest_steps_ = nullptr;
  int64_t tokens_ = 0, padded_ = 0, spans_ = 0, lanes_ = 0, block_stride_ = 0, token_stride_ = 0;
  int value_bytes_ = 0;
};

// x as floats in its own column order.
Prepared prepare_dense(const Matrix& x) {
  return Prepared(x, {Method::kTileFloat, kMaxSpan, x.columns, nullptr, 0, 0, 0, false, false});
}
