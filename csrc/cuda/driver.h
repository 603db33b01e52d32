// The few calls of the CUDA driver that launching takes. It is opened at run time, so building needs no CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace ql::cuda {

struct Driver;

// A kernel that is loaded on one device, until the process ends.
struct Kernel {
  const Driver* driver;
  void* context;  // the device's primary context, which torch uses too
  void* function;
};

struct Extent {
  int64_t x = 1, y = 1, z = 1;
};

// `library` is the driver's name or path.
Kernel load_kernel(const std::string& library, int device, const void* image, const std::string& symbol);

// Queues work on a stream. While it lives, the kernel's context is current, whichever device the thread was
// on.
class Queue {
 public:
  // With `overlaps`, each launch may start before the previous one has ended.
  Queue(const Kernel& kernel, void* stream, bool overlaps);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  void launch(const Kernel& kernel, Extent grid, Extent block, int64_t shared_bytes,
              const void* argument) const;
  void copy(void* target, const void* source, size_t bytes) const;

 private:
  const Driver& driver_;
  void* stream_;
  bool overlaps_, pushed_;
};

}  // namespace ql::cuda
