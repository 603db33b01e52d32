// Prints where CuTe says that each lane's fragment elements lie, a line for each operand: for every lane and
// then every element, its index in the operand's own coordinates.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

template <class Layout>
void print_layout(const char* name, Layout layout) {
  std::printf("%s", name);
  for (int lane = 0; lane < 32; ++lane) {
    for (int element = 0; element < cute::size<1>(layout); ++element)
      std::printf(" %d", int(layout(lane, element)));
  }
  std::printf("\n");
}

template <class Instruction>
void print_mma(const char* a, const char* b, const char* c) {
  using Traits = cute::MMA_Traits<Instruction>;
  print_layout(a, typename Traits::ALayout{});  // m + 16k
  print_layout(b, typename Traits::BLayout{});  // n + 8k
  print_layout(c, typename Traits::CLayout{});  // m + 16n
}

int main() {
  print_mma<cute::SM80_16x8x16_F32F16F16F32_TN>("float16.a", "float16.b", "float16.c");
  print_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>("bfloat16.a", "bfloat16.b", "bfloat16.c");
  using Load = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
  print_layout("load.source", Load::SrcLayout{});  // in bits
  print_layout("load.target", Load::DstLayout{});
}
