// y = x W^T + bias + hidden B^T on tensor cores, for up to four weights at once, from 1 to about 128 tokens.
//
// A warp owns 32 outputs, kTiles tiles of 8 tokens, and one slice of K in each stage. The shape of the block
// is a run-time choice: threadIdx.y lays warps along K and threadIdx.z along the outputs.
//
//   decode: 1 x 8 warps                         small batch: 4 x 2 warps
//           <------- one stage of K ------->            <- stage ->
//   32 rows | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 |   32 rows | 0  | 1  |    Warps above one another share their
//                                               32 rows | 2  | 3  |    piece of x. blockIdx.z splits K
//   Even 4096 outputs fill a large GPU, with    32 rows | 4  | 5  |    further, and `finish` adds the splits.
//   no sums between blocks.                     32 rows | 6  | 7  |
//
// Codes and x stream through a ring of asynchronous copies. Statistics do not: their rows have any length and
// alignment, so each warp converts those of several stages, an epoch, into a slab of its own. Bias and LoRA
// are the accumulators' first values, and cost little because the ring is filling meanwhile. All sums have a
// fixed order, and no block waits for another.
#include "decode.cuh"
#include "epilogue.cuh"

namespace ql::cuda {

// kFold: codes that the tensor cores sum before a float32 scale applies; it divides the group size.
// kSlice: codes of a row that a warp takes from each stage.
template <Type kType, int kBits, bool kTable, Operand kOperand, int kFold, int kSlice, int kTiles>
class MatmulWarp {
  using D = Decode<kType, kBits, kTable, kOperand>;
  static_assert(kFold % D::kUnitCodes == 0 && kSlice % kFold == 0 && (kSlice == 128 || kSlice == 256));

  // Sizes in shared memory, which plan.py adds up. Each padding keeps the lanes of one access on distinct
  // banks.
  static constexpr int kUnits = kSlice / D::kUnitCodes;
  static constexpr int kRowBytes = 16 * kUnits;
  static constexpr int kPieceBytes = (kWarpRows + 1) * kRowBytes;
  static constexpr int kTokenBytes = 2 * kSlice + (kBits == 4 ? 64 : 16);
  static constexpr int kSpanBytes = 128 * D::kPlanes + 32;
  static constexpr int kSumBytes = 4 * (kWarpRows + 4);

  static constexpr int kByteCodes = 8 / kBits;
  static constexpr int kCopyRows = 32 / kUnits;  // rows that the warps along K copy with one instruction
  // Overlapping two folds hides latency, where the registers allow it.
  static constexpr int kFoldsAtOnce =
      kOperand == kScaled || kTiles == 8 || (kTiles == 2 && !kTable) ? 1 : kSlice / kFold;
  static constexpr int kKeptTokens = kTiles == 1 ? 2 : 1;  // tokens whose addresses a copying thread keeps
  static constexpr bool kHasUnit = kOperand == kScaled && kType == kFloat16;

  const Matmul& call;
  const int zero;  // see `afresh`
  const Schedule& schedule = call.schedule;
  const int lane = threadIdx.x + zero, r = lane / 4, t = lane % 4;
  const int k_warp = threadIdx.y + zero, k_warps = blockDim.y;
  const int row_warp = threadIdx.z + zero, row_warps = blockDim.z;
  const int block = blockIdx.y + zero;
  const int side = row_warp & schedule.paired;
  const Segment& segment = call.segments[segment_index()];
  const Packed& weight = segment.weight;

  const int first_row = kWarpRows * ((block - segment.first_block) * (row_warps >> schedule.paired) +
                                     (row_warp >> schedule.paired));
  // Tokens are the fastest index, so the blocks that read the same codes run together and share them in L2.
  const int first_token = 8 * kTiles * blockIdx.x + zero;
  const int tokens = min(8 * kTiles, call.tokens - first_token);
  const int stage_codes = k_warps * kSlice;
  const int block_start = (blockIdx.z + zero) * schedule.split_stages * stage_codes;
  const int block_end = min(block_start + schedule.split_stages * stage_codes, call.width);
  const int warp_start = block_start + k_warp * kSlice;
  const int span_shift = D::kSumsX ? (kFold == 128 ? 7 : 6) : schedule.span_shift;
  const int slice_spans = kSlice >> span_shift;

  // The row warps that read one piece of x also share the work of bringing it in.
  const int plane_shift = schedule.x_planes - 1;
  const int x_sharers = row_warps >> plane_shift, x_sharer = row_warp >> plane_shift;
  const u16* const x = segment.x + i64(first_token) * segment.x_width;

  const u32 base = shared_base();
  const int warp = row_warp * k_warps + k_warp;
  const u32 table = base + side * D::kTableBytes;
  const u32 codes_stage_bytes = row_warps * k_warps * kPieceBytes;
  const u32 x_stage_bytes = schedule.x_planes * k_warps * tokens * kTokenBytes;
  const u32 x_piece =
      base + schedule.x_at + ((row_warp & plane_shift) * k_warps + k_warp) * tokens * kTokenBytes;
  const u32 slab =
      base + schedule.statistics_at + warp * schedule.epoch_stages * slice_spans * kSpanBytes + 16 * r;

  // A lane's outputs, in the tensor cores' order.
  struct Sums {
    float fragments[kTiles][2][4] = {};

    // Output r + 8j of token 8 * tile + 2t + e.
    QL_DEVICE float& at(int tile, int j, int e) { return fragments[tile][j / 2][2 * (j % 2) + e]; }
  };

  // A place in the ring, as offsets from its first.
  struct Slot {
    u32 codes, x;
  };

  // What the main loop reads, as of the ring's first slot.
  struct Sources {
    u32 codes, x[kTiles];
    u32 summers[2][4];
  };

  QL_DEVICE int segment_index() const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMostSegments; ++i) {
      if (i < call.segment_count && block >= call.segments[i].first_block) index = i;
    }
    return schedule.paired ? side : index;
  }

  // Rows past the end repeat the last, so that nothing needs a guard until the store.
  QL_DEVICE int row_of(int j) const { return min(first_row + r + 8 * j, weight.outputs - 1); }

  QL_DEVICE const char* codes_of(int row) const {
    return weight.codes + i64(min(row, weight.outputs - 1)) * (weight.width / 8 * kBits);
  }

  // The compiler would rather work constants and addresses out again at every use than keep them in
  // registers. It sees through neither a shuffle nor this test, which never holds; `copy` keeps equal values
  // apart.
  QL_DEVICE u32 pinned(u32 value, int copy = 0) const {
    return __float_as_uint(shuffle(__uint_as_float(lane == k_warps + 32 + copy ? 0 : value), lane));
  }

  // The opposite: this warp again, through a zero that the compiler cannot know. A phase that runs on it
  // works its indices out afresh, instead of keeping them in the registers that the main loop needs.
  QL_DEVICE MatmulWarp afresh(int position) const { return MatmulWarp(call, position >> 31); }

  // Swaps the 16-byte units of a row, so that eight rows of one unit cover all banks. Rows are aligned to
  // their size, so `address ^ 16 * unit` leads from a row's first unit to any other.
  static QL_DEVICE u32 unit_offset(int row, int unit) {
    return row * kRowBytes + 16 * (unit ^ (row * kRowBytes / 128 % kUnits));
  }

  // One thread's share of each stage's copies. Codes past a row's end stay stale: they meet zeros in x.
  struct Copies {
    const char *rows[kUnits], *x[kKeptTokens];  // where they would start in a stage at position 0
    u32 codes_target, x_targets[kKeptTokens];
    int codes_end, x_ends[kKeptTokens];  // the position from which a stage copies nothing
    int x_zeros;                         // and from which it writes zeros
    int position;                        // of the next stage; all of these count bytes along a row of codes
  };

  QL_DEVICE Copies plan_copies() const {
    Copies c;
    // Neighbouring threads copy neighbouring units of a row, whichever warp will read them.
    const int row_units = k_warps * kUnits, thread = 32 * k_warp + lane;
    const int unit = thread & (row_units - 1), row = u32(thread) / u32(row_units);
#pragma unroll
    for (int i = 0; i < kUnits; ++i) c.rows[i] = codes_of(first_row + row + i * kCopyRows) + 16 * unit;
    c.codes_target = pinned(base + schedule.codes_at + (row_warp * k_warps + unit / kUnits) * kPieceBytes +
                            unit_offset(row, unit % kUnits));
    c.codes_end = pinned(min(block_end, weight.width) / kByteCodes - 16 * unit);

    // One instruction takes a line of 128 bytes from each of four tokens. Nothing is copied past the block's
    // end, so no copy is in flight once the last stage has been read.
    const int offset = 8 * (lane % 8);
#pragma unroll
    for (int i = 0; i < kKeptTokens; ++i) {
      const int token = first_copied_token() + 4 * x_sharers * i;
      c.x[i] = reinterpret_cast<const char*>(x + i64(token) * segment.x_width + k_warp * kSlice + offset);
      c.x_targets[i] = pinned(x_piece + token * kTokenBytes + 2 * offset);
      c.x_ends[i] = pinned(token < tokens && !schedule.gathers ? block_end / kByteCodes : 0);
    }
    c.x_zeros = pinned((segment.x_width - k_warp * kSlice - offset) / kByteCodes);
    c.position = pinned(block_start / kByteCodes);
    return c;
  }

  QL_DEVICE int first_copied_token() const { return 4 * x_sharer + lane / 8; }

  QL_DEVICE void copy_stage(Copies& c, Slot slot) const {
    if (c.position < c.codes_end) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        copy_async(c.codes_target + slot.codes + i * kCopyRows * kRowBytes, c.rows[i] + u32(c.position));
      }
    }
    const int present = c.x_zeros - c.position;
    auto copy_tokens = [&](u32 target, const char* source) {
#pragma unroll
      for (int k = 0; k < kSlice; k += 64) {
        copy_async_or_zero(target + 2 * k, source + 2 * k, k / kByteCodes < present);
      }
    };
#pragma unroll
    for (int i = 0; i < kKeptTokens; ++i) {
      if (c.position < c.x_ends[i]) {
        copy_tokens(c.x_targets[i] + slot.x, c.x[i] + i64(u32(c.position)) * 2 * kByteCodes);
      }
    }
    if (kTiles > 1 && c.position < c.x_ends[0]) {
      const char* source = c.x[0] + i64(u32(c.position)) * 2 * kByteCodes;
#pragma unroll 1
      for (int i = 4 * x_sharers; first_copied_token() + i < tokens; i += 4 * x_sharers) {
        copy_tokens(c.x_targets[0] + slot.x + i * kTokenBytes, source + 2 * i64(i) * segment.x_width);
      }
    }
    // The wait takes only a constant, which suits four stages. An empty commit makes it suit three.
    commit_copies();
    if (schedule.stages == 3) commit_copies();
    c.position += k_warps * kRowBytes;
  }

  // The warps along K fetch their 32 outputs' part of a row-major tensor, in which `shared` outputs share a
  // row.
  QL_DEVICE void prefetch_rows(const char* data, int row_bytes, u32 shared = 1) const {
    const i64 end = i64((min(first_row + kWarpRows, weight.outputs) + shared - 1) / shared) * row_bytes;
#pragma unroll 1
    for (i64 at = i64(first_row / shared) * row_bytes + 64 * (32 * k_warp + lane); at < end;
         at += 64 * 32 * k_warps) {
      prefetch_to_l2(data + at);
    }
  }

  // L2 is coherent, so this is safe even while an earlier kernel is still writing these tensors.
  QL_DEVICE void prefetch() const {
    const int scale_size = size_of(weight.scale_type);
    prefetch_rows(weight.scales, weight.groups * (weight.offsets == kCoded ? 1 : scale_size));
    if (weight.offsets == kZeroPoint || weight.offsets == kFloatOffset) {
      prefetch_rows(weight.zeros, weight.groups * (weight.offsets == kZeroPoint ? 1 : scale_size));
    }
    if (weight.offsets == kCoded)
      prefetch_rows(weight.zeros, 4 * weight.groups * scale_size, weight.shared_rows);
    if (segment.bias.data) prefetch_rows(segment.bias.data, size_of(segment.bias.type));
    if (segment.rank) prefetch_rows(segment.lora_b.data, segment.rank * size_of(segment.lora_b.type));
    if (weight.columns) {
#pragma unroll 1
      for (int at = block_start + 16 * (32 * k_warp + lane); at < min(block_end, weight.width);
           at += 512 * k_warps) {
        prefetch_to_l2(weight.columns + at);
      }
    }
    if (call.overlaps) {
      const char* row = codes_of(first_row + lane);
      const int end = min(min(block_end, weight.width), block_start + 8 * stage_codes) / kByteCodes;
#pragma unroll 1
      for (int at = block_start / kByteCodes + 64 * k_warp; at < end; at += 64 * k_warps)
        prefetch_to_l2(row + at);
    }
  }

  // Each lane reads its own copy of an entry, so look-ups never conflict.
  QL_DEVICE void build_table() const {
    const float level = weight.table[lane % 16] * segment.table_gain;
    const int builders = k_warps * (row_warps >> schedule.paired);
#pragma unroll 2
    for (int first = 4 * ((row_warp >> schedule.paired) * k_warps + k_warp); first < 256;
         first += 4 * builders) {
      const int byte = first + lane / 8;
      const u32 pair = round_pair<kType>(shuffle(level, byte % 16), shuffle(level, byte / 16));
      store_shared(table + 128 * first + 16 * lane, {pair, pair, pair, pair});
    }
  }

  // The statistics of this warp's span number `span`, counted from `start`.
  QL_DEVICE void load_span(Statistics (&statistics)[4], int start, int span) const {
    const int offset = span << span_shift;
    const int position = start + offset / kSlice * stage_codes + offset % kSlice;
    load_statistics(statistics, weight, {row_of(0), row_of(1), row_of(2), row_of(3)}, position);
  }

  // Weights may lie outside float16 even where their scales do not, so they are counted in a power of two
  // that brings each row's largest statistic to about 256. Returns the four rows' exponents, a byte each.
  QL_DEVICE u32 choose_units(int stages) const {
    float peaks[4] = {1e-30f, 1e-30f, 1e-30f, 1e-30f};
#pragma unroll 1
    for (int span = t; span < stages * slice_spans; span += 4) {
      Statistics s[4];
      load_span(s, warp_start, span);
#pragma unroll
      for (int j = 0; j < 4; ++j) peaks[j] = fmaxf(peaks[j], fmaxf(fabsf(s[j].scale), fabsf(s[j].offset)));
    }
    u32 exponents = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      peaks[j] = fmaxf(peaks[j], shuffle(peaks[j], lane ^ 1));
      peaks[j] = fmaxf(peaks[j], shuffle(peaks[j], lane ^ 2));
      exponents |= ((__float_as_uint(peaks[j]) >> 23) - 8) << 8 * j;
    }
    return exponents;
  }

  QL_DEVICE float unit_of(u32 units, int j) const {
    return kHasUnit ? __uint_as_float(((units + zero) >> 8 * j & 255) << 23) : 1;
  }

  // The warps along K, in every split, take LoRA's ranks in turn. The first also takes the bias.
  QL_DEVICE void add_bias_and_lora(Sums& totals) const {
    const int turn = blockIdx.z * k_warps + k_warp;
    float column[4];
    if (segment.bias.data && turn == 0) {
      load_floats(column, segment.bias.data, segment.bias.type, {row_of(0), row_of(1), row_of(2), row_of(3)});
#pragma unroll
      for (int i = 0; i < 8 * kTiles; ++i) totals.at(i / 8, i / 2 % 4, i % 2) += column[i / 2 % 4];
    }
    const i64 rank = segment.rank;
#pragma unroll 1
    for (int q = turn; q < rank; q += gridDim.z * k_warps) {
      float hidden[2 * kTiles];
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        hidden[i] = segment.hidden[(first_token + min(8 * (i / 2) + 2 * t + i % 2, tokens - 1)) * rank + q];
      }
      load_floats(column, segment.lora_b.data, segment.lora_b.type,
                  {row_of(0) * rank + q, row_of(1) * rank + q, row_of(2) * rank + q, row_of(3) * rank + q});
#pragma unroll
      for (int i = 0; i < 8 * kTiles; ++i) {
        totals.at(i / 8, i / 2 % 4, i % 2) += column[i / 2 % 4] * hidden[2 * (i / 8) + i % 2];
      }
    }
  }

  QL_DEVICE void apply_units(Sums& totals, u32 units) const {
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) totals.at(i / 8, i / 2 % 4, i % 2) *= unit_of(units, i / 2 % 4);
  }

  // Also notes the largest sum of four rows' squared scales that this lane has met, for `doubtful_tokens`.
  QL_DEVICE void fill_slab(int done, int stages, u32 units) const {
    const int start = warp_start + done * stage_codes;
    float peak = D::kSumsX && done ? read_note(scales_note()) : 0;
#pragma unroll 1
    for (int span = t; span < stages * slice_spans; span += 4) {
      Statistics statistics[4];
      load_span(statistics, start, span);
      u32 first[4], second[4];
      float squares = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float factor = __fdividef(1, unit_of(units, j) * (kTable ? segment.table_gain : 1));
        D::encode(first[j], second[j], statistics[j], factor, !kTable && weight.offsets >= kFloatOffset);
        squares = fmaf(statistics[j].scale, statistics[j].scale, squares);
      }
      peak = fmaxf(peak, squares);
      store_shared(slab + span * kSpanBytes, first);
      if (D::kPlanes == 2) store_shared(slab + span * kSpanBytes + 128, second);
    }
    if constexpr (D::kSumsX) store_shared(scales_note(), __float_as_uint(peak));
  }

  // For act-order, and for rows of x that 16-byte copies cannot take. Many loads are in flight at once.
  QL_DEVICE void gather_x(int done, int stages) const {
    const int start = warp_start + done * stage_codes;
    constexpr int kLoads = kTiles == 1 ? 16 : 8, kPerStage = kSlice / 32;
#pragma unroll 1
    for (int first = 0; first < stages; first += kLoads / kPerStage) {
      int columns[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        columns[i] = start + (first + i / kPerStage) * stage_codes + 32 * (i % kPerStage) + lane;
      }
      find_columns(columns, weight.columns, weight.width, segment.x_width);
#pragma unroll 1
      for (int token = x_sharer; token < tokens; token += x_sharers) {
        const u16* row = x + i64(token) * segment.x_width;
        u16 values[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) values[i] = columns[i] < 0 ? 0 : row[columns[i]];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const int stage = first + i / kPerStage;
          const u32 offset = stage * x_stage_bytes + token * kTokenBytes + 2 * (32 * (i % kPerStage) + lane);
          if (stage < stages) store_shared(x_piece + offset, values[i]);
        }
      }
    }
  }

  // What the operands of one unit need from the slab. `code` is the unit's first, within the slice.
  QL_DEVICE void read_rows(typename D::Row (&rows)[4], u32 spans, int code) const {
    if constexpr (kOperand == kCentered) {
      u32 zeros[4];
      load_shared(zeros, spans + (code / kFold * kFold >> span_shift) * kSpanBytes + 128);
#pragma unroll
      for (int j = 0; j < 4; ++j) rows[j].zeros = zeros[j];
    } else if constexpr (kOperand == kScaled) {
      constexpr int kLast = kBits == 2;  // a 2-bit word's high half may belong to the next group
      u32 scales[2][4], zeros[2][4] = {};
#pragma unroll
      for (int half = 0; half <= kLast; ++half) {
        const u32 span =
            spans + ((code >> span_shift) + ((2 * D::kPairs * t + 8 * half) >> span_shift)) * kSpanBytes;
        load_shared(scales[half], span);
        if (!kTable) load_shared(zeros[half], span + 128);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if constexpr (kLast) {
          rows[j] = {join_halves<0>(scales[0][j], scales[1][j]), join_halves<1>(scales[0][j], scales[1][j]),
                     join_halves<0>(zeros[0][j], zeros[1][j]), join_halves<1>(zeros[0][j], zeros[1][j])};
        } else {
          rows[j] = {repeat_half<0>(scales[0][j]), repeat_half<1>(scales[0][j]),
                     D::kSplitScale ? repeat_half<0>(zeros[0][j]) : zeros[0][j], repeat_half<1>(zeros[0][j])};
        }
      }
    }
  }

  QL_DEVICE Sources plan_sources() const {
    Sources s = {pinned(base + schedule.codes_at + warp * kPieceBytes + unit_offset(lane, 0))};
    // Columns past the last token repeat it, so shared memory holds only the tokens that exist.
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      s.x[tile] = pinned(x_piece + min(8 * tile + r, tokens - 1) * kTokenBytes + 4 * D::kPairs * t);
    }
    // A tile with ones in its upper rows and the operands' origins in its lower gives both sums of x
    // that the raw form must take off.
#pragma unroll
    for (int i = 0; i < D::kSumsX * D::kPairs; ++i) {
      const u32 value =
          i % 2 && !D::kOnePower ? D::origin_of(D::pair_at(6 * (i / 4) + i / 2 % 2), lane) : D::kOnes;
      s.summers[i / 4][i % 4] = pinned(value, i);
    }
    return s;
  }

  // Adds 16 bytes of each row times their activations to `products`.
  QL_DEVICE void multiply_unit(Sums& products, float (&x_sums)[kTiles][4], const Sources& sources, Slot slot,
                               const typename D::Row (&rows)[4], int unit) const {
    u32 words[4], a[D::kPairs / 2][2][4];
    load_matrices(words, (sources.codes + slot.codes) ^ 16 * unit);
#pragma unroll
    for (int i = 0; i < D::kPairs; ++i) {
      const u32 origin = sources.summers[i / 6][1 + 2 * (i % 2)];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        a[i / 2][j / 2][2 * (i % 2) + j % 2] =
            D::weights(words[j], D::pair_at(i), rows[j], origin, table + 4 * lane);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const u32 source = sources.x[tile] + slot.x;
      u32 natural[D::kPairs / 4][4];
#pragma unroll
      for (int i = 0; i < D::kPairs / 4; ++i)
        load_shared(natural[i], source + 2 * D::kUnitCodes * unit + 16 * i);
#pragma unroll
      for (int step = 0; step < D::kPairs / 2; ++step) {
        const u32 b[2] = {D::activations(natural, D::pair_at(2 * step)),
                          D::activations(natural, D::pair_at(2 * step + 1))};
        mma<kType>(products.fragments[tile][0], a[step][0], b);
        mma<kType>(products.fragments[tile][1], a[step][1], b);
        if constexpr (D::kSumsX) mma<kType>(x_sums[tile], sources.summers[step / 3], b);
      }
    }
  }

  QL_DEVICE void fold(Sums& totals, Sums& products, const float (&x_sums)[kTiles][4], u32 span) const {
    u32 scales[4], offsets[4];
    load_shared(scales, span);
    if constexpr (D::kSumsX) load_shared(offsets, span + 128);
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) {
      const int tile = i / 8, j = i / 2 % 4, e = i % 2;
      float product = products.at(tile, j, e);
      if constexpr (D::kSumsX && !D::kOnePower) product -= x_sums[tile][2 + e];
      float& sum = totals.at(tile, j, e);
      sum = fmaf(__uint_as_float(scales[j]), product, sum);
      if constexpr (D::kSumsX) sum = fmaf(-__uint_as_float(offsets[j]), x_sums[tile][e], sum);
    }
  }

  QL_DEVICE void multiply_slice(Sums& totals, const Sources& sources, Slot slot, u32 spans) const {
#pragma unroll(kFoldsAtOnce)
    for (int code = 0; code < kSlice; code += kFold) {
      Sums products;
      float x_sums[kTiles][4] = {};
      typename D::Row rows[4] = {};
#pragma unroll
      for (int offset = 0; offset < kFold; offset += D::kUnitCodes) {
        if (offset == 0 || kOperand == kScaled) read_rows(rows, spans, code + offset);
        multiply_unit(kOperand == kScaled ? totals : products, x_sums, sources, slot, rows,
                      u32(code + offset) / D::kUnitCodes);
      }
      if constexpr (kOperand != kScaled)
        fold(totals, products, x_sums, spans + (code >> span_shift) * kSpanBytes);
    }
  }

  // The raw form's sums are far larger than its results, and tensor cores cut off whatever lies 24 bits below
  // their largest term. That costs an output up to about 2^-14 |x| scale, which shows only where the output
  // is much smaller than |x| scale: when an outlier meets weights that are zero. So a warp measures |x|
  // outside the main loop, compares afterwards, and sums such a rare token again in float32. The main loop
  // has no register to spare, so what a lane has measured waits in shared memory.
  QL_DEVICE u32 scales_note() const { return base + 256 * warp + 4 * lane; }
  QL_DEVICE u32 x_note(int tile) const { return base + 256 * warp + 128 + 4 * (8 * tile + r); }
  static QL_DEVICE float read_note(u32 note) { return __uint_as_float(load_shared(note)); }

  // Quad r measures token r of each tile. With under five tokens, the spare quads take other stages.
  QL_DEVICE int measured_shift() const { return kTiles > 1 || tokens > 4 ? 3 : tokens > 2 ? 2 : tokens - 1; }

  // The squares are the diagonal of x times itself. Gathered x is read from shared memory.
  template <bool kGathered>
  QL_DEVICE void measure_x(int done, int stages) const {
    constexpr int kPerStage = kSlice / 32, kLoads = kGathered ? kPerStage : 8;
    const int shift = measured_shift();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int token = min(8 * tile + (r & ((1 << shift) - 1)), tokens - 1);
      float products[4] = {};
#pragma unroll 1
      for (int first = 0; first < stages; first += kLoads / kPerStage * 8 >> shift) {
        Vector<u32, 4> runs[kLoads] = {};
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const int stage = first + ((8 * (i / kPerStage) + r) >> shift), offset = 32 * (i % kPerStage);
          const int start = warp_start + (done + stage) * stage_codes + 8 * t;
          if (kGathered && stage < stages) {
            load_shared(runs[i].v,
                        x_piece + stage * x_stage_bytes + token * kTokenBytes + 16 * t + 2 * offset);
          }
          if (!kGathered && offset < (stage < stages ? segment.x_width - start : 0)) {
            runs[i] =
                *reinterpret_cast<const Vector<u32, 4>*>(x + i64(token) * segment.x_width + start + offset);
          }
        }
#pragma unroll
        for (int i = 0; i < 2 * kLoads; ++i) {
          const u32 low = runs[i / 2].v[2 * (i % 2)], high = runs[i / 2].v[2 * (i % 2) + 1];
          mma<kType>(products, {low, 0, high, 0}, {low, high});
        }
      }
      if (t == r / 2) {
        const float earlier = done ? read_note(x_note(tile)) : 0;
        store_shared(x_note(tile), __float_as_uint(earlier + (r % 2 ? products[1] : products[0])));
      }
    }
  }

  // The sum over the lanes that differ from this one only in the bits of `mask`.
  QL_DEVICE float sum_lanes(float value, int mask) const {
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      if (mask & bit) value += shuffle(value, lane ^ bit);
    }
    return value;
  }

  // A bit for each token whose outputs are so small that the loss could near the error bound.
  QL_DEVICE u32 doubtful_tokens(Sums& totals) const {
    constexpr float kMostRatio = kType == kFloat16 ? 16 : 32;  // of |x| scale to an output
    float scales = read_note(scales_note());
    scales = fmaxf(scales, shuffle(scales, lane ^ 1));
    scales = fmaxf(scales, shuffle(scales, lane ^ 2));
    const float least = sum_lanes(scales, 28) * (1 / (kMostRatio * kMostRatio));
    u32 doubtful = 0;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float x_squares = sum_lanes(t == r / 2 ? read_note(x_note(tile)) : 0, 3 | 28 << measured_shift());
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        float squares = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) squares = fmaf(totals.at(tile, j, e), totals.at(tile, j, e), squares);
        squares = sum_lanes(squares, 28);
        doubtful |= u32(squares < least * shuffle(x_squares, 4 * (2 * t + e))) << (8 * tile + 2 * t + e);
      }
    }
    return u32(sum_lanes(float(doubtful), 3)) & ((1 << tokens) - 1);
  }

  // This warp's share of one token's outputs, from global memory and without tensor cores.
  QL_DEVICE void sum_in_float32(float (&sums)[4], int token) const {
    const u16* row = x + i64(token) * segment.x_width;
#pragma unroll 1
    for (int start = warp_start; start < block_end; start += stage_codes) {
#pragma unroll 1
      for (int at = start + 8 * t; at < min(start + kSlice, weight.width); at += 32) {
        int columns[8] = {at, at + 1, at + 2, at + 3, at + 4, at + 5, at + 6, at + 7};
        find_columns(columns, weight.columns, weight.width, segment.x_width);
        Statistics s[4];
        load_statistics(s, weight, {row_of(0), row_of(1), row_of(2), row_of(3)}, at);
        u32 words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          words[j] = reinterpret_cast<const u32*>(codes_of(row_of(j)))[at / (4 * kByteCodes)] >>
                     at % (4 * kByteCodes) * kBits;
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float value = columns[i] < 0 ? 0 : widen(row[columns[i]], kType);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            sums[j] = fmaf(s[j].weight(float(words[j] >> kBits * i & ((1 << kBits) - 1))), value, sums[j]);
          }
        }
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] = sum_lanes(sums[j], 3);
  }

  QL_DEVICE void sum_again(Sums& totals, u32 doubtful) const {
    Sums addends;
    add_bias_and_lora(addends);
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      if (!(doubtful >> token & 1)) continue;
      float sums[4] = {};
      sum_in_float32(sums, token);
#pragma unroll
      for (int i = 0; i < 8 * kTiles; ++i) {
        const int tile = i / 8, j = i / 2 % 4, e = i % 2;
        if (token == 8 * tile + 2 * t + e) totals.at(tile, j, e) = addends.at(tile, j, e) + sums[j];
      }
    }
  }

  // The sums take the ring's place, and leave the notes that slower warps have yet to read.
  QL_DEVICE u32 sums_at() const { return base + (D::kSumsX ? schedule.codes_at : 0); }

  // Four outputs of one token, added over the warps along K in their order.
  QL_DEVICE Four sum_warps(int of_row_warp, int token) const {
    Four sums = {};
#pragma unroll 2
    for (int k = 0; k < k_warps; ++k) {
      u32 part[4];
      load_shared(part,
                  sums_at() + ((of_row_warp * k_warps + k) * tokens + token) * kSumBytes + 16 * (lane % 8));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.v[i] += __uint_as_float(part[i]);
    }
    return sums;
  }

  QL_DEVICE void write_results(Sums& totals) const {
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) {
      const int j = i % 4, e = i / 4 % 2, token = 8 * (i / 8) + 2 * t + e;
      const u32 target = sums_at() + (warp * tokens + token) * kSumBytes + 4 * (r + 8 * j);
      if (token < tokens) store_shared(target, __float_as_uint(totals.at(i / 8, j, e)));
    }
    __syncthreads();
    const int row = first_row + 4 * (lane % 8);
    if (row >= weight.outputs) return;
#pragma unroll 1
    for (int token = 4 * (side * k_warps + k_warp) + lane / 8; token < tokens;
         token += 4 * k_warps << schedule.paired) {
      Four sums = sum_warps(row_warp - side, token);
      if (schedule.paired) sums = gated(sums, sum_warps(row_warp - side + 1, token), call.gate);
      if (segment.output.partials) {
        partials_at(segment.output, blockIdx.z, call.tokens, first_token + token, row) = sums;
      } else {
        store_result<kType>(segment.output, first_token + token, row, sums);
      }
    }
  }

 public:
  QL_DEVICE explicit MatmulWarp(const Matmul& call, int zero = 0) : call(call), zero(zero) {}

  QL_DEVICE void run() const {
    prefetch();
    if (call.overlaps) await_previous_kernel();

    Copies copies = plan_copies();
    Slot read = {}, free = {};
#pragma unroll 1
    for (int stage = 1; stage < schedule.stages; ++stage) {
      copy_stage(copies, free);
      free = {free.codes + codes_stage_bytes, free.x + x_stage_bytes};
    }

    const int block_stages = u32(block_end - block_start + stage_codes - 1) / u32(stage_codes);
    if (D::kSumsX && !schedule.gathers) afresh(copies.position).template measure_x<false>(0, block_stages);
    const Sources sources = plan_sources();
    Sums totals;
    if constexpr (kTable) build_table();
    const u32 units = kHasUnit ? choose_units(block_stages) : 0;
    if constexpr (!kHasUnit) add_bias_and_lora(totals);

    const u32 codes_ring_bytes = schedule.stages * codes_stage_bytes;
    const u32 x_ring_bytes = (schedule.gathers ? schedule.epoch_stages : schedule.stages) * x_stage_bytes;
#pragma unroll 1
    for (int done = 0; done < block_stages; done += schedule.epoch_stages) {
      int left = min(schedule.epoch_stages, block_stages - done);
      const MatmulWarp again = afresh(copies.position);
      if (schedule.gathers) again.gather_x(done, left);
      again.fill_slab(done, left, units);
      u32 spans = again.slab;
#pragma unroll 1
      do {
        // Past the barrier, every thread's copies of this stage have landed, and nobody reads the last one.
        wait_copies<2>();
        __syncthreads();
        copy_stage(copies, free);
        multiply_slice(totals, sources, read, spans);
        spans += slice_spans * kSpanBytes;
        free = read;
        read = {read.codes + codes_stage_bytes, read.x + x_stage_bytes};
        if (read.codes == codes_ring_bytes) read.codes = 0;
        if (read.x == x_ring_bytes) read.x = 0;
      } while (--left);
      if (D::kSumsX && schedule.gathers) {
        afresh(copies.position)
            .template measure_x<true>(done, min(schedule.epoch_stages, block_stages - done));
      }
      // The next epoch, or the sums, overwrite what other warps may still be reading.
      __syncthreads();
    }

    const MatmulWarp again = afresh(copies.position);
    if constexpr (kHasUnit) {
      again.apply_units(totals, units);
      again.add_bias_and_lora(totals);
    }
    if constexpr (D::kSumsX) {
      if (const u32 doubtful = again.doubtful_tokens(totals)) again.sum_again(totals, doubtful);
    }
    again.write_results(totals);
  }
};

// Up to 16 tokens a thread keeps to 128 registers, so that two blocks of eight warps share a processor.
template <Type kType, int kBits, bool kTable, Operand kOperand, int kFold, int kSlice, int kTiles>
__global__ void __launch_bounds__(kTiles <= 2 ? 512 : 256, 1) matmul(const __grid_constant__ Matmul call) {
  MatmulWarp<kType, kBits, kTable, kOperand, kFold, kSlice, kTiles>(call).run();
}

}  // namespace ql::cuda
