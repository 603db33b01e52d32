// The kernels' arguments. NVRTC and the host compiler both read this file, so it includes nothing.
#pragma once

namespace ql::cuda {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

// launch.cpp asserts that these carry the values of their namesakes in weight.h.
enum Type : int { kFloat16, kBFloat16, kFloat32 };
enum OffsetKind : int { kSymmetric, kZeroPoint, kFloatOffset, kCoded };
enum Gate : int { kNoGate, kSilu, kGelu, kGeluTanh };

constexpr int kMostSegments = 4;
constexpr int kWarpRows = 32;  // outputs that one warp of the matmul owns
constexpr int kPrepareThreads = 512;
constexpr int kPrepareTokens = 4;  // rows of x for one block of `prepare`
constexpr int kPrepareRanks = 4;   // and the most rows of LoRA's A
constexpr int kGatherPositions = 4 * kPrepareThreads;
constexpr int kPrepareSharedBytes = kPrepareThreads / 32 * kPrepareTokens * kPrepareRanks * 4;
constexpr int kFinishThreads = 128;
constexpr int kDequantizeThreads = 128;

// A contiguous matrix, or null. It is aligned to its elements only.
struct Floats {
  const char* data;
  Type type;
};

// n / d is n * multiplier >> shift, for any n under 2^31. A GPU has no instruction that divides integers.
struct Divisor {
  u32 multiplier, shift;
};

struct Packed {
  const char* codes;  // aligned to 16 bytes for the matmul, and to 4 otherwise
  const char* scales;
  const char* zeros;
  const float* table;
  const int* columns;
  int inputs, outputs, width;
  int group_size, groups, shared_rows;
  int bits;
  OffsetKind offsets;
  Type scale_type;
  Divisor by_group_size, by_shared_rows;
};

// Where one projection's result goes.
struct Output {
  char* y;          // [tokens, outputs]
  float* partials;  // [splits, tokens, outputs rounded up to 4] for `finish`, or null to write y directly
  int outputs, splits;
};

// One projection of a matmul launch.
struct Segment {
  Packed weight;  // without `columns` when x is in stored order already
  const u16* x;
  int x_width;
  int first_block;
  float table_gain;
  int rank;
  const float* hidden;  // [tokens, rank]: x times LoRA's A and scale
  Floats lora_b, bias;
  Output output;
};

// How a matmul block divides its work and its shared memory. quantlinear/kernels/cuda/plan.py fills it.
struct Schedule {
  int stages;        // depth of the ring of copies: 3 or 4
  int split_stages;  // stages along K for each blockIdx.z
  int epoch_stages;  // stages between two refills of the statistics
  int span_shift;    // log2 of the codes that share one entry of the statistics
  int gathers;       // whether x is gathered once an epoch, rather than streamed through the ring
  int paired;        // whether even row warps take segment 0 and odd ones segment 1, to be gated
  int x_planes;      // 2 if those two read different activations
  int codes_at, x_at, statistics_at;  // offsets into shared memory, which starts with the tables
};

struct Matmul {
  Segment segments[kMostSegments];
  Schedule schedule;
  int segment_count;
  int tokens;
  int width;  // of the widest segment
  Gate gate;
  int overlaps;  // whether this is a programmatic dependent launch
};

// One job of `prepare`: x times one A, or a copy of x in one weight's stored order.
struct Preparation {
  Floats lora_a;  // null for a copy
  int rank;
  float lora_scale;
  float* hidden;
  const int* columns;
  int width;
  u16* gathered;  // [tokens, width]
  int first_block;
};

struct Prepare {
  Preparation jobs[2 * kMostSegments];
  int job_count;
  const u16* x;
  int tokens, inputs;
  int block_ranks;
  int overlaps;
};

struct Finish {
  Output outputs[kMostSegments];
  int tokens;
  Gate gate;
  int overlaps;
};

struct Dequantize {
  Packed weight;
  char* dense;
  int window;  // columns of one block, which fill its shared memory
};

}  // namespace ql::cuda
