// x in the forms that the kernels read.
//
// Integer multiplies are two to four times as fast as float ones, so each block of 128 inputs is scaled by a
// power of two and rounded to 16 or 24 bits. That is finer than x's own type unless a block holds an extreme
// outlier. Each token is therefore checked, and one that would lose too much moves on to the next, more
// exact, method.

enum class Method {
  kRow16,      // row kernel, x in 16 bits
  kRow24,      // row kernel, x in 24 bits or as floats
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
  bool table;       // the sum of a span is limited
  bool needs_sums;  // offsets are applied as offset * sum(x)

  bool operator==(const Layout& other) const {
    return method == other.method && span == other.span && width == other.width && bits == other.bits &&
           lane_codes == other.lane_codes && byte_fields == other.byte_fields && table == other.table &&
           needs_sums == other.needs_sums && !columns == !other.columns &&
           (columns == other.columns || std::memcmp(columns, other.columns, width * sizeof(int32_t)) == 0);
  }
};

Layout layout_of(const Decoder& decoder, Method method) {
  const Weight& w = decoder.weight;
  if (method == Method::kTileFloat) return {method, kMaxSpan, w.width, w.columns, 0, 0, 0, false, false};
  const bool table = w.table != nullptr;
  if (method == Method::kTile16) {
    return {method, decoder.span, w.width, w.columns, 0, 0, 0, table, w.has_float_offsets()};
  }
  const bool bytes = kHasByteDot && !table;
  const int lane_codes = bytes && w.bits == 2 && decoder.span > 8 ? 16 : 8;
  return {method, decoder.span, w.width, w.columns, w.bits, lane_codes, bytes ? lane_codes / 4 : 0,
          table,  !table};
}

// Which of a lane's codes the row kernel finds in one byte of one field. 2-bit codes in lanes of eight are
// spread from two bytes to four, which swaps the middle nibbles.
constexpr int code_in_byte(int bits, int fields, int byte, int field) {
  return (bits == 2 && fields == 2 ? byte % 2 * 2 + byte / 2 : byte) * fields + field;
}

// Some tokens of x, prepared for one method.
class Prepared {
 public:
  Layout layout;
  std::vector<int> tokens;  // rows of the block of x; a token's slot is its place in this list

  // Returns the tokens that the method cannot take, and keeps the others.
  std::vector<int> fill(const Matrix& x) {
    padded_ = round_up(layout.width, kPanelDepth);
    spans_ = round_up(padded_ / layout.span, kLanes);
    const int64_t slots = tokens.size();
    const bool is_tile = layout.method == Method::kTile16 || layout.method == Method::kTileFloat;
    value_bytes_ = layout.method == Method::kRow16 || layout.method == Method::kTile16 ? 2 : 4;
    sums_stride_ = layout.method == Method::kRow24 ? padded_ / layout.lane_codes : spans_;
    const int64_t value_floats = slots * padded_ * value_bytes_ / 4;
    const int64_t extra_floats = layout.method == Method::kTileFloat ? 0 : slots * (spans_ + sums_stride_);
    values_ = reinterpret_cast<char*>(storage_.reserve(value_floats + extra_floats));
    steps_ = storage_.data() + value_floats;
    sums_ = steps_ + (extra_floats ? slots * spans_ : 0);
    block_stride_ = (is_tile ? slots : 1) * kPanelDepth * value_bytes_;
    slot_stride_ = (is_tile ? kPanelDepth : padded_) * value_bytes_;

    in_parallel(slots, slots * padded_ * 16, [&](TaskQueue& queue) {
      Buffer<float> scratch(2 * padded_ + kLanes + padded_ / kStepBlock);
      queue.drain([&](int64_t slot) {
        if (!fill_slot(x, slot, scratch.data())) tokens[slot] = ~tokens[slot];
      });
    });
    std::vector<int> refused;
    for (int token : tokens) {
      if (token < 0) refused.push_back(~token);
    }
    if (refused.empty()) return refused;
    // Closing the gaps is rare enough to be done by starting over.
    tokens.erase(std::remove_if(tokens.begin(), tokens.end(), is_negative), tokens.end());
    if (!tokens.empty()) fill(x);
    return refused;
  }

  // The tile kernel's layout is [block of kPanelDepth][slot][input], the row kernel's [slot][input].
  char* values(int64_t slot, int64_t block = 0) const {
    return values_ + block * block_stride_ + slot * slot_stride_;
  }
  // For each span, the value of one unit of x.
  float* steps(int64_t slot) const { return steps_ + slot * spans_; }
  // The sum of x over each span, or for kRow24 over each lane.
  float* sums(int64_t slot) const { return sums_ + slot * sums_stride_; }
  int64_t spans() const { return spans_; }

 private:
  static bool is_negative(int value) { return value < 0; }

  bool fill_slot(const Matrix& x, int64_t slot, float* scratch) {
    float* row = scratch;
    read_row(x, tokens[slot], row, scratch + padded_);
    if (layout.method == Method::kTileFloat) {
      for (int64_t k = 0; k < padded_; k += kPanelDepth) {
        std::memcpy(values(slot, k / kPanelDepth), row + k, kPanelDepth * sizeof(float));
      }
      return true;
    }
    float* block_steps = scratch + 2 * padded_ + kLanes;
    if (!choose_steps(row, x.dtype, block_steps)) return false;
    const bool as_floats = layout.method == Method::kRow24 && !layout.byte_fields;
    for (int64_t k = 0; k < padded_ && !as_floats; k += kStepBlock) {
      const F32 inverse = splat(1 / block_steps[k / kStepBlock]);
      QL_UNROLL for (int i = 0; i < kStepBlock; i += kLanes) {
        store(row + k + i, to_float(round_to_int(load<F32>(row + k + i) * inverse)));
      }
    }
    // Spans past the row's end get a step of zero, which cancels whatever scale is read for them.
    const int64_t used = ceil_div(layout.width, layout.span);
    const int shift = __builtin_ctz(kStepBlock / layout.span);
    float* span_steps = steps(slot);
    for (int64_t j = 0; j < used; ++j) span_steps[j] = as_floats ? 1 : block_steps[j >> shift];
    std::fill(span_steps + used, span_steps + spans_, 0.0f);
    if (layout.needs_sums) write_sums(row, slot, scratch + padded_);

    if (layout.method == Method::kTile16) {
      write_tile_pairs(row, slot);
    } else if (layout.byte_fields == 4) {
      write_byte_planes<2, 4>(row, slot);
    } else if (layout.byte_fields == 2) {
      layout.bits == 2 ? write_byte_planes<2, 2>(row, slot) : write_byte_planes<4, 2>(row, slot);
    } else {
      write_octets(row, slot, as_floats);
    }
    return true;
  }

  // The token in stored order, with zeros for padding.
  void read_row(const Matrix& x, int token, float* row, float* scratch) const {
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

  // Whether rounding to these steps keeps the result within its bound even if the largest inputs meet zero
  // weights. So the error is held against the geometric mean of the magnitudes, which outliers barely move.
  bool choose_steps(const float* row, DType dtype, float* block_steps) const {
    // Adding 128 to each lower byte, as splitting into signed bytes does, must not overflow the highest.
    const float limit = value_bytes_ == 2 ? 127 << 8 : 127 << 16;
    const float sum_share = layout.table && value_bytes_ == 2 ? limit / kTablePairSum : 0;
    double error = 0;
    F32 exponents{};
    I32 nonzero{};
    for (int64_t k = 0; k < padded_; k += kStepBlock) {
      I32 largest{}, logs{};
      F32 total{};
      QL_UNROLL for (int i = 0; i < kStepBlock; i += kLanes) {
        const I32 magnitude =
            load<I32>(row + k + i) & 0x7FFFFFFF;  // as integers, these order as the floats do
        largest = magnitude > largest ? magnitude : largest;
        total += F32(magnitude);
        logs += magnitude >> 20;
        nonzero -= magnitude > 0;
      }
      exponents += to_float(logs);
      int32_t peak_bits = 0;
      QL_UNROLL for (int lane = 0; lane < kLanes; ++lane) peak_bits =
          std::max<int32_t>(peak_bits, largest[lane]);
      const float peak = load<float>(&peak_bits);
      // The range keeps step * scale clear of overflow and underflow, and shuts out NaN and infinity.
      if (!(peak < 0x1p50f)) return false;
      const float least_step = std::max(std::max(peak, sum_lanes(total) * sum_share) / limit, 0x1p-70f);
      const uint32_t power_of_two = (load<uint32_t>(&least_step) + 0x7FFFFF) & 0x7F800000;
      const float step = block_steps[k / kStepBlock] = load<float>(&power_of_two);
      if (peak > 0) error += double(step) * step * (kStepBlock / 12.0);
    }
    const float count = sum_lanes(to_float(nonzero));
    if (count == 0) return true;
    const int32_t typical_bits = int32_t(sum_lanes(exponents) / count * (1 << 20));
    const double tolerance = dtype == DType::kFloat32 ? 8e-6 : dtype == DType::kFloat16 ? 8e-4 : 5e-3;
    const double allowed = tolerance * load<float>(&typical_bits);
    return error <= allowed * allowed * count;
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

  void write_sums(const float* row, int64_t slot, float* octet_sums) const {
    for (int64_t k = 0; k < padded_; k += 8 * kLanes) {
      F32 v[8];
      load_lanes(row + k, v);
      store(octet_sums + k / 8, ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])));
    }
    const int length = layout.method == Method::kRow24 ? layout.lane_codes : layout.span;
    for (int64_t merged = 8; merged < length; merged *= 2) {
      for (int64_t j = 0; j < padded_ / merged / 2; ++j)
        octet_sums[j] = octet_sums[2 * j] + octet_sums[2 * j + 1];
    }
    const int shift = __builtin_ctz(layout.span / length);
    const float* span_steps = steps(slot);
    float* target = sums(slot);
    for (int64_t j = 0; j < padded_ / length; ++j) target[j] = octet_sums[j] * span_steps[j >> shift];
    std::fill(target + padded_ / length, target + sums_stride_, 0.0f);
  }

  static QL_INLINE U32 to_bits(F32 whole_numbers) { return U32(__builtin_convertvector(whole_numbers, I32)); }
  static QL_INLINE U32 to_pair(F32 low, F32 high) { return (to_bits(low) & 0xFFFF) | to_bits(high) << 16; }

  // For each octet, its four pairs one after the other.
  void write_tile_pairs(const float* row, int64_t slot) const {
    for (int64_t k = 0; k < padded_; k += 8) {
      char* target = values(slot, k / kPanelDepth) + k % kPanelDepth * 2;
      typedef float Floats __attribute__((vector_size(16)));
      typedef int32_t Ints __attribute__((vector_size(16)));
      typedef uint32_t Words __attribute__((vector_size(16)));
      const Words low = Words(__builtin_convertvector(load<Floats>(row + k), Ints));
      const Words high = Words(__builtin_convertvector(load<Floats>(row + k + 4), Ints));
      store(target, (low & 0xFFFF) | high << 16);
    }
  }

  // For each vector of octets, the vectors that meet its levels.
  void write_octets(const float* row, int64_t slot, bool as_floats) const {
    for (int64_t k = 0; k < padded_; k += 8 * kLanes) {
      F32 v[8];
      load_lanes(row + k, v);
      char* target = values(slot) + k * value_bytes_;
      for (int i = 0; i < (as_floats ? 8 : 4); ++i) {
        store(target + i * kVectorBytes, as_floats ? U32(v[i]) : to_pair(v[i], v[i + 4]));
      }
    }
  }

  // For each vector of codes, [plane][field] vectors of signed bytes, with x = sum of 256^plane * byte.
  template <int kBits, int kFields>
  void write_byte_planes(const float* row, int64_t slot) const {
    const int planes = value_bytes_ == 2 ? 2 : 3;
    char* target = values(slot);
    for (int64_t k = 0; k < padded_; k += 4 * kFields * kLanes) {
      F32 v[4 * kFields];
      load_lanes(row + k, v);
      U32 digits[4 * kFields];
      QL_UNROLL for (int i = 0; i < 4 * kFields; ++i) digits[i] = (to_bits(v[i]) + 0x808080) ^ 0x808080;
      for (int plane = 0; plane < planes; ++plane) {
        QL_UNROLL for (int field = 0; field < kFields; ++field) {
          U32 bytes{};
          QL_UNROLL for (int b = 0; b < 4; ++b) {
            bytes |= (digits[code_in_byte(kBits, kFields, b, field)] >> 8 * plane & 0xFF) << 8 * b;
          }
          store(target, bytes);
          target += kVectorBytes;
        }
      }
    }
  }

  Buffer<float> storage_;
  char* values_ = nullptr;
  float *steps_ = nullptr, *sums_ = nullptr;
  int64_t padded_ = 0, spans_ = 0, sums_stride_ = 0, block_stride_ = 0, slot_stride_ = 0;
  int value_bytes_ = 0;
};
