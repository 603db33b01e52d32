#include "kernels.h"

namespace ql::cpu {

extern const Kernels kAvx512, kAvx2, kPortable;

std::atomic<bool> has_spare_adders{[] {
#if defined(__x86_64__)
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}()};

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> available = [] {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    // Every CPU with AVX2 and FMA has F16C, and every one with AVX-512 VNNI has F, BW, DQ and VL.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512vnni")) found.push_back(&kAvx512);
    if (avx2) found.push_back(&kAvx2);
#endif
    found.push_back(&kPortable);
    return found;
  }();
  return available;
}

}  // namespace ql::cpu
