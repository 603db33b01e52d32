// The order in which the row kernel reads a task's rows.
//
// One stream of addresses leaves a core far short of its bandwidth, so the rows are read as kStreams separate
// runs, a turn of one row from each at a time.

constexpr int64_t kPrefetchBytes = 2048;

// Asks for the start of each stream, where no earlier task has.
QL_INLINE void prefetch_streams(const Weight& w, int64_t row, int rows) {
  if (w.offsets == Offsets::kCoded) return;  // its streams start elsewhere, and arithmetic is its limit
  const int64_t turns = ceil_div(rows, kStreams), row_bytes = w.row_bytes();
  const int64_t turns_ahead = std::min(turns, ceil_div(kPrefetchBytes, row_bytes));
  for (int s = 0; s < kStreams; ++s) Statistics::prefetch_row(w, row + s * turns, 0, turns_ahead * w.groups);
  for (int64_t at = 0; at < std::min(kPrefetchBytes, turns * row_bytes); at += kCacheLine) {
    QL_UNROLL for (int s = 0; s < kStreams; ++s) prefetch(w.qweight, (row + s * turns) * row_bytes + at);
  }
}

// One row of each stream.
struct Turn {
  const char* codes[kStreams];
  RowStatistics statistics[kStreams];
};

// Finds rows wherever they are, also at the end of the weight.
class TurnFinder {
 public:
  Statistics statistics;

  // Rows are read in whole vectors, `bytes_read` in all. What lies past one meets zeros in x, but must be
  // ours to read.
  __attribute__((noinline)) Turn find(const Weight& w, int64_t first, int64_t stream_rows, int64_t last,
                                      int64_t bytes_read) {
    const int64_t row_bytes = w.row_bytes();
    Turn turn;
    for (int s = 0; s < kStreams; ++s) {
      const int64_t row = std::min(first + s * stream_rows, last);
      turn.codes[s] = w.qweight + row * row_bytes;
      if (bytes_read > (w.out_features - row) * row_bytes) {
        turn.codes[s] = padded_copy(turn.codes[s], row_bytes, last_rows_[s]);
      }
      turn.statistics[s] = statistics.find(row, s);
    }
    return turn;
  }

 private:
  Buffer<char> last_rows_[kStreams];
};

class Streams {
 public:
  Turn turn;

  QL_INLINE Streams(TurnFinder& finder, const Weight& w, int64_t row, int rows, int64_t bytes_read)
      : finder_(finder),
        w_(w),
        row_(row),
        rows_(rows),
        bytes_read_(bytes_read),
        row_bytes_(w.row_bytes()),
        scale_bytes_(Statistics::scale_bytes(w)),
        zero_bytes_(Statistics::zero_bytes(w)),
        scale_row_(w.groups * scale_bytes_),
        zero_row_(w.groups * zero_bytes_),
        turns_(ceil_div(rows, kStreams)),
        turns_ahead_(ceil_div(kPrefetchBytes, row_bytes_)),
        // Neighbouring rows share the coefficients of coded statistics, so those are taken side by side.
        is_coded_(w.offsets == Offsets::kCoded),
        turn_rows_(is_coded_ ? kStreams : 1),
        stream_rows_(is_coded_ ? 1 : turns_) {}

  // Moves to the next turn, or at first to the first. Returns false after the last.
  QL_INLINE bool advance() {
    if (++index_ == turns_) return false;
    if (following_-- > 0) {
      QL_UNROLL for (int s = 0; s < kStreams; ++s) {
        turn.codes[s] += turn_rows_ * row_bytes_;
        turn.statistics[s].scales += turn_rows_ * scale_row_;
        turn.statistics[s].zeros += zero_row_;
      }
    } else {
      const int64_t first = row_ + output(0);
      turn = finder_.find(w_, first, stream_rows_, row_ + rows_ - 1, bytes_read_);
      // What is read past the task's last row then lies in the rows after it, which have 12 bytes or more.
      constexpr int kRowsOverread = kVectorBytes / 8;
      const bool is_inside =
          rows_ % kStreams == 0 && finder_.statistics.is_in_place(row_ + rows_ + kRowsOverread);
      following_ = !is_inside  ? 0
                   : is_coded_ ? (w_.shared_rows - first % w_.shared_rows) / kStreams - 1
                               : turns_;
    }
    // Near its end, a stream prefetches its counterpart in the next task.
    const bool is_near_end = index_ + turns_ahead_ >= turns_;
    const int64_t rows_ahead = turns_ahead_ * turn_rows_ + (is_near_end ? rows_ - turns_ * turn_rows_ : 0);
    codes_ahead_ = is_coded_ || is_near_end ? rows_ahead * row_bytes_ : kPrefetchBytes;
    scales_ahead_ = rows_ahead * scale_row_, zeros_ahead_ = rows_ahead * zero_row_;
    return true;
  }

  // The stream's row within the task. In the last turns it may lie past the task's end.
  QL_INLINE int64_t output(int stream) const { return index_ * turn_rows_ + stream * stream_rows_; }

  QL_INLINE void prefetch_codes(int stream, int64_t at) const {
    prefetch(turn.codes[stream], codes_ahead_ + at);
  }

  QL_INLINE void prefetch_statistics(int64_t span) const {
    QL_UNROLL for (int s = 0; s < kStreams; ++s) {
      prefetch(turn.statistics[s].scales, scales_ahead_ + span * scale_bytes_);
      if (zero_bytes_) prefetch(turn.statistics[s].zeros, zeros_ahead_ + span * zero_bytes_);
    }
  }

 private:
  TurnFinder& finder_;
  const Weight& w_;
  const int64_t row_, rows_, bytes_read_, row_bytes_, scale_bytes_, zero_bytes_, scale_row_, zero_row_,
      turns_, turns_ahead_;
  const bool is_coded_;
  const int64_t turn_rows_, stream_rows_;
  int64_t index_ = -1;
  int64_t following_ = 0;  // turns whose rows directly follow those of the turn before
  int64_t codes_ahead_ = 0, scales_ahead_ = 0, zeros_ahead_ = 0;
};
