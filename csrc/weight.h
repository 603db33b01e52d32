// Plain views of the op's arguments, free of torch. docs/architecture.md draws the packed layout.
#pragma once

#include <cstdint>

namespace ql {

// These three enums carry the values of their namesakes in the Python package.
enum class DType : int { kFloat16, kBFloat16, kFloat32 };
enum class Offsets : int { kSymmetric, kZeroPoint, kFloat, kCoded };
enum class Activation : int { kNone, kSilu, kGelu, kGeluTanh };

constexpr int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }
constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// A contiguous row-major float matrix. An absent one has no data.
struct Matrix {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;

  int64_t row_bytes() const { return columns * size_of(dtype); }
  char* at(int64_t row, int64_t column = 0) const { return data + (row * columns + column) * size_of(dtype); }
};

// W[n, columns[p]] = scale[n, p / group_size] * level(code[n, p]) - offset[n, p / group_size]
struct Weight {
  const char* qweight = nullptr;
  const char* scales = nullptr;
  const char* qzeros = nullptr;
  const float* table = nullptr;
  const int32_t* columns = nullptr;  // -1 marks padding
  int64_t in_features = 0;
  int64_t out_features = 0;
  int64_t width = 0;  // stored codes per row: a multiple of 32, and of 64 at 2 bits
  int64_t group_size = 0;
  int64_t groups = 0;
  int64_t shared_rows = 1;  // outputs per row of coded coefficients
  int bits = 0;
  Offsets offsets = Offsets::kSymmetric;
  DType scale_dtype = DType::kFloat16;

  int64_t row_bytes() const { return width * bits / 8; }
  bool has_float_offsets() const { return offsets == Offsets::kFloat || offsets == Offsets::kCoded; }
};

// y = x W^T + bias + lora_scale * (x A^T) B^T
struct Projection {
  Weight weight;
  Matrix bias;    // [1, out]
  Matrix lora_a;  // [rank, in]
  Matrix lora_b;  // [out, rank]
  float lora_scale = 1;
};

}  // namespace ql
