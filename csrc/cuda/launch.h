// From a call's tensors and its plan to kernel launches. Nothing here knows torch.
#pragma once

#include <functional>
#include <vector>

#include "../weight.h"
#include "arguments.cuh"
#include "driver.h"

namespace ql::cuda {

// One matmul launch, for `count` projections from `first` on.
struct Step {
  Kernel kernel;
  int first, count;
  int tiles, row_warps, k_warps, splits;
  int finishes;    // whether its sums go through `finish`
  int pregathers;  // whether `prepare` puts its x in stored order
  int shared_bytes;
  Schedule schedule;
};

struct Plan {
  Kernel prepare, finish;  // loaded only if the call needs them
  bool overlaps;
  std::vector<Step> steps;
};

struct ForwardCall {
  Matrix x;
  std::vector<Projection> projections;  // at most kMostSegments
  Activation activation;
  int codebooks[kMostSegments];  // indices into CODEBOOKS of quantlinear/weight/format.py
  char* results[kMostSegments];
};

// Returns memory of at least this many bytes, aligned to 16, that stays valid for the work now being queued.
using Allocate = std::function<char*(int64_t bytes)>;

void launch_forward(const Plan& plan, ForwardCall& call, void* stream, const Allocate& allocate);
void launch_dequantize(const Kernel& kernel, const Weight& weight, const Matrix& dense, void* stream);

}  // namespace ql::cuda
