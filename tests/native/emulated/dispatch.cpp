// Offers the emulated AVX-512 kernels, whatever the machine has.
#include "cpu/kernels.h"

namespace ql::cpu {

extern const Kernels kAvx512, kAvx2, kPortable;

std::atomic<bool> has_spare_adders{true};

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> available{&kAvx512, &kAvx2, &kPortable};
  return available;
}

}  // namespace ql::cpu
