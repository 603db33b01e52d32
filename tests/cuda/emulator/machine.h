// The emulated GPU, as the kernels' wrappers and the stand-in driver see it.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace emulator {

using u32 = uint32_t;

struct Index {
  u32 x, y, z;
};

// Of the thread that is running.
extern Index thread_index, block_index, block_size, grid_size;

// Where in the kernels' source an instruction stands.
struct Site {
  const char* file;
  int line;
};

void barrier(Site site);
void wait_copies(int pending, Site site);
void commit_copies();
void note_prefetch(const void* source);
void copy_async(u32 address, const void* source);  // of 16 bytes
void load_shared(void* value, u32 address, int bytes, Site site);
void store_shared(u32 address, const void* value, int bytes, Site site);
void load_matrices(u32* words, u32 address, Site site);
void mma(bool bfloat16, float* c, const u32* a, const u32* b);
u32 shuffle(u32 value, int lane);
void await_previous_kernel();

float widen(bool bfloat16, uint16_t bits);
uint16_t narrow(bool bfloat16, double value);

constexpr u32 kSharedBase = 1024;

using Entry = void (*)(const void* argument);
std::map<std::string, Entry>& kernels();

// Returns what went wrong, or an empty string.
std::string run(Entry kernel, const void* argument, Index grid, Index block, u32 shared_bytes, bool overlaps);

}  // namespace emulator
