// Checks the op's arguments and turns them into plain views. It reads no tensor's contents, so it serves
// every device. Errors reach Python as ValueError, in the words of quantlinear/ops/operands.py.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "weight.h"

namespace ql {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Operands = std::vector<std::optional<Tensor>>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

constexpr size_t kWeightSlots = 5;      // qweight, scales, qzeros, table, columns
constexpr size_t kProjectionSlots = 8;  // and bias, lora_a, lora_b

inline std::string text(const char* value) { return value; }
inline std::string text(const std::string& value) { return value; }

template <class Number, class = std::enable_if_t<std::is_integral_v<Number>>>
std::string text(Number value) {
  return std::to_string(value);
}

inline std::string text(Shape shape) {
  std::string sizes;
  for (int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + text(size);
  return "[" + sizes + "]";
}

inline std::string text(ScalarType type) {
  switch (type) {
    case ScalarType::Byte:
      return "torch.uint8";
    case ScalarType::Char:
      return "torch.int8";
    case ScalarType::Short:
      return "torch.int16";
    case ScalarType::Int:
      return "torch.int32";
    case ScalarType::Long:
      return "torch.int64";
    case ScalarType::Half:
      return "torch.float16";
    case ScalarType::BFloat16:
      return "torch.bfloat16";
    case ScalarType::Float:
      return "torch.float32";
    case ScalarType::Double:
      return "torch.float64";
    default:
      return torch::headeronly::toString(type);
  }
}

inline std::string text(const std::optional<Tensor>& tensor) {
  return tensor ? text(tensor->sizes()) + " " + text(tensor->scalar_type()) : "none";
}

template <class... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... parts) {
  throw std::invalid_argument((text(parts) + ...));
}

inline DType float_dtype(const char* name, ScalarType type) {
  if (type == ScalarType::Half) return DType::kFloat16;
  if (type == ScalarType::BFloat16) return DType::kBFloat16;
  if (type != ScalarType::Float) refuse(name, " must be float16, bfloat16 or float32, got ", type);
  return DType::kFloat32;
}

// The memory of a tensor, which is replaced by a contiguous copy if need be. The view lives as long as it
// does.
inline char* contiguous_data(Tensor& tensor) {
  int64_t storage_bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &storage_bytes));
  // FSDP and offloaders free a tensor's storage and keep its shape.
  if (storage_bytes == 0 && tensor.numel() > 0)
    refuse("a tensor of shape ", tensor.sizes(), " has no memory: its storage was freed");
  if (!tensor.is_contiguous()) tensor = torch::stable::contiguous(tensor);
  return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
}

// All leading axes count as rows.
inline Matrix read_activations(const char* name, Tensor& tensor, int64_t features) {
  const DType dtype = float_dtype(name, tensor.scalar_type());
  const Shape shape = tensor.sizes();
  if (shape.empty() || shape.back() != features) {
    refuse(name, " must have ", features, " features in its last axis, got ", shape);
  }
  return {contiguous_data(tensor), dtype, tensor.numel() / features, features};
}

inline const char* read_packed(const char* name, std::optional<Tensor>& tensor, bool wanted, Shape shape,
                               ScalarType type) {
  if (!wanted) {
    if (tensor) refuse(name, " must be absent for this format, got ", tensor);
    return nullptr;
  }
  if (!tensor || !tensor->sizes().equals(shape) || tensor->scalar_type() != type) {
    refuse(name, " must be ", shape, " ", type, " for this format, got ", tensor);
  }
  return contiguous_data(*tensor);
}

// `code` is WeightFormat.code.
inline Weight read_weight(std::optional<Tensor>* slots, int64_t code) {
  std::optional<Tensor>&qweight = slots[0], &qzeros = slots[2];
  if (!qweight || qweight->dim() != 2) refuse("qweight must be a matrix, got ", qweight);
  Weight w;
  w.bits = code & 15;
  w.offsets = Offsets(code >> 4 & 3);
  w.scale_dtype = DType(code >> 6 & 3);
  const int64_t codebook = code >> 8 & 3;
  w.group_size = code >> 10 & ((1 << 26) - 1);
  w.in_features = code >> 36;
  const bool known_bits = w.bits == 2 || w.bits == 3 || w.bits == 4 || w.bits == 8;
  const bool known_table = codebook == 0 || (codebook < 3 && w.bits == 4 && w.offsets == Offsets::kSymmetric);
  if (!known_bits || !known_table || w.scale_dtype > DType::kFloat32 || w.in_features < 1 ||
      w.group_size < 1 || w.group_size % 8) {
    refuse(code, " is not the code of a weight format");
  }

  const bool permuted = slots[4].has_value();
  w.out_features = qweight->size(0);
  w.width = qweight->size(1) * 32 / w.bits;
  const int64_t used = permuted && w.width > w.in_features ? w.width : w.in_features;
  if (w.out_features < 1) refuse("out_features must be at least 1, got ", w.out_features);
  if (w.width != round_up(used, w.bits == 2 ? 64 : 32) || w.group_size > w.width) {
    refuse(w.in_features, " inputs at ", w.bits, " bits are not stored in rows of ", w.width, " codes");
  }
  w.groups = ceil_div(w.width, w.group_size);
  const bool coded = w.offsets == Offsets::kCoded;
  if (coded && qzeros && qzeros->dim() > 0) {
    const int64_t rows = qzeros->size(0);
    if (rows < 1 || w.out_features % rows) {
      refuse(rows, " rows of qzeros do not divide ", w.out_features, " outputs");
    }
    w.shared_rows = w.out_features / rows;
  }

  const ScalarType words = ScalarType::Int, bytes = ScalarType::Byte;
  const ScalarType floats = w.scale_dtype == DType::kFloat32 ? words : ScalarType::Short;
  w.qweight = read_packed("qweight", qweight, true, {w.out_features, w.row_bytes() / 4}, words);
  w.scales = read_packed("scales", slots[1], true, {w.out_features, w.groups}, coded ? bytes : floats);
  w.qzeros = read_packed("qzeros", qzeros, w.offsets != Offsets::kSymmetric,
                         {w.out_features / w.shared_rows, coded ? 4 * w.groups : w.groups},
                         w.offsets == Offsets::kZeroPoint ? bytes : floats);
  w.table = reinterpret_cast<const float*>(read_packed("table", slots[3], codebook != 0, {16}, words));
  w.columns = reinterpret_cast<const int32_t*>(read_packed("columns", slots[4], permuted, {w.width}, words));
  return w;
}

inline Matrix read_dense(const char* name, std::optional<Tensor>& tensor, Shape shape) {
  if (!tensor) return {};
  if (!tensor->sizes().equals(shape)) refuse(name, " must be ", shape, ", got ", tensor);
  const DType dtype = float_dtype(name, tensor->scalar_type());
  return {contiguous_data(*tensor), dtype, shape.size() == 2 ? shape[0] : 1, shape.back()};
}

inline void check_count(const Operands& operands, size_t formats, size_t slots) {
  if (formats == 0 || operands.size() != formats * slots) {
    refuse("expected ", slots, " operands for each of ", formats, " formats, got ", operands.size());
  }
}

// The caller reads x with `read_activations`; this checks that every weight takes its width.
inline std::vector<Projection> read_projections(Tensor& x, Operands& operands,
                                                const std::vector<int64_t>& formats,
                                                const std::vector<double>& lora_scales, int64_t activation) {
  check_count(operands, formats.size(), kProjectionSlots);
  if (lora_scales.size() != formats.size()) {
    refuse("expected ", formats.size(), " LoRA scales, got ", lora_scales.size());
  }
  std::vector<Projection> projections(formats.size());
  for (size_t i = 0; i < formats.size(); ++i) {
    std::optional<Tensor>* slots = &operands[i * kProjectionSlots];
    Projection& p = projections[i];
    const Weight& w = p.weight = read_weight(slots, formats[i]);
    if (i > 0) read_activations("x", x, w.in_features);
    std::optional<Tensor>&lora_a = slots[6], &lora_b = slots[7];
    if (lora_a.has_value() != lora_b.has_value()) refuse("lora_a and lora_b must be given together");
    const int64_t rank = lora_a && lora_a->dim() > 0 && lora_a->size(0) > 0 ? lora_a->size(0) : 1;
    p.bias = read_dense("bias", slots[5], {w.out_features});
    p.lora_a = read_dense("lora_a", lora_a, {rank, w.in_features});
    p.lora_b = read_dense("lora_b", lora_b, {w.out_features, rank});
    p.lora_scale = float(lora_scales[i]);
  }
  if (activation < 0 || activation > int(Activation::kGeluTanh))
    refuse(activation, " is not a valid Activation");
  std::vector<int64_t> widths;
  if (activation != 0) {
    for (const Projection& p : projections) widths.push_back(p.weight.out_features);
    if (widths.size() != 2 || widths[0] != widths[1]) {
      refuse("a gated activation needs two weights with equal outputs, got ", Shape(widths));
    }
  }
  return projections;
}

// A new contiguous tensor on `like`'s device. It skips the boxed dispatch of torch::stable::new_empty, which
// takes as long as a small layer.
inline Tensor new_tensor(const Tensor& like, Shape shape, int32_t dtype) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * (shape[axis] > 0 ? shape[axis] : 1);
  }
  int32_t device_type, device_index;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(like.get(), &device_index));
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype, device_type, device_index,
                               &handle) != AOTI_TORCH_SUCCESS) {
    // The stable interface hides the cause. quantlinear/kernels/cuda/backend.py reads this size to find it.
    const int64_t bytes = shape[0] * strides[0] * aoti_torch_dtype_element_size(dtype);
    throw std::runtime_error("torch could not allocate " + text(bytes) + " bytes for shape " + text(shape));
  }
  return Tensor(handle);
}

inline int32_t dtype_handle(DType dtype) {
  if (dtype == DType::kFloat32) return aoti_torch_dtype_float32();
  return dtype == DType::kFloat16 ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16();
}

// Shaped as `like`, but for its last axis.
inline Tensor new_result(const Tensor& like, DType dtype, int64_t features) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape.back() = features;
  return new_tensor(like, shape, dtype_handle(dtype));
}

}  // namespace ql
