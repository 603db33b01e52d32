// A few weight rows, decoded into the first-level cache with one row in each lane.

constexpr int kPanelVectors = 2;
constexpr int kPanelRows = kPanelVectors * kLanes;
constexpr int kPanelSpans = kPanelDepth / 8;

struct Panel {
  // Finished float weights [k][row], or int16 pairs of level minus zero point [pair][row].
  U32 values[kPanelDepth][kPanelVectors];
  F32 scale[kPanelSpans][kPanelVectors];
  F32 shift[kPanelSpans][kPanelVectors];
  U32 cross[kPanelSpans][kPanelVectors];  // see tile_kernel.h
};

// Bytes that will be read soon. They may lie past the end of the weight.
struct Upcoming {
  uintptr_t address = 0;
  int64_t bytes = 0;
};

class PanelDecoder {
 public:
  // The calls to `decode` that follow go through these rows from left to right, and end at position `end`.
  void start(const Decoder& decoder, int64_t row, int rows, int64_t end) {
    decoder_ = &decoder;
    row_ = row, rows_ = rows;
    end_span_ = ceil_div(end, decoder.span);
    window_first_ = window_size_ = 0;
  }

  // Stored positions k .. k + depth.
  template <bool kPairs>
  void decode(int64_t k, int depth, Panel& panel) {
    const int shift = __builtin_ctz(decoder_->span);
    transpose_statistics(k >> shift, (depth + decoder_->span - 1) >> shift, panel);
    decoder_->with_levels<kPairs>([&](const auto& levels) { decode_codes<kPairs>(levels, k, depth, panel); });
  }

  // For the panel at `k`: asks for its share of the statistics of the rows that come `rows_ahead` after
  // these, and returns its share of their codes.
  QL_INLINE Upcoming look_ahead(int64_t k, int depth, int rows_ahead) const {
    const Weight& w = decoder_->weight;
    const int shift = __builtin_ctz(decoder_->span);
    const int64_t first = std::min(k >> shift, w.groups), end = std::min((k + depth) >> shift, w.groups);
    Statistics::prefetch_row(w, row_ + rows_ahead, first * kPanelRows, (end - first) * kPanelRows);
    return {reinterpret_cast<uintptr_t>(w.qweight) + (row_ + rows_ahead) * w.row_bytes() +
                k * w.bits / 8 * kPanelRows,
            depth * w.bits / 8 * kPanelRows};
  }

 private:
  // Statistics are converted a window at a time, since a panel alone may hold just two spans of each row.
  static constexpr int64_t kWindowSpans = kPanelSpans;

  struct Window {
    float scale[kWindowSpans + kLanes], shift[kWindowSpans + kLanes];
  };

  __attribute__((noinline)) void read_window() {
    statistics_.select(decoder_->weight, decoder_->span, window_first_, window_size_);
    const StatisticsForm form = statistics_.form();
    for (int r = 0; r < kPanelRows; ++r) {
      const RowStatistics row = statistics_.find(row_ + std::min(r, rows_ - 1));
      for (int64_t j = 0; j < window_size_; j += kLanes) {
        const SpanVector stored = form.read(row, j);
        store(window_[r].scale + j, stored.scale);
        store(window_[r].shift + j, stored.shift);
      }
    }
  }

  void transpose_statistics(int64_t first, int64_t count, Panel& panel) {
    if (first + count > window_first_ + window_size_) {
      window_first_ = first;
      window_size_ = std::min(kWindowSpans, end_span_ - first);
      read_window();
    }
    for (int64_t j = 0; j < count; j += 4) {
      QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        U32 scale[4], shift[4];
        load_transposed<16>(
            StridedRows{&window_[v * kLanes].scale[first - window_first_ + j], sizeof(Window)}, scale);
        load_transposed<16>(
            StridedRows{&window_[v * kLanes].shift[first - window_first_ + j], sizeof(Window)}, shift);
        QL_UNROLL for (int i = 0; i < 4; ++i) {
          panel.scale[j + i][v] = F32(scale[i]);
          panel.shift[j + i][v] = F32(shift[i]);
        }
      }
    }
  }

  template <bool kPairs, class Levels>
  __attribute__((noinline)) void decode_codes(const Levels levels, int64_t k, int depth, Panel& panel) {
    constexpr int kBits = Levels::kBits, kBytes = kUnitBytes<kBits>, kOctets = kBytes / kBits;
    const Weight& w = decoder_->weight;
    const bool float_offsets = w.has_float_offsets();
    const int octet_shift = __builtin_ctz(decoder_->span / 8);
    const float unit = decoder_->integer_table.unit;

    // Rows of a weight often fall into the same cache set, so each line is read just once. Rows past the last
    // one repeat it.
    alignas(kCacheLine) char codes[kPanelRows][kPanelDepth * kBits / 8];
    const int64_t row_bytes = w.row_bytes();
    const char* source = w.qweight + row_ * row_bytes + k * kBits / 8;
    for (int r = 0, rows = rows_; r < kPanelRows; source += ++r < rows ? row_bytes : 0) {
      if (depth == kPanelDepth) {
        copy_vectors<sizeof codes[r]>(codes[r], source);
      } else {
        for (int at = 0; at < depth * kBits / 8; at += kBytes)
          std::memcpy(codes[r] + at, source + at, kBytes);
      }
    }

    // What the inner loop subtracts from each level, in the form in which it does so.
    U32 zeros[kPanelSpans][kPanelVectors];
    for (int j = 0; j <= (depth / 8 - 1) >> octet_shift; ++j) {
      QL_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const F32 zero = float_offsets ? F32{} : panel.shift[j][v];
        const U32 whole = U32(round_to_int(zero));
        zeros[j][v] = kPairs ? whole | whole << 16 : U32(zero);
        if (kPairs && Levels::kIsTable) panel.scale[j][v] *= unit;
        if (!kPairs && !float_offsets) panel.shift[j][v] = F32{};
      }
    }

    const int64_t units = depth / (8 * kOctets);
    for (int64_t v = 0; v < kPanelVectors; ++v) {
      for (int64_t unit_index = 0; unit_index < units; ++unit_index) {
        U32 words[4];
        load_transposed<kBytes>(StridedRows{codes[v * kLanes] + unit_index * kBytes, sizeof codes[0]}, words);
        QL_UNROLL for (int o = 0; o < kOctets; ++o) {
          const int64_t octet = unit_index * kOctets + o, j = octet >> octet_shift;
          const U32 zero = zeros[j][v];
          if constexpr (kPairs) {
            U32 pairs[4];
            levels.decode(octet_of_unit<kBits>(words, o), pairs);
            QL_UNROLL for (int i = 0; i < 4; ++i) {
              panel.values[4 * octet + i][v] = Levels::kIsTable ? pairs[i] : U32(I16(pairs[i]) - I16(zero));
            }
          } else {
            const F32 scale = panel.scale[j][v], offset = panel.shift[j][v];
            F32 floats[8];
            levels.decode(octet_of_unit<kBits>(words, o), floats);
            QL_UNROLL for (int i = 0; i < 8; ++i) {
              panel.values[8 * octet + i][v] =
                  U32(Levels::kIsTable ? floats[i] * scale : (floats[i] - F32(zero)) * scale - offset);
            }
          }
        }
      }
    }
  }

  const Decoder* decoder_ = nullptr;
  int64_t row_ = 0, end_span_ = 0, window_first_ = 0, window_size_ = 0;
  int rows_ = 0;
  Window window_[kPanelRows];
  Statistics statistics_;
};

// Turns a float panel back into rows: `put(row, k, values)` takes kLanes consecutive weights of one row.
template <class Put>
QL_INLINE void for_each_panel_row(const Panel& panel, int depth, Put put) {
  for (int r = 0; r < kPanelRows; r += 4) {
    for (int k = 0; k < depth; k += kLanes) {
      U32 rows[4];
      const char* corner = reinterpret_cast<const char*>(panel.values[k]) + r * sizeof(float);
      load_transposed<16>(StridedRows{corner, sizeof panel.values[0]}, rows);
      QL_UNROLL for (int i = 0; i < 4; ++i) put(r + i, k, rows[i]);
    }
  }
}
