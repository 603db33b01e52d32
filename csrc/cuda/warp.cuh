// One warp of the matmul: its place in the call and in shared memory, and the phases of its work.
#pragma once

#include "decode.cuh"
#include "epilogue.cuh"

namespace ql::cuda {

// What is compiled in, as quantlinear/kernels/cuda/variants.py lists it.
template <Type kType, int kBits, bool kTable, Operand kOperand, int kFold, int kSlice, int kTiles>
struct Variant {
  static constexpr Type type = kType;
  static constexpr int bits = kBits, fold = kFold, slice = kSlice, tiles = kTiles;
  static constexpr bool table = kTable;
  static constexpr Operand operand = kOperand;
};

template <class V>
class MatmulWarp {
 public:
  QL_DEVICE explicit MatmulWarp(const Matmul& call, int zero = 0) : call(call), zero(zero) {}
  QL_DEVICE void run() const;

 private:
  static constexpr Type kType = V::type;
  static constexpr int kBits = V::bits;
  static constexpr bool kTable = V::table;
  static constexpr Operand kOperand = V::operand;
  static constexpr int kFold = V::fold;    // codes summed before a float32 scale applies, all of one group
  static constexpr int kSlice = V::slice;  // codes of a row that a warp takes from each stage
  static constexpr int kTiles = V::tiles;  // of 8 tokens
  using D = Decode<kType, kBits, kTable, kOperand>;
  static_assert(kFold % D::kUnitCodes == 0 && kSlice % kFold == 0 && (kSlice == 128 || kSlice == 256));
  static_assert(!D::kSumsX || kTiles == 1, "with more tiles, recheck.cuh would not fit the registers");

  // Sizes in shared memory, which plan.py adds up. Each padding keeps the lanes of one access on distinct
  // banks.
  static constexpr int kUnits = kSlice / D::kUnitCodes;
  static constexpr int kRowBytes = 16 * kUnits;
  static constexpr int kPieceBytes = (kWarpRows + 1) * kRowBytes;
  static constexpr int kTokenBytes = 2 * kSlice + (kBits == 4 ? 64 : 16);
  static constexpr int kSpanBytes = 128 * D::kPlanes + 32;
  static constexpr int kSumBytes = 4 * (kWarpRows + 4);

  static constexpr int kByteCodes = 8 / kBits, kWordCodes = 32 / kBits;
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

  QL_DEVICE const char* pinned(const char* pointer) const {
    const i64 address = reinterpret_cast<i64>(pointer);
    return reinterpret_cast<const char*>(i64(pinned(u32(address >> 32))) << 32 | pinned(u32(address)));
  }

  // The opposite: this warp again, through a zero that the compiler cannot know. A phase that runs on it
  // works its indices out afresh, instead of keeping them in the registers that the main loop needs.
  QL_DEVICE MatmulWarp afresh(int position) const { return MatmulWarp(call, position >> 31); }

  // Swaps the 16-byte units of a row, so that eight rows of one unit cover all banks. Rows are aligned to
  // their size, so `address ^ 16 * unit` leads from a row's first unit to any other.
  static QL_DEVICE u32 unit_offset(int row, int unit) {
    return row * kRowBytes + 16 * (unit ^ (row * kRowBytes / 128 % kUnits));
  }

  // fetch.cuh
  struct Copies;
  QL_DEVICE Copies plan_copies() const;
  QL_DEVICE int first_copied_token() const;
  QL_DEVICE void copy_stage(Copies& c, Slot slot) const;
  QL_DEVICE void prefetch_rows(const char* data, int row_bytes, u32 shared = 1) const;
  QL_DEVICE void prefetch() const;
  QL_DEVICE void gather_x(int done, int stages) const;

  // slab.cuh
  QL_DEVICE void build_table() const;
  QL_DEVICE void load_span(Statistics (&statistics)[4], int start, int span) const;
  QL_DEVICE u32 choose_units(int stages) const;
  QL_DEVICE float unit_of(u32 units, int j) const;
  QL_DEVICE void apply_units(Sums& totals, u32 units) const;
  QL_DEVICE void fill_slab(int done, int stages, u32 units) const;
  QL_DEVICE void read_rows(typename D::Row (&rows)[4], u32 spans, int code) const;

  // sums.cuh
  QL_DEVICE void add_bias_and_lora(Sums& totals) const;
  QL_DEVICE u32 sums_at() const;
  QL_DEVICE Four sum_warps(int of_row_warp, int token) const;
  QL_DEVICE void write_results(Sums& totals) const;

  // recheck.cuh
  static QL_DEVICE float read_note(u32 note) { return __uint_as_float(load_shared(note)); }
  QL_DEVICE u32 scales_note() const;
  QL_DEVICE u32 x_note(int measure) const;
  QL_DEVICE float read_measure(int measure) const;
  QL_DEVICE int measured_shift() const;
  template <bool kGathered>
  QL_DEVICE void measure_x(int done, int stages) const;
  QL_DEVICE float sum_lanes(float value, int mask) const;
  QL_DEVICE u32 doubtful_tokens(Sums& totals, int stages) const;
  QL_DEVICE void sum_in_float32(float (&sums)[4], int token) const;
  QL_DEVICE void sum_again(Sums& totals, u32 doubtful) const;

  // matmul.cu
  struct Sources;
  QL_DEVICE Sources plan_sources() const;
  QL_DEVICE void multiply_unit(Sums& products, float (&x_sums)[kTiles][4], const Sources& sources, Slot slot,
                               const typename D::Row (&rows)[4], int unit) const;
  QL_DEVICE void fold(Sums& totals, Sums& products, const float (&x_sums)[kTiles][4], u32 span) const;
  QL_DEVICE void multiply_slice(Sums& totals, const Sources& sources, Slot slot, u32 spans) const;
};

}  // namespace ql::cuda
