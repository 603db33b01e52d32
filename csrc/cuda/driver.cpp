#include "driver.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>

namespace ql::cuda {
namespace {

// These restate cuda.h. The tests' stand-in driver is built against the real header, which holds them to it.
constexpr int kDeviceMostSharedBytes = 97;
constexpr int kFunctionMostSharedBytes = 8;
constexpr int kProgrammaticStreamSerialization = 6;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

void* open_library(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(std::string("cannot open the CUDA driver: ") + dlerror());
  return library;
}

// A function of the driver. Calling it turns a failure into an exception.
template <class... Parameters>
struct Function {
  Function(void* library, const char* name)
      : library(library), name(name), unchecked(reinterpret_cast<decltype(unchecked)>(dlsym(library, name))) {
    if (!unchecked) throw std::runtime_error(std::string("the CUDA driver is too old: it lacks ") + name);
  }

  void operator()(Parameters... arguments) const {
    const int status = unchecked(arguments...);
    if (status == 0) return;
    const char* cause = nullptr;
    Function<int, const char**>(library, "cuGetErrorString").unchecked(status, &cause);
    throw std::runtime_error(std::string(name) + " failed: " + (cause ? cause : std::to_string(status)));
  }

  void* library;
  const char* name;
  int (*unchecked)(Parameters...);
};

}  // namespace

struct Driver {
  explicit Driver(const std::string& name) : library(open_library(name)) { initialize(0); }

  void* library;
  Function<unsigned> initialize{library, "cuInit"};
  Function<int*, int> get_device{library, "cuDeviceGet"};
  Function<int*, int, int> get_device_attribute{library, "cuDeviceGetAttribute"};
  Function<void**, int> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Function<void**> get_context{library, "cuCtxGetCurrent"};
  Function<void*> push_context{library, "cuCtxPushCurrent_v2"};
  Function<void**> pop_context{library, "cuCtxPopCurrent_v2"};
  Function<void**, const void*> load_module{library, "cuModuleLoadData"};
  Function<void**, void*, const char*> get_function{library, "cuModuleGetFunction"};
  Function<void*, int, int> set_function_attribute{library, "cuFuncSetAttribute"};
  Function<const LaunchConfig*, void*, const void**, void**> launch{library, "cuLaunchKernelEx"};
  Function<void*, const void*, size_t, void*> copy{library, "cuMemcpyDtoDAsync_v2"};
};

Kernel load_kernel(const std::string& library, int device, const void* image, const std::string& symbol) {
  static std::mutex mutex;
  static auto& drivers =
      *new std::map<std::string, Driver>;  // other threads may launch while the process exits
  const std::lock_guard lock(mutex);
  const Driver& driver = drivers.try_emplace(library, library).first->second;

  Kernel kernel = {&driver, nullptr, nullptr};
  int handle, shared_bytes;
  void* module;
  driver.get_device(&handle, device);
  driver.retain_context(&kernel.context, handle);
  const Queue current(kernel, nullptr, false);
  driver.load_module(&module, image);
  driver.get_function(&kernel.function, module, symbol.c_str());
  // Past 48 KiB a kernel must opt in. This sets only the limit; each launch takes what it asks for.
  driver.get_device_attribute(&shared_bytes, kDeviceMostSharedBytes, handle);
  driver.set_function_attribute(kernel.function, kFunctionMostSharedBytes, shared_bytes);
  return kernel;
}

Queue::Queue(const Kernel& kernel, void* stream, bool overlaps)
    : driver_(*kernel.driver), stream_(stream), overlaps_(overlaps) {
  void* current;
  driver_.get_context(&current);
  pushed_ = current != kernel.context;
  if (pushed_) driver_.push_context(kernel.context);
}

Queue::~Queue() {
  void* popped;
  if (pushed_) driver_.pop_context.unchecked(&popped);
}

void Queue::launch(const Kernel& kernel, Extent grid, Extent block, int64_t shared_bytes,
                   const void* argument) const {
  LaunchAttribute overlap = {kProgrammaticStreamSerialization, {1}};
  const LaunchConfig config = {{unsigned(grid.x), unsigned(grid.y), unsigned(grid.z)},
                               {unsigned(block.x), unsigned(block.y), unsigned(block.z)},
                               unsigned(shared_bytes),
                               stream_,
                               &overlap,
                               overlaps_};
  driver_.launch(&config, kernel.function, &argument, nullptr);
}

void Queue::copy(void* target, const void* source, size_t bytes) const {
  driver_.copy(target, source, bytes, stream_);
}

}  // namespace ql::cuda
