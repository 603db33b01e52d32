// Buffers, conversions and threads.

constexpr int64_t kCacheLine = 64;

// Uninitialised scratch memory on a cache line's boundary.
template <class T>
class Buffer {
 public:
  Buffer() {}
  explicit Buffer(int64_t count) { reserve(count); }

  // Growing discards the contents.
  T* reserve(int64_t count) {
    if (count > capacity_) {
      storage_.reset(new char[count * sizeof(T) + kCacheLine]);
      data_ = reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(storage_.get()) + kCacheLine) & -kCacheLine);
      capacity_ = count;
    }
    return data_;
  }

  T* data() const { return data_; }

 private:
  std::unique_ptr<char[]> storage_;
  T* data_ = nullptr;
  int64_t capacity_ = 0;
};

// A copy with a vector of zeros after it.
__attribute__((noinline)) const char* padded_copy(const char* source, int64_t bytes, Buffer<char>& copy) {
  std::memcpy(copy.reserve(bytes + kVectorBytes), source, bytes);
  store(copy.data() + bytes, U32{});
  return copy.data();
}

// Float32 sums for some outputs: those of a token start at first + token * stride.
struct SumRows {
  float* first;
  int64_t stride;

  float* of(int64_t token) const { return first + token * stride; }
  SumRows from(int64_t output) const { return {first + output, stride}; }
};

// Rows for `load_transposed`, a fixed distance apart.
struct StridedRows {
  const void* first;
  int64_t stride_bytes;

  QL_INLINE const char* operator()(int lane) const {
    return static_cast<const char*>(first) + lane * stride_bytes;
  }
};

// The address may lie past the end of its array, so it is never formed as a pointer into it.
QL_INLINE void prefetch(const void* base, int64_t offset_bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset_bytes));
}

// For data that the first-level cache has no room for yet.
QL_INLINE void prefetch_far(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Calls `body(std::integral_constant<DType, ...>)`, so that loops inside it are free of the choice.
template <class Body>
QL_INLINE void with_dtype(DType dtype, Body body) {
  if (dtype == DType::kFloat16) return body(std::integral_constant<DType, DType::kFloat16>{});
  if (dtype == DType::kBFloat16) return body(std::integral_constant<DType, DType::kBFloat16>{});
  body(std::integral_constant<DType, DType::kFloat32>{});
}

template <DType kDType>
QL_INLINE F32 load_floats(const void* source) {
  if constexpr (kDType == DType::kFloat16) return load_halves(source);
  if constexpr (kDType == DType::kBFloat16) return F32(widen_shorts(source) << 16);
  return load<F32>(source);
}

template <DType kDType>
QL_INLINE void store_floats(void* target, F32 values) {
  if constexpr (kDType == DType::kFloat16) {
    store_halves(target, values);
  } else if constexpr (kDType == DType::kBFloat16) {
    const U32 bits = U32(values), nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    store_shorts(target, values == values ? nearest_even : U32{} + 0x7FC0);
  } else {
    store(target, values);
  }
}

// Calls `body(index, address)` for each vector of `count` elements, without reading past them: the last part
// comes from a copy that is filled up with zeros.
template <int kElementBytes, class Body>
QL_INLINE void for_each_vector(const char* source, int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, source + i * kElementBytes);
  if (i < count) {
    char rest[kLanes * kElementBytes] = {};
    std::memcpy(rest, source + i * kElementBytes, (count - i) * kElementBytes);
    body(i, rest);
  }
}

// Writes whole vectors, so `target` needs room for `count` rounded up; the surplus is zero.
void read_floats(const char* source, DType dtype, int64_t count, float* target) {
  with_dtype(dtype, [&](auto type) {
    for_each_vector<size_of(type)>(source, count, [=](int64_t i, const char* at) {
      store(target + i, load_floats<decltype(type)::value>(at));
    });
  });
}

// Reads whole vectors, and writes exactly `count` elements.
void write_floats(const float* source, int64_t count, DType dtype, char* target) {
  with_dtype(dtype, [&](auto type) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes)
      store_floats<type>(target + i * size_of(type), load<F32>(source + i));
    if (i < count) {
      char rest[kVectorBytes];
      store_floats<type>(rest, load<F32>(source + i));
      std::memcpy(target + i * size_of(type), rest, (count - i) * size_of(type));
    }
  });
}

// Below this many multiply-adds a thread, waking it costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 16;

// Hands out runs of consecutive tasks. Runs shrink as the tasks run out, so threads stream long stretches of
// memory and still end together. No result may depend on which thread computes it.
class TaskQueue {
 public:
  TaskQueue(int64_t tasks, int workers) : tasks_(tasks), workers_(workers) {}

  template <class Body>
  QL_INLINE void drain(Body body) {
    for (int64_t taken = 0; taken < tasks_; taken = next_.load(std::memory_order_relaxed)) {
      const int64_t run = workers_ == 1 ? tasks_ : ceil_div(tasks_ - taken, 2 * workers_);
      const int64_t first = next_.fetch_add(run, std::memory_order_relaxed);
      for (int64_t task = first; task < std::min(first + run, tasks_); ++task) body(task);
    }
  }

 private:
  const int64_t tasks_;
  const int workers_;
  std::atomic<int64_t> next_{0};
};

// Calls `worker(queue)` on as many threads as `work` multiply-adds can keep busy.
template <class Worker>
void in_parallel(int64_t tasks, int64_t work, Worker worker) {
  const int64_t useful = std::min(tasks, work / kWorkPerThread);
  const int workers = useful < 2 ? 1 : int(std::min<int64_t>(useful, thread_count()));
  TaskQueue queue(tasks, workers);
  if (workers == 1) return worker(queue);
  struct Job {
    Worker& worker;
    TaskQueue& queue;
    static void run(void* job) { static_cast<Job*>(job)->worker(static_cast<Job*>(job)->queue); }
  } job{worker, queue};
  run_on_threads(workers, &Job::run, &job);
}
