#include "launch.h"

#include <algorithm>

namespace ql::cuda {
namespace {

static_assert(kFloat16 == int(DType::kFloat16) && kBFloat16 == int(DType::kBFloat16) &&
              kFloat32 == int(DType::kFloat32));
static_assert(kSymmetric == int(Offsets::kSymmetric) && kZeroPoint == int(Offsets::kZeroPoint) &&
              kFloatOffset == int(Offsets::kFloat) && kCoded == int(Offsets::kCoded));
static_assert(kNoGate == int(Activation::kNone) && kSilu == int(Activation::kSilu) &&
              kGelu == int(Activation::kGelu) && kGeluTanh == int(Activation::kGeluTanh));

// A table's levels are rounded to 16 bits, and their mean error adds up over a row whose inputs have one
// sign: at K = 4096, to five times the promised bound. So levels are multiplied by a gain first, and scales
// divided by it. These gains make FP4 exact, and cancel NF4's mean error for weights from uniform to
// heavy-tailed.
constexpr float kTableGains[3][2] = {{1, 1}, {1.3885955810546875f, 1.2874603271484375f}, {1.5f, 1.5f}};

// A block of `dequantize` takes this much of a row: the most that needs no opting in if it must reorder it.
constexpr int64_t kOrderedWindow = 32 * kDequantizeThreads, kReorderedWindowBytes = 48 << 10;

Floats floats(const Matrix& matrix) { return {matrix.data, Type(matrix.dtype)}; }

Divisor divisor(int64_t value) {
  u32 bits = 0;
  while (int64_t(1) << bits < value) ++bits;
  return {u32(ceil_div(int64_t(1) << (31 + bits), value)), 31 + bits};
}

Packed packed(const Weight& w) {
  return {w.qweight,
          w.scales,
          w.qzeros,
          w.table,
          w.columns,
          int(w.in_features),
          int(w.out_features),
          int(w.width),
          int(w.group_size),
          int(w.groups),
          int(w.shared_rows),
          w.bits,
          OffsetKind(w.offsets),
          Type(w.scale_dtype),
          divisor(w.group_size),
          divisor(w.shared_rows)};
}

// The launches of one call, in the order of its methods.
class Forward {
 public:
  Forward(const Plan& plan, ForwardCall& call, void* stream, const Allocate& allocate)
      : plan_(plan), call_(call), allocate_(allocate), queue_(plan.steps[0].kernel, stream, plan.overlaps) {}

  // Views that start off a 16-byte boundary are rare enough to be copied.
  void align() {
    call_.x.data = const_cast<char*>(aligned(call_.x.data, 2 * call_.x.rows * call_.x.columns));
    for (Projection& p : call_.projections) {
      p.weight.qweight = aligned(p.weight.qweight, p.weight.out_features * p.weight.row_bytes());
    }
  }

  void prepare() {
    Prepare prepare = {};
    prepare.x = reinterpret_cast<const u16*>(call_.x.data);
    prepare.tokens = tokens_;
    prepare.inputs = call_.x.columns;
    prepare.block_ranks = tokens_ <= 2 * kPrepareTokens ? 1 : kPrepareRanks;
    prepare.overlaps = plan_.overlaps;
    int blocks = 0;
    auto add_job = [&](int64_t job_blocks) -> Preparation& {
      Preparation& job = prepare.jobs[prepare.job_count++];
      job.first_block = blocks;
      blocks += job_blocks;
      return job;
    };

    for (const Step& step : plan_.steps) {
      for (int i = step.first; i < step.first + step.count; ++i) {
        const Projection& p = call_.projections[i];
        Segment& segment = segments_[i];
        segment.weight = packed(p.weight);
        segment.x = prepare.x;
        segment.x_width = prepare.inputs;
        segment.table_gain = kTableGains[call_.codebooks[i]][int(call_.x.dtype)];
        segment.bias = floats(p.bias);
        if (p.lora_a.data) {
          Preparation& job = add_job(ceil_div(p.lora_a.rows, prepare.block_ranks));
          job.lora_a = floats(p.lora_a);
          job.lora_scale = p.lora_scale;
          segment.rank = job.rank = p.lora_a.rows;
          segment.hidden = job.hidden = allocate<float>(tokens_ * p.lora_a.rows);
          segment.lora_b = floats(p.lora_b);
        }
        if (step.pregathers && (p.weight.columns || prepare.inputs % 8)) {
          Preparation& job = add_job(ceil_div(p.weight.width, kGatherPositions));
          job.columns = p.weight.columns;
          segment.x_width = job.width = p.weight.width;
          segment.x = job.gathered = allocate<u16>(tokens_ * p.weight.width);
          segment.weight.columns = nullptr;
        }
      }
    }
    if (blocks == 0) return;
    queue_.launch(plan_.prepare, {blocks, ceil_div(tokens_, kPrepareTokens)}, {kPrepareThreads},
                  kPrepareSharedBytes, &prepare);
  }

  void multiply(const Step& step) {
    Matmul matmul = {};
    matmul.schedule = step.schedule;
    matmul.segment_count = step.count;
    matmul.tokens = tokens_;
    matmul.gate = Gate(call_.activation);
    matmul.overlaps = plan_.overlaps;
    int64_t blocks = 0;
    for (int i = 0; i < step.count; ++i) {
      Segment& segment = matmul.segments[i] = segments_[step.first + i];
      const int outputs = segment.weight.outputs;
      segment.output = {call_.results[matmul.gate == kNoGate ? step.first + i : 0], nullptr, outputs,
                        step.splits};
      if (step.finishes) {
        segment.output.partials = allocate<float>(step.splits * tokens_ * round_up(outputs, 4));
        finish_.outputs[unfinished_++] = segment.output;
      }
      if (step.schedule.paired) blocks = 0;  // both segments are in every block
      segment.first_block = blocks;
      blocks += ceil_div(outputs, kWarpRows * step.row_warps >> step.schedule.paired);
      matmul.width = std::max(matmul.width, segment.weight.width);
    }
    queue_.launch(step.kernel, {ceil_div(tokens_, 8 * step.tiles), blocks, step.splits},
                  {32, step.k_warps, step.row_warps}, step.shared_bytes, &matmul);
  }

  void finish() {
    if (unfinished_ == 0) return;
    finish_.tokens = tokens_;
    finish_.gate = Gate(call_.activation);
    finish_.overlaps = plan_.overlaps;
    int widest = 0;
    for (const Output& output : finish_.outputs) widest = std::max(widest, output.outputs);
    const Extent grid = {ceil_div(widest, 4 * kFinishThreads), tokens_,
                         finish_.gate == kNoGate ? unfinished_ : 1};
    queue_.launch(plan_.finish, grid, {kFinishThreads}, 0, &finish_);
  }

 private:
  template <class Element>
  Element* allocate(int64_t count) const {
    return reinterpret_cast<Element*>(allocate_(count * sizeof(Element)));
  }

  const char* aligned(const char* data, int64_t bytes) const {
    if (reinterpret_cast<uintptr_t>(data) % 16 == 0) return data;
    char* copy = allocate<char>(bytes);
    queue_.copy(copy, data, bytes);
    return copy;
  }

  const Plan& plan_;
  ForwardCall& call_;
  const Allocate& allocate_;
  const Queue queue_;
  const int64_t tokens_ = call_.x.rows;
  Segment segments_[kMostSegments] = {};
  Finish finish_ = {};
  int unfinished_ = 0;
};

}  // namespace

void launch_forward(const Plan& plan, ForwardCall& call, void* stream, const Allocate& allocate) {
  Forward forward(plan, call, stream, allocate);
  forward.align();
  forward.prepare();
  for (const Step& step : plan.steps) forward.multiply(step);
  forward.finish();
}

void launch_dequantize(const Kernel& kernel, const Weight& weight, const Matrix& dense, void* stream) {
  const int64_t size = size_of(dense.dtype);
  const int64_t windows =
      ceil_div(weight.in_features, weight.columns ? kReorderedWindowBytes / size : kOrderedWindow);
  const Dequantize argument = {packed(weight), dense.data,
                               int(round_up(ceil_div(weight.in_features, windows), 256))};
  Queue(kernel, stream, false)
      .launch(kernel, {weight.out_features, ceil_div(weight.in_features, argument.window)},
              {kDequantizeThreads}, argument.window * size, &argument);
}

}  // namespace ql::cuda
