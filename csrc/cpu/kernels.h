// What each instruction set provides, and what it needs from its host.
#pragma once

// Every standard header that the kernels use is included here, ahead of any target pragma. Its inline
// functions are then compiled for the baseline, and the linker cannot hand an AVX-512 copy to a machine
// without it.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "../weight.h"

namespace ql::cpu {

// Arguments have been checked, and every entry of `columns` is in range.
struct Kernels {
  const char* name;
  void (*forward)(const Matrix& x, const std::vector<Projection>& projections, Activation activation,
                  const std::vector<Matrix>& outputs);
  void (*backward)(const std::vector<Matrix>& grads, const std::vector<Weight>& weights,
                   const Matrix& grad_x);
  void (*dequantize)(const Weight& weight, const Matrix& dense);
  const char* (*describe)(const Weight& weight, DType dtype, int64_t tokens);
};

// The instruction sets that this machine can run, fastest first.
const std::vector<const Kernels*>& available_kernels();

// Whether the cores have vector units that add but do not multiply. It changes no result, only the time.
extern std::atomic<bool> has_spare_adders;

// Provided by the host: the number of its threads, and a way to call `work` once on each of `workers` of
// them.
int thread_count();
void run_on_threads(int workers, void (*work)(void*), void* context);

}  // namespace ql::cpu

#define QL_PRAGMA(text) _Pragma(#text)

// A plain build, for the sanitizers, makes the same accesses and compiles in a third of the time.
#ifdef QL_PLAIN
#define QL_INLINE inline
#define QL_INLINE_LAMBDA
#define QL_UNROLL
#else
#define QL_INLINE inline __attribute__((always_inline))
#define QL_INLINE_LAMBDA __attribute__((always_inline))
#define QL_UNROLL QL_PRAGMA(GCC unroll 32)
#endif

#if defined(__clang__)
#define QL_BEGIN_TARGET(features) \
  QL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define QL_END_TARGET QL_PRAGMA(clang attribute pop)
#else
#define QL_BEGIN_TARGET(features) QL_PRAGMA(GCC push_options) QL_PRAGMA(GCC target(features))
#define QL_END_TARGET QL_PRAGMA(GCC pop_options)
#endif
