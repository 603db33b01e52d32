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
// Codes and x stream through a ring of asynchronous copies. All sums have a fixed order, and no block waits
// for another. This file holds the main loop; warp.cuh lists the other phases.
#include "fetch.cuh"
#include "recheck.cuh"
#include "slab.cuh"
#include "sums.cuh"

namespace ql::cuda {

// What the main loop reads, as of the ring's first slot.
template <class V>
struct MatmulWarp<V>::Sources {
  u32 codes, x[kTiles];
  u32 summers[2][4];
};

template <class V>
QL_DEVICE auto MatmulWarp<V>::plan_sources() const -> Sources {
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
        i % 2 && !D::kSubnormal ? D::origin_of(D::pair_at(6 * (i / 4) + i / 2 % 2), lane) : D::kOnes;
    s.summers[i / 4][i % 4] = pinned(value, i);
  }
  return s;
}

// Adds 16 bytes of each row times their activations to `products`.
template <class V>
QL_DEVICE void MatmulWarp<V>::multiply_unit(Sums& products, float (&x_sums)[kTiles][4],
                                            const Sources& sources, Slot slot,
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

template <class V>
QL_DEVICE void MatmulWarp<V>::fold(Sums& totals, Sums& products, const float (&x_sums)[kTiles][4],
                                   u32 span) const {
  u32 scales[4], offsets[4];
  load_shared(scales, span);
  if constexpr (D::kSumsX) load_shared(offsets, span + 128);
#pragma unroll
  for (int i = 0; i < 8 * kTiles; ++i) {
    const int tile = i / 8, j = i / 2 % 4, e = i % 2;
    float product = products.at(tile, j, e);
    if constexpr (D::kSumsX && !D::kSubnormal) product -= x_sums[tile][2 + e];
    float& sum = totals.at(tile, j, e);
    sum = fmaf(__uint_as_float(scales[j]), product, sum);
    if constexpr (D::kSumsX) sum = fmaf(-__uint_as_float(offsets[j]), x_sums[tile][e], sum);
  }
}

template <class V>
QL_DEVICE void MatmulWarp<V>::multiply_slice(Sums& totals, const Sources& sources, Slot slot,
                                             u32 spans) const {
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

template <class V>
QL_DEVICE void MatmulWarp<V>::run() const {
  prefetch();
  if (call.overlaps) await_previous_kernel();

  Copies copies = plan_copies();
  Slot free = {};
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
  const u32 codes_step = pinned(codes_stage_bytes);
  free.x = x_ring_bytes - x_stage_bytes;  // gathered x has a ring of another length
#pragma unroll 1
  for (int done = 0; done < block_stages; done += schedule.epoch_stages) {
    const int stages = min(schedule.epoch_stages, block_stages - done);
    const MatmulWarp again = afresh(copies.position);
    if (schedule.gathers) again.gather_x(done, stages);
    again.fill_slab(done, stages, units);
    u32 spans = again.slab;
    const u32 spans_end = spans + stages * slice_spans * kSpanBytes;
#pragma unroll 1
    do {
      // Past the barrier, every thread's copies of this stage have landed, and nobody reads the last one.
      wait_copies<2>();
      __syncthreads();
      copy_stage(copies, free);
      // The slot that is read now will be the free one of the next trip.
      free = {free.codes + codes_step, free.x + x_stage_bytes};
      if (free.codes == codes_ring_bytes) free.codes = 0;
      if (free.x == x_ring_bytes) free.x = 0;
      multiply_slice(totals, sources, free, spans);
      spans += slice_spans * kSpanBytes;
    } while (spans != spans_end);
    if (D::kSumsX && schedule.gathers) {  // keeping `stages` for this would spill
      afresh(copies.position).template measure_x<true>(done, min(schedule.epoch_stages, block_stages - done));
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
    if (const u32 doubtful = again.doubtful_tokens(totals, block_stages)) again.sum_again(totals, doubtful);
  }
  again.write_results(totals);
}

// Up to 16 tokens a thread keeps to 128 registers, so that two blocks of eight warps share a processor.
template <Type kType, int kBits, bool kTable, Operand kOperand, int kFold, int kSlice, int kTiles>
__global__ void __launch_bounds__(kTiles <= 2 ? 512 : 256, 1) matmul(const __grid_constant__ Matmul call) {
  MatmulWarp<Variant<kType, kBits, kTable, kOperand, kFold, kSlice, kTiles>>(call).run();
}

}  // namespace ql::cuda
