// Vector types of kLanes 32-bit lanes. Like the headers in kernel_set.h, this is included once per
// instruction set, inside that set's namespace.

constexpr int kVectorBytes = 4 * kLanes;

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef int32_t I32 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef uint16_t U16 __attribute__((vector_size(kVectorBytes)));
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

template <int kBytes>
QL_INLINE void copy_vectors(char* target, const char* source) {
  constexpr int kWhole = kBytes / kVectorBytes * kVectorBytes;
  QL_UNROLL for (int at = 0; at < kWhole; at += kVectorBytes) store(target + at, load<U32>(source + at));
  std::memcpy(target + kWhole, source + kWhole, kBytes - kWhole);
}

QL_INLINE F32 splat(float value) { return value - F32{}; }
QL_INLINE F32 to_float(I32 values) { return __builtin_convertvector(values, F32); }
QL_INLINE F32 to_float(U32 small_values) { return to_float(I32(small_values)); }

// For `largest` of 0 or more. NaN counts as larger than any number.
QL_INLINE F32 larger_magnitude(F32 largest, F32 values) {
  const I32 magnitude = I32(values) & 0x7FFFFFFF;  // these order as the floats do
  return F32(magnitude > I32(largest) ? magnitude : I32(largest));
}

QL_INLINE U32 add_shorts(U32 a, U32 b) { return U32(U16(a) + U16(b)); }

// Keeps the compiler from loading a value again for each use, or from putting off the step that made it.
QL_INLINE U32 in_register(U32 value) {
#if defined(__x86_64__) && !defined(QL_PLAIN)
  asm("" : "+v"(value));
#endif
  return value;
}

QL_INLINE I32 lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(kNumbers);
}

// Sixteen bytes of a row, of which only the first kBytes are read.
template <int kBytes, class Unit>
QL_INLINE Unit load_unit(const char* source) {
  if constexpr (kBytes == 16) return load<Unit>(source);
  typedef uint64_t Halves __attribute__((vector_size(16)));
  return Unit(Halves{load<uint64_t>(source), load<uint32_t>(source + 8)});
}
