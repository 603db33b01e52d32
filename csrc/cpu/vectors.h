// Vector types of kLanes 32-bit lanes. Like the headers in kernel_set.h, this is included once per
// instruction set, inside that set's namespace.

constexpr int kVectorBytes = 4 * kLanes;

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef int32_t I32 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef int16_t I16 __attribute__((vector_size(kVectorBytes)));

template <class T>
QL_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
QL_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

QL_INLINE F32 splat(float value) { return value - F32{}; }
QL_INLINE F32 to_float(I32 values) { return __builtin_convertvector(values, F32); }
QL_INLINE F32 to_float(U32 small_values) { return to_float(I32(small_values)); }

// Sixteen bytes of a row, of which only the first kBytes are read.
template <int kBytes, class Unit>
QL_INLINE Unit load_unit(const char* source) {
  if constexpr (kBytes == 16) return load<Unit>(source);
  typedef uint64_t Halves __attribute__((vector_size(16)));
  return Unit(Halves{load<uint64_t>(source), load<uint32_t>(source + 8)});
}
