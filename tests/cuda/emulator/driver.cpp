// A stand-in for libcuda that runs launches on the emulator. It is built against NVIDIA's own cuda.h, so it
// reads the launcher's structures and constants as the real driver does, and it enforces the real driver's
// limits.
#include <cuda.h>

#include <cstring>
#include <mutex>
#include <set>
#include <vector>

#include "machine.h"

struct CUctx_st {};

struct CUfunc_st {
  std::string name;
  emulator::Entry entry;
  unsigned shared_limit = 48 << 10;
};

namespace {

constexpr int kMostSharedBytes = 227 << 10;

CUctx_st primary;
thread_local std::vector<CUcontext> contexts;
thread_local std::string cause;
std::mutex machine;
std::string launches;
emulator::Index last_grid;
std::vector<const void*> last_prefetches;

CUresult refuse(const std::string& message) {
  cause = message;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult need_context() { return contexts.empty() ? refuse("no context is current") : CUDA_SUCCESS; }

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = cause.c_str();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal == 0 ? CUDA_SUCCESS : refuse("there is one device");
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute != CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) return refuse("unknown attribute");
  *value = kMostSharedBytes;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  *context = &primary;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return context == &primary ? CUDA_SUCCESS : refuse("unknown context");
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (CUresult status = need_context()) return status;
  *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

// Every kernel is built in, so a module holds nothing.
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = nullptr;
  return need_context();
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  const auto found = emulator::kernels().find(name);
  if (found == emulator::kernels().end()) return refuse(std::string("there is no kernel ") + name);
  *function = new CUfunc_st{name, found->second};
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return refuse("unknown attribute");
  function->shared_limit = value;
  return value <= kMostSharedBytes ? CUDA_SUCCESS : refuse("too much shared memory");
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream) {
  std::memcpy(reinterpret_cast<void*>(target), reinterpret_cast<const void*>(source), bytes);
  return need_context();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  if (CUresult status = need_context()) return status;
  const emulator::Index grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
  const emulator::Index block = {config->blockDimX, config->blockDimY, config->blockDimZ};
  const unsigned threads = block.x * block.y * block.z;
  if (grid.x - 1 >= 0x7fffffff || grid.y - 1 >= 65535 || grid.z - 1 >= 65535) return refuse("invalid grid");
  if (threads - 1 >= 1024 || threads % 32 || block.z > 64) return refuse("invalid block");
  if (config->sharedMemBytes > function->shared_limit) return refuse("too much shared memory");
  bool overlaps = false;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      return refuse("unknown attribute");
    overlaps = config->attrs[i].value.programmaticStreamSerializationAllowed;
  }
  const std::lock_guard lock(machine);
  launches += function->name + "\n";
  last_grid = grid;
  last_prefetches.clear();
  const std::string fault =
      emulator::run(function->entry, arguments[0], grid, block, config->sharedMemBytes, overlaps);
  return fault.empty() ? CUDA_SUCCESS : refuse(function->name + ": " + fault);
}

// The kernels launched since the last call, a line each.
extern "C" const char* emulator_take_launches() {
  static std::string taken;
  const std::lock_guard lock(machine);
  taken = std::move(launches);
  launches.clear();
  return taken.c_str();
}

void emulator::note_prefetch(const void* source) { last_prefetches.push_back(source); }

extern "C" int emulator_last_grid(int axis) {
  return axis == 0 ? last_grid.x : axis == 1 ? last_grid.y : last_grid.z;
}

extern "C" int emulator_last_prefetches(const void* begin, const void* end) {
  std::set<const void*> distinct(last_prefetches.begin(), last_prefetches.end());
  return std::distance(distinct.lower_bound(begin), distinct.lower_bound(end));
}
