// Runs a kernel's threads as fibers, as unkindly as the hardware may:
// - a warp runs alone until a barrier stops it, and blocks, warps and lanes go forward, backward or shuffled;
// - shared memory has its exact size and starts as NaN;
// - an asynchronous copy spoils its target at once, and delivers only when a wait forces it to;
// - tensor cores truncate their terms and their sums.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace emulator {

Index thread_index, block_index, block_size, grid_size;

namespace {

constexpr size_t kStackBytes = 128 << 10;

enum class State { kRunning, kInWarp, kAtBarrier, kDone };

struct Copy {
  u32 address;
  int commit;
  char data[16];
};

struct Access {
  std::string site;
  u32 address;
  int bytes;
};

struct Thread {
  void* resume[5];
  std::unique_ptr<char[]> stack;
  State state;
  Index index;
  std::vector<Copy> copies;
  int commits;
  bool awaited;
  std::vector<Access> accesses;
  // The instruction that the thread has brought to its warp, and its operands.
  void (*instruction)(Thread* lanes);
  const u32 *a, *b;
  void* result;
};

Thread threads[1024];
Thread* current;
void* scheduler[5];
Entry entry;
const void* entry_argument;
std::vector<char> shared;
std::string fault;

int order_seed = 0;  // 0 is forward, 1 backward, and any other shuffles
std::mt19937 generator;
std::string removed_site;
bool counts_conflicts = false;
std::map<std::string, long> conflicts;  // cycles lost, by site
long shuffles = 0;

[[gnu::noipa]] void jump(void** target) { __builtin_longjmp(target, 1); }

[[gnu::noipa]] void switch_to(void** saved, void** target) {
  if (__builtin_setjmp(saved) == 0) jump(target);
}

void pause(State state) {
  current->state = state;
  switch_to(current->resume, scheduler);
}

void report(const std::string& message) {
  if (fault.empty()) fault = message;
}

void thread_main() {
  for (;;) {
    pause(State::kDone);
    entry(entry_argument);
  }
}

// A context starts each fiber, once. Jumps do all later switches, since they need no system call.
[[gnu::noipa]] void create_fiber(Thread& thread) {
  static ucontext_t context;
  thread.stack.reset(new char[kStackBytes]);
  getcontext(&context);
  context.uc_stack = {thread.stack.get(), 0, kStackBytes};
  makecontext(&context, thread_main, 0);
  current = &thread;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

std::vector<u32> ordered(u32 count) {
  std::vector<u32> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (order_seed == 1) std::reverse(order.begin(), order.end());
  if (order_seed > 1) std::shuffle(order.begin(), order.end(), generator);
  return order;
}

Index index_in(Index size, u32 linear) {
  return {linear % size.x, linear / size.x % size.y, linear / size.x / size.y};
}

std::string name_of(Site site) { return std::string(basename(site.file)) + ":" + std::to_string(site.line); }

bool is_removed(Site site) { return !removed_site.empty() && name_of(site) == removed_site; }

char* shared_at(u32 address, int bytes) {
  static char nowhere[16];
  const size_t offset = address - kSharedBase;
  if (address % bytes == 0 && offset + bytes <= shared.size()) return &shared[offset];
  report(std::to_string(bytes) + " bytes of shared memory at " + std::to_string(int(offset)) + " of " +
         std::to_string(shared.size()));
  return nowhere;
}

void record(Site site, u32 address, int bytes) {
  if (counts_conflicts) current->accesses.push_back({name_of(site), address, bytes});
}

// The nth access of each lane at one site makes one request, served 128 bytes' worth of lanes at a time. Each
// further word that a bank must serve costs a cycle.
void count_conflicts(Thread* lanes) {
  std::map<std::tuple<std::string, int, int>, std::vector<u32>> requests;
  for (int lane = 0; lane < 32; ++lane) {
    std::map<std::string, int> seen;
    for (const auto& [site, address, bytes] : lanes[lane].accesses) {
      std::vector<u32>& words = requests[{site, seen[site]++, lane * std::max(bytes, 4) / 128}];
      for (int byte = 0; byte < bytes; byte += 4) words.push_back((address + byte) / 4);
    }
    lanes[lane].accesses.clear();
  }
  for (auto& [key, words] : requests) {
    std::sort(words.begin(), words.end());
    words.erase(std::unique(words.begin(), words.end()), words.end());
    int banks[32] = {};
    for (u32 word : words) ++banks[word % 32];
    conflicts[std::get<0>(key)] += *std::max_element(banks, banks + 32) - 1;
  }
}

void run_warp(Thread* lanes) {
  const std::vector<u32> order = ordered(32);
  for (;;) {
    int arrived = 0;
    for (u32 lane : order) {
      current = &lanes[lane];
      thread_index = current->index;
      if (current->state == State::kRunning) switch_to(scheduler, current->resume);
      arrived += current->state == State::kInWarp;
    }
    if (arrived == 0) break;
    const bool together = arrived == 32 && std::all_of(lanes, lanes + 32, [&](const Thread& lane) {
                            return lane.instruction == lanes[0].instruction;
                          });
    if (together) {
      lanes[0].instruction(lanes);
    } else {
      report("a warp-wide instruction lacks some of its lanes");
    }
    for (u32 lane : order) {
      if (lanes[lane].state == State::kInWarp) lanes[lane].state = State::kRunning;
    }
  }
  if (counts_conflicts) count_conflicts(lanes);
}

void run_block(u32 count, bool overlaps) {
  std::fill(shared.begin(), shared.end(), char(0xff));
  for (u32 i = 0; i < count; ++i) {
    Thread& thread = threads[i];
    if (!thread.stack) create_fiber(thread);
    thread.state = State::kRunning;
    thread.index = index_in(block_size, i);
    thread.copies.clear();
    thread.commits = 0;
    thread.awaited = false;
  }
  for (u32 waiting = count; waiting;) {
    for (u32 warp : ordered(count / 32)) run_warp(threads + 32 * warp);
    waiting = 0;
    for (u32 i = 0; i < count; ++i) {
      if (threads[i].state == State::kAtBarrier) threads[i].state = State::kRunning, ++waiting;
    }
    if (waiting && waiting != count) report("a barrier lacks some of its threads");
  }
  for (u32 i = 0; i < count; ++i) {
    if (!threads[i].copies.empty()) report("a thread ended with copies in flight");
    if (threads[i].awaited != overlaps)
      report("a thread disagrees with its launch on awaiting the previous kernel");
  }
}

void join_warp(void (*instruction)(Thread*), void* result, const u32* a, const u32* b = nullptr) {
  current->instruction = instruction;
  current->result = result;
  current->a = a;
  current->b = b;
  pause(State::kInWarp);
}

float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }

// Published measurements of tensor cores: terms are aligned to the largest and cut off about 24 bits below
// it, and the sum is cut off too. A subnormal factor counts with the smallest normal exponent.
float truncated_sum(const double (&terms)[17], double largest) {
  double sum = 0;
  for (double term : terms) largest = std::max(largest, std::abs(term)), sum += term;
  if (!std::isfinite(sum) || largest == 0) return sum;
  const double step = __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, largest) >> 52 << 52) * 0x1p-24;
  const double steps = 1 / step;
  int total = 0;
  for (double term : terms) total += int(term * steps);
  const double exact = total * step;
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, exact) >> 29 << 29);
}

template <bool kBFloat16>
void multiply(Thread* lanes) {
  double a[16][16], b[8][16];
  for (int lane = 0; lane < 32; ++lane) {
    const int r = lane / 4, k = 2 * (lane % 4);
    for (int i = 0; i < 8; ++i) {
      a[r + 8 * (i / 2 % 2)][k + i % 2 + 8 * (i / 4)] =
          widen(kBFloat16, lanes[lane].a[i / 2] >> 16 * (i % 2));
    }
    for (int i = 0; i < 4; ++i)
      b[r][k + i % 2 + 8 * (i / 2)] = widen(kBFloat16, lanes[lane].b[i / 2] >> 16 * (i % 2));
  }
  for (int lane = 0; lane < 32; ++lane) {
    float* c = static_cast<float*>(lanes[lane].result);
    for (int i = 0; i < 4; ++i) {
      const double *row = a[lane / 4 + 8 * (i / 2)], *column = b[2 * (lane % 4) + i % 2];
      double terms[17], floor = 0;
      for (int k = 0; k < 16; ++k) terms[k] = row[k] * column[k];
      for (int k = 0; k < 16 && !kBFloat16; ++k) floor = std::max(floor, 0x1p-14 * std::abs(column[k]));
      terms[16] = c[i];
      c[i] = truncated_sum(terms, floor);
    }
  }
}

}  // namespace

float widen(bool bfloat16, uint16_t bits) {
  if (bfloat16) return from_bits(u32(bits) << 16);
  const u32 sign = u32(bits >> 15) << 31, rest = u32(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return from_bits(sign | rest | 0x7f800000);
  return from_bits(sign | rest) * 0x1p112f;
}

uint16_t narrow(bool bfloat16, double value) {
  const int mantissa = bfloat16 ? 7 : 10, bias = bfloat16 ? 127 : 15;
  if (std::isnan(value)) return 0x7fff;
  const int64_t exponent =
      std::clamp<int64_t>((__builtin_bit_cast(uint64_t, value) >> 52 & 2047), 1024 - bias, 1024 + bias) -
      1023;
  const double steps = std::abs(value) * __builtin_bit_cast(double, (1023 + mantissa - exponent) << 52);
  // Adding 2^52 rounds to the nearest even integer. A carry out of the mantissa raises the exponent.
  const double bits = (steps + 0x1p52 - 0x1p52) + ((exponent + bias - 1) << mantissa);
  return uint16_t(std::min<double>(bits, (2 * bias + 1) << mantissa)) | std::signbit(value) << 15;
}

void barrier(Site site) {
  if (!is_removed(site)) pause(State::kAtBarrier);
}

void copy_async(u32 address, const void* source) {
  record({"copy", 0}, address, 16);
  Copy& copy = current->copies.emplace_back(Copy{address, current->commits, {}});
  std::memcpy(copy.data, source, 16);
  std::memset(shared_at(address, 16), 0xff, 16);
}

void commit_copies() { ++current->commits; }

void wait_copies(int pending, Site site) {
  if (is_removed(site)) return;
  auto copy = current->copies.begin();
  for (; copy != current->copies.end() && copy->commit < current->commits - pending; ++copy) {
    std::memcpy(shared_at(copy->address, 16), copy->data, 16);
  }
  current->copies.erase(current->copies.begin(), copy);
}

void load_shared(void* value, u32 address, int bytes, Site site) {
  record(site, address, bytes);
  std::memcpy(value, shared_at(address, bytes), bytes);
}

void store_shared(u32 address, const void* value, int bytes, Site site) {
  record(site, address, bytes);
  std::memcpy(shared_at(address, bytes), value, bytes);
}

void load_matrices(u32* words, u32 address, Site site) {
  record(site, address, 16);
  auto instruction = [](Thread* lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int j = 0; j < 4; ++j) {
        const char* row = shared_at(*lanes[8 * j + lane / 4].a, 16);
        std::memcpy(static_cast<u32*>(lanes[lane].result) + j, row + 4 * (lane % 4), 4);
      }
    }
  };
  join_warp(instruction, words, &address);
}

void mma(bool bfloat16, float* c, const u32* a, const u32* b) {
  join_warp(bfloat16 ? multiply<true> : multiply<false>, c, a, b);
}

u32 shuffle(u32 value, int lane) {
  const u32 source = lane & 31;
  u32 result = 0;
  ++shuffles;
  auto instruction = [](Thread* lanes) {
    for (int i = 0; i < 32; ++i) *static_cast<u32*>(lanes[i].result) = *lanes[*lanes[i].b].a;
  };
  join_warp(instruction, &result, &value, &source);
  return result;
}

void await_previous_kernel() {
  if (current->commits) report("copies started before the previous kernel had ended");
  current->awaited = true;
}

std::map<std::string, Entry>& kernels() {
  static std::map<std::string, Entry> entries;
  return entries;
}

std::string run(Entry kernel, const void* argument, Index grid, Index block, u32 shared_bytes,
                bool overlaps) {
  entry = kernel;
  entry_argument = argument;
  grid_size = grid;
  block_size = block;
  shared.resize(shared_bytes);
  fault.clear();
  for (u32 linear : ordered(grid.x * grid.y * grid.z)) {
    block_index = index_in(grid, linear);
    run_block(block.x * block.y * block.z, overlaps);
  }
  return fault;
}

// `removed` is the file and line of a barrier or wait that is to have no effect, or empty.
extern "C" void emulator_configure(int order, const char* removed, bool count_conflicts) {
  generator.seed(order_seed = order);
  removed_site = removed;
  counts_conflicts = count_conflicts;
  conflicts.clear();
}

extern "C" int emulator_take_shuffles() { return std::exchange(shuffles, 0); }

// A line for each site: its name and the cycles lost to conflicts.
extern "C" const char* emulator_conflicts() {
  static std::string text;
  text.clear();
  for (const auto& [site, lost] : conflicts) {
    text += site + " " + std::to_string(lost) + "\n";
  }
  return text.c_str();
}

}  // namespace emulator
