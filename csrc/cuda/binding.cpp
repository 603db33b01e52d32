// The ops behind quantlinear/kernels/cuda/backend.py. Python compiles and plans; once a call has passed its
// first-use check, its plan is kept here, and `replay` runs later calls of the same signature without Python.
#include <dlfcn.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>

#include "../operands.h"
#include "launch.h"

namespace ql::cuda {
namespace {

using Numbers = std::vector<int64_t>;

// Tensors on the CPU count as this device. Only the tests' stand-in driver loads kernels there.
constexpr int kHost = -1;
constexpr size_t kMostPlans = 1 << 14;

struct Registry {
  std::mutex mutex;
  std::vector<std::pair<int, Kernel>> kernels;  // with their devices
  std::map<Numbers, std::shared_ptr<const Plan>> plans;
  int64_t most_rows = 0;  // of any kept plan
};

Registry& registry = *new Registry;  // other threads may launch while the process exits

int device_of(const Tensor& tensor) {
  if (!tensor.is_cuda() && !tensor.is_cpu()) refuse("the CUDA kernels take tensors on a CUDA device");
  return tensor.is_cuda() ? tensor.get_device_index() : kHost;
}

void check_devices(const Operands& operands, int device) {
  for (const std::optional<Tensor>& tensor : operands) {
    if (tensor && device_of(*tensor) != device) refuse("the tensors of one call must be on one device");
  }
}

// CPU builds of torch lack the function, so it cannot be linked.
void* current_stream(int device) {
  if (device == kHost) return nullptr;
  static const auto query = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) throw std::runtime_error("this build of torch does not tell its current CUDA stream");
    return reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(symbol);
  }();
  void* stream;
  TORCH_ERROR_CODE_CHECK(query(device, &stream));
  return stream;
}

int64_t load(const std::string& driver, int64_t device, const Tensor& image, const std::string& symbol) {
  if (!image.is_cpu() || !image.is_contiguous()) refuse("a kernel's image must be contiguous CPU memory");
  const Kernel kernel = load_kernel(driver, std::max<int>(device, 0), image.const_data_ptr(), symbol);
  const std::lock_guard lock(registry.mutex);
  registry.kernels.emplace_back(device, kernel);
  return registry.kernels.size() - 1;
}

Kernel find_kernel(int64_t index, int device) {
  const std::lock_guard lock(registry.mutex);
  if (size_t(index) >= registry.kernels.size() || registry.kernels[index].first != device) {
    refuse("kernel ", index, " is not loaded on device ", device);
  }
  return registry.kernels[index].second;
}

// The numbers are in the order of the structures' fields, as backend.py lists them. An unused kernel is -1.
Plan read_plan(const Numbers& numbers, int device, size_t projections) {
  size_t read = 0;
  auto next = [&] { return int(numbers.at(read++)); };
  auto next_kernel = [&] {
    const int index = next();
    return index < 0 ? Kernel{} : find_kernel(index, device);
  };
  Plan plan = {next_kernel(), next_kernel(), next() != 0, {}};
  for (size_t first = 0; first < projections; first += plan.steps.back().count) {
    Step step = {find_kernel(next(), device), int(first)};
    Schedule& s = step.schedule;
    for (int* field :
         {&step.count, &step.tiles, &step.row_warps, &step.k_warps, &step.splits, &step.finishes,
          &step.pregathers, &step.shared_bytes, &s.stages, &s.split_stages, &s.epoch_stages, &s.span_shift,
          &s.gathers, &s.paired, &s.x_planes, &s.codes_at, &s.x_at, &s.statistics_at}) {
      *field = next();
    }
    if (step.count < 1 || first + step.count > projections) refuse("the plan is not one of this call");
    plan.steps.push_back(step);
  }
  return plan;
}

ForwardCall read_call(Tensor& x, Operands& operands, const Numbers& formats,
                      const std::vector<double>& lora_scales, int64_t activation) {
  ForwardCall call = {
      {}, read_projections(x, operands, formats, lora_scales, activation), Activation(activation)};
  call.x = read_activations("x", x, call.projections[0].weight.in_features);
  if (call.x.dtype == DType::kFloat32 || call.x.rows == 0 || formats.size() > kMostSegments) {
    refuse("the CUDA matmul takes rows of 16-bit floats and at most ", kMostSegments, " weights");
  }
  check_devices(operands, device_of(x));
  for (size_t i = 0; i < formats.size(); ++i) call.codebooks[i] = formats[i] >> 8 & 3;
  return call;
}

// All that a plan and a first-use check depend on.
Numbers signature(const ForwardCall& call, const Numbers& formats, int device) {
  auto kind = [](const Matrix& matrix) { return matrix.data ? int64_t(matrix.dtype) : -1; };
  Numbers key = {device, int64_t(call.x.dtype), call.x.rows, int64_t(call.activation)};
  key.reserve(key.size() + 9 * formats.size());
  for (size_t i = 0; i < formats.size(); ++i) {
    const Projection& p = call.projections[i];
    const Weight& w = p.weight;
    key.insert(key.end(), {formats[i], w.out_features, w.width, w.shared_rows, w.columns != nullptr,
                           kind(p.bias), kind(p.lora_a), kind(p.lora_b), p.lora_a.rows});
  }
  return key;
}

std::vector<Tensor> run(const Plan& plan, ForwardCall& call, const Tensor& x) {
  std::vector<Tensor> results, scratch;
  for (size_t i = 0; i < (call.activation == Activation::kNone ? call.projections.size() : 1); ++i) {
    results.push_back(new_result(x, call.x.dtype, call.projections[i].weight.out_features));
    call.results[i] = contiguous_data(results.back());
  }
  // Scratch goes back to torch's allocator on return, which reuses it only for later work on this stream.
  launch_forward(plan, call, current_stream(device_of(x)), [&](int64_t bytes) {
    return contiguous_data(scratch.emplace_back(new_tensor(x, {bytes}, aoti_torch_dtype_uint8())));
  });
  return results;
}

std::vector<Tensor> forward(Tensor& x, Operands& operands, const Numbers& formats,
                            const std::vector<double>& lora_scales, int64_t activation,
                            const Numbers& numbers, bool keep) {
  ForwardCall call = read_call(x, operands, formats, lora_scales, activation);
  const auto plan = std::make_shared<const Plan>(read_plan(numbers, device_of(x), formats.size()));
  if (keep) {
    const std::lock_guard lock(registry.mutex);
    if (registry.plans.size() >= kMostPlans) registry.plans.clear();
    registry.plans[signature(call, formats, device_of(x))] = plan;
    registry.most_rows = std::max(registry.most_rows, call.x.rows);
  }
  return run(*plan, call, x);
}

// Returns nothing for a call without a kept plan, or one that fails: the op then runs it, and raises as
// usual.
std::vector<Tensor> replay(Tensor& x, Operands& operands, const Numbers& formats,
                           const std::vector<double>& lora_scales, int64_t activation) try {
  std::unique_lock lock(registry.mutex);
  const int64_t most_rows = registry.most_rows;
  lock.unlock();
  if (x.dim() == 0 || x.numel() > most_rows * x.size(x.dim() - 1) || x.element_size() != 2 ||
      formats.size() > kMostSegments) {
    return {};
  }
  ForwardCall call = read_call(x, operands, formats, lora_scales, activation);
  const Numbers key = signature(call, formats, device_of(x));
  lock.lock();
  const auto found = registry.plans.find(key);
  if (found == registry.plans.end()) return {};
  const std::shared_ptr<const Plan> plan = found->second;
  lock.unlock();
  return run(*plan, call, x);
} catch (const std::exception&) {
  return {};
}

void forget() {
  const std::lock_guard lock(registry.mutex);
  registry.plans.clear();
  registry.most_rows = 0;
}

Tensor dequantize(Operands& operands, int64_t format, ScalarType type, int64_t kernel) {
  check_count(operands, 1, kWeightSlots);
  const Weight w = read_weight(operands.data(), format);
  const DType dtype = float_dtype("dtype", type);
  const int device = device_of(*operands[0]);
  check_devices(operands, device);
  Tensor result = new_tensor(*operands[0], {w.out_features, w.in_features}, dtype_handle(dtype));
  const Matrix dense = {contiguous_data(result), dtype, w.out_features, w.in_features};
  launch_dequantize(find_kernel(kernel, device), w, dense, current_stream(device));
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY(quantlinear_cuda, m) {
  m.def("load(str driver, int device, Tensor image, str symbol) -> int");
  m.def(
      "forward(Tensor x, Tensor?[] operands, int[] formats, float[] lora_scales, int activation, int[] plan, "
      "bool keep) -> Tensor[]");
  m.def(
      "replay(Tensor x, Tensor?[] operands, int[] formats, float[] lora_scales, int activation) -> Tensor[]");
  m.def("forget() -> ()");
  m.def("dequantize(Tensor?[] operands, int format, ScalarType dtype, int kernel) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(quantlinear_cuda, CompositeExplicitAutograd, m) {
  m.impl("load", TORCH_BOX(&load));
  m.impl("forward", TORCH_BOX(&forward));
  m.impl("replay", TORCH_BOX(&replay));
  m.impl("forget", TORCH_BOX(&forget));
  m.impl("dequantize", TORCH_BOX(&dequantize));
}

}  // namespace ql::cuda
