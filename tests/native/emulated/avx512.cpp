// The shipped AVX-512 kernels, compiled without leave to emit AVX-512 instructions.
#include "cpu/kernels.h"

#undef QL_BEGIN_TARGET
#undef QL_END_TARGET
#define QL_BEGIN_TARGET(features)
#define QL_END_TARGET

#include "cpu/avx512.cpp"
