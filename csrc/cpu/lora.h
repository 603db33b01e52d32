// lora_scale * (x A^T) B^T for the projections of one call.
//
// A round of the threads takes as long as a small layer, so the products with A have none of their own: each
// thread starts by taking what is left of them, and B waits only for those that others have begun.

class LoraProducts {
 public:
  LoraProducts(const Matrix& x, const std::vector<Projection>& projections)
      : projections_(projections), task_rows_(x.rows <= kDenseRowTokens ? 2 * kStreams : kPanelRows) {
    for (size_t i = 0; i < projections.size(); ++i) {
      const int64_t rank = projections[i].lora_a.rows;
      if (rank == 0) continue;
      hidden_.resize(projections.size());
      hidden_[i] = prepare_dense({nullptr, DType::kFloat32, x.rows, rank});
      for (int64_t row = 0; row < rank; row += task_rows_) tasks_.push_back({i, row});
      // Reading a float from memory takes as long as sixteen multiply-adds on packed weights.
      work_ += (x.rows + 16) * rank * x.columns;
    }
    if (!tasks_.empty()) x_ = prepare_dense(x);
  }

  int64_t work() const { return work_; }

  // Every thread calls this before `add`.
  void apply_a() noexcept {
    for (size_t index;
         !tasks_.empty() && (index = taken_.fetch_add(1, std::memory_order_relaxed)) < tasks_.size();) {
      const auto [projection, row] = tasks_[index];
      const Projection& p = projections_[projection];
      const int rows = std::min(task_rows_, p.lora_a.rows - row);
      const SumRows sums{
          reinterpret_cast<float*>(hidden_[projection].values(0, row / kPanelDepth)) + row % kPanelDepth,
          kPanelDepth};
      prefetch_dense_rows(p.lora_a, row, rows);
      multiply_dense(p.lora_a, x_, row, rows, sums);
      for (int64_t t = 0; t < x_.tokens(); ++t) {
        for (int r = 0; r < task_rows_; ++r) sums.of(t)[r] = r < rows ? sums.of(t)[r] * p.lora_scale : 0;
      }
      finished_.fetch_add(1, std::memory_order_release);
    }
  }

  // Adds the update of outputs `row .. row + rows` to sums[token][0 .. rows].
  void add(size_t projection, int64_t row, int rows, SumRows sums) const {
    while (finished_.load(std::memory_order_acquire) < tasks_.size()) std::this_thread::yield();
    multiply_dense(projections_[projection].lora_b, hidden_[projection], row, rows, sums);
  }

 private:
  struct Task {
    size_t projection;
    int64_t row;  // of A
  };

  const std::vector<Projection>& projections_;
  const int64_t task_rows_;
  Prepared x_;
  std::vector<Prepared> hidden_;  // lora_scale * x A^T
  std::vector<Task> tasks_;
  int64_t work_ = 0;
  alignas(kCacheLine) std::atomic<size_t> taken_{0}, finished_{0};
};
