// Reads every byte once, on every thread, as fast as the machine allows.
#include <cstdint>
#include <cstring>

typedef uint64_t HalfLine __attribute__((vector_size(32)));

// A core reaches its full bandwidth only on several streams at once.
constexpr int kStreams = 8;

extern "C" uint64_t read_pass(const char* data, int64_t bytes, int threads) {
  const int64_t stream_bytes = bytes / threads / kStreams / 64 * 64;
  uint64_t checksum = 0;
#pragma omp parallel for num_threads(threads) reduction(^ : checksum)
  for (int thread = 0; thread < threads; ++thread) {
    HalfLine seen{};
    for (int64_t at = 0; at < stream_bytes; at += 64) {
      for (int stream = 0; stream < kStreams; ++stream) {
        const char* line = data + (thread * kStreams + stream) * stream_bytes + at;
        __builtin_prefetch(line + 1024);
        HalfLine first, second;
        std::memcpy(&first, line, 32);
        std::memcpy(&second, line + 32, 32);
        seen |= first ^ second;
      }
    }
    checksum ^= seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
  }
  return checksum;
}
