// Registers the CPU kernels with the ops that quantlinear/ops/registry.py defines.
#include <torch/csrc/stable/library.h>

#include "../operands.h"
#include "kernels.h"

namespace ql::cpu {

int thread_count() { return torch::stable::get_num_threads(); }

void run_on_threads(int workers, void (*work)(void*), void* context) {
  torch::stable::parallel_for(0, workers, 1, [&](int64_t, int64_t) { work(context); });
}

namespace {

std::atomic<int64_t> selected_path{0};

const Kernels& kernels() { return *available_kernels()[selected_path.load(std::memory_order_relaxed)]; }

void check_columns(const Weight& w) {
  if (!w.columns) return;
  int32_t lowest = 0, highest = 0;
  for (int64_t p = 0; p < w.width; ++p) {
    lowest = std::min(lowest, w.columns[p]);
    highest = std::max(highest, w.columns[p]);
  }
  if (lowest < -1 || highest >= w.in_features) {
    refuse("columns must be from -1 to ", w.in_features - 1, ", found ", lowest < -1 ? lowest : highest);
  }
}

// Any tensor on another device would have sent the call to that device's dispatch key, so all are on the CPU.
std::vector<Tensor> linear_forward(Tensor& x, Operands& operands, std::vector<int64_t>& formats,
                                   std::vector<double>& lora_scales, int64_t activation) {
  const std::vector<Projection> projections = read_projections(x, operands, formats, lora_scales, activation);
  const Matrix input = read_activations("x", x, projections[0].weight.in_features);
  for (const Projection& p : projections) check_columns(p.weight);
  std::vector<Tensor> results;
  std::vector<Matrix> outputs;
  for (size_t i = 0; i < (activation ? 1 : projections.size()); ++i) {
    const int64_t features = projections[i].weight.out_features;
    results.push_back(new_result(x, input.dtype, features));
    outputs.push_back({contiguous_data(results.back()), input.dtype, input.rows, features});
  }
  if (input.rows > 0) kernels().forward(input, projections, Activation(activation), outputs);
  return results;
}

Tensor linear_single(Tensor& x, Tensor& qweight, Tensor& scales, std::optional<Tensor>& qzeros,
                     std::optional<Tensor>& table, std::optional<Tensor>& columns,
                     std::optional<Tensor>& bias, int64_t format) {
  Operands operands{qweight, scales, qzeros, table, columns, bias, std::nullopt, std::nullopt};
  std::vector<int64_t> formats{format};
  std::vector<double> lora_scales{1};
  return linear_forward(x, operands, formats, lora_scales, 0)[0];
}

Tensor linear_backward(std::vector<Tensor>& grads, Operands& operands, std::vector<int64_t>& formats) {
  check_count(operands, formats.size(), kWeightSlots);
  if (grads.size() != formats.size()) refuse("expected ", formats.size(), " gradients, got ", grads.size());
  std::vector<Weight> weights;
  std::vector<Matrix> inputs;
  for (size_t i = 0; i < formats.size(); ++i) {
    const Weight& w = weights.emplace_back(read_weight(&operands[i * kWeightSlots], formats[i]));
    check_columns(w);
    inputs.push_back(read_activations("grad", grads[i], w.out_features));
    const Shape first = grads[0].sizes(), shape = grads[i].sizes();
    if (inputs[i].dtype != inputs[0].dtype ||
        !std::equal(first.begin(), first.end() - 1, shape.begin(), shape.end() - 1)) {
      refuse("gradients must agree in all but their last axis, got ", std::optional(grads[0]), " and ",
             std::optional(grads[i]));
    }
    if (w.in_features != weights[0].in_features) {
      refuse("weights must share their inputs, got ", weights[0].in_features, " and ", w.in_features);
    }
  }
  Tensor result = new_result(grads[0], inputs[0].dtype, weights[0].in_features);
  const Matrix grad_x{contiguous_data(result), inputs[0].dtype, inputs[0].rows, weights[0].in_features};
  if (grad_x.rows > 0) kernels().backward(inputs, weights, grad_x);
  return result;
}

Tensor dequantize(Operands& operands, int64_t format, ScalarType type) {
  check_count(operands, 1, kWeightSlots);
  const Weight w = read_weight(operands.data(), format);
  check_columns(w);
  const DType dtype = float_dtype("dtype", type);
  Tensor result = new_tensor(*operands[0], {w.out_features, w.in_features}, dtype_handle(dtype));
  kernels().dequantize(w, {contiguous_data(result), dtype, w.out_features, w.in_features});
  return result;
}

std::string describe(Operands& operands, int64_t format, ScalarType type, int64_t tokens) {
  check_count(operands, 1, kWeightSlots);
  const Weight w = read_weight(operands.data(), format);
  return text(kernels().name) + " " + kernels().describe(w, float_dtype("dtype", type), tokens);
}

std::string paths() {
  std::string names;
  for (const Kernels* path : available_kernels()) names += text(path->name) + " ";
  return names;
}

int64_t select_path(int64_t index) {
  if (index < 0 || index >= int64_t(available_kernels().size())) refuse("there is no CPU path ", index);
  return selected_path.exchange(index);
}

bool assume_spare_adders(bool value) { return has_spare_adders.exchange(value); }

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(quantlinear, CPU, m) {
  m.impl("linear_forward", TORCH_BOX(&linear_forward));
  m.impl("linear_single", TORCH_BOX(&linear_single));
  m.impl("linear_backward", TORCH_BOX(&linear_backward));
  m.impl("dequantize", TORCH_BOX(&dequantize));
}

STABLE_TORCH_LIBRARY(quantlinear_cpu, m) {
  m.def("describe(Tensor?[] operands, int format, ScalarType dtype, int rows) -> str");
  m.def("paths() -> str");
  m.def("select_path(int index) -> int");
  m.def("assume_spare_adders(bool value) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(quantlinear_cpu, CompositeExplicitAutograd, m) {
  m.impl("describe", TORCH_BOX(&describe));
  m.impl("paths", TORCH_BOX(&paths));
  m.impl("select_path", TORCH_BOX(&select_path));
  m.impl("assume_spare_adders", TORCH_BOX(&assume_spare_adders));
}

}  // namespace ql::cpu
