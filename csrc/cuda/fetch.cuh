// How a matmul warp brings codes and x into shared memory, and everything else into L2.
#pragma once

#include "warp.cuh"

namespace ql::cuda {

// One thread's share of each stage's copies. Codes past a row's end stay stale: they meet zeros in x.
template <class V>
struct MatmulWarp<V>::Copies {
  const char *rows[kUnits], *x[kKeptTokens];  // where they would start in a stage at position 0
  u32 codes_target, x_targets[kKeptTokens];
  int codes_end, x_ends[kKeptTokens];  // the position from which a stage copies nothing
  int x_zeros;                         // and from which it writes zeros
  int step;                            // from one stage to the next
  int position;                        // of the next stage; all of these count words along a row of codes
};

template <class V>
QL_DEVICE auto MatmulWarp<V>::plan_copies() const -> Copies {
  Copies c;
  // Neighbouring threads copy neighbouring units of a row, whichever warp will read them.
  const int row_units = k_warps * kUnits, thread = 32 * k_warp + lane;
  const int unit = thread & (row_units - 1), row = u32(thread) / u32(row_units);
#pragma unroll
  for (int i = 0; i < kUnits; ++i) c.rows[i] = pinned(codes_of(first_row + row + i * kCopyRows) + 16 * unit);
  c.codes_target = pinned(base + schedule.codes_at + (row_warp * k_warps + unit / kUnits) * kPieceBytes +
                          unit_offset(row, unit % kUnits));
  c.codes_end = pinned(min(block_end, weight.width) / kWordCodes - 4 * unit);

  // One instruction takes a line of 128 bytes from each of four tokens. Nothing is copied past the block's
  // end, so no copy is in flight once the last stage has been read.
  const int offset = 8 * (lane % 8);
#pragma unroll
  for (int i = 0; i < kKeptTokens; ++i) {
    const int token = first_copied_token() + 4 * x_sharers * i;
    c.x[i] = reinterpret_cast<const char*>(x + i64(token) * segment.x_width + k_warp * kSlice + offset);
    c.x_targets[i] = pinned(x_piece + token * kTokenBytes + 2 * offset);
    c.x_ends[i] = pinned(token < tokens && !schedule.gathers ? block_end / kWordCodes : 0);
  }
  c.x_zeros = pinned((segment.x_width - k_warp * kSlice - offset + kWordCodes - 1) / kWordCodes);
  c.step = k_warps * kRowBytes / 4;
  if (kBits == 4) c.step = pinned(c.step);  // 2-bit kernels have no register to spare
  c.position = pinned(block_start / kWordCodes);
  return c;
}

template <class V>
QL_DEVICE int MatmulWarp<V>::first_copied_token() const {
  return 4 * x_sharer + lane / 8;
}

template <class V>
QL_DEVICE void MatmulWarp<V>::copy_stage(Copies& c, Slot slot) const {
  if (c.position < c.codes_end) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      copy_async(c.codes_target + slot.codes + i * kCopyRows * kRowBytes,
                 c.rows[i] + i64(u32(c.position)) * 4);
    }
  }
  const int present = c.x_zeros - c.position;
  auto copy_tokens = [&](u32 target, const char* source) {
#pragma unroll
    for (int k = 0; k < kSlice; k += 64) {
      copy_async_or_zero(target + 2 * k, source + 2 * k, k / kWordCodes < present);
    }
  };
#pragma unroll
  for (int i = 0; i < kKeptTokens; ++i) {
    if (c.position < c.x_ends[i]) {
      copy_tokens(c.x_targets[i] + slot.x, c.x[i] + i64(u32(c.position)) * 2 * kWordCodes);
    }
  }
  if (kTiles > 1 && c.position < c.x_ends[0]) {
    const char* source = c.x[0] + i64(u32(c.position)) * 2 * kWordCodes;
#pragma unroll 1
    for (int i = 4 * x_sharers; first_copied_token() + i < tokens; i += 4 * x_sharers) {
      copy_tokens(c.x_targets[0] + slot.x + i * kTokenBytes, source + 2 * i64(i) * segment.x_width);
    }
  }
  // The wait takes only a constant, which suits four stages. An empty commit makes it suit three.
  commit_copies();
  if (schedule.stages == 3) commit_copies();
  c.position += c.step;
}

// The warps along K fetch their 32 outputs' part of a row-major tensor, in which `shared` outputs share a
// row.
template <class V>
QL_DEVICE void MatmulWarp<V>::prefetch_rows(const char* data, int row_bytes, u32 shared) const {
  const i64 end = i64((min(first_row + kWarpRows, weight.outputs) + shared - 1) / shared) * row_bytes;
#pragma unroll 1
  for (i64 at = i64(first_row / shared) * row_bytes + 64 * (32 * k_warp + lane); at < end;
       at += 64 * 32 * k_warps) {
    prefetch_to_l2(data + at);
  }
}

// L2 is coherent, so this is safe even while an earlier kernel is still writing these tensors.
template <class V>
QL_DEVICE void MatmulWarp<V>::prefetch() const {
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

// For act-order, and for rows of x that 16-byte copies cannot take. Many loads are in flight at once.
template <class V>
QL_DEVICE void MatmulWarp<V>::gather_x(int done, int stages) const {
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

}  // namespace ql::cuda
