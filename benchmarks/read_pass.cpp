// Reads every byte once, on every thread, as fast as the machine allows.
#include <cstdint>
#include <cstring>

typedef uint64_t Half __attribute__((vector_size(32)));

extern "C" uint64_t read_pass(const char* data, int64_t bytes, int threads) {
  uint64_t checksum = 0;
#pragma omp parallel for num_threads(threads) reduction(^ : checksum)
  for (int thread = 0; thread < threads; ++thread) {
    const int64_t lines = bytes / 64;
    Half seen{};
    for (int64_t line = lines * thread / threads; line < lines * (thread + 1) / threads; ++line) {
      __builtin_prefetch(data + 64 * line + 4096);
      Half first, second;
      std::memcpy(&first, data + 64 * line, 32);
      std::memcpy(&second, data + 64 * line + 32, 32);
      seen |= first ^ second;
    }
    checksum ^= seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
  }
  return checksum;
}
