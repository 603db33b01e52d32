// The op: chooses methods, prepares x once for all weights that can share it, and runs blocks of outputs on
// every thread.

constexpr int64_t kTaskRows = 32;  // the fewest outputs in a task: whole panels, on every instruction set

// The fastest method for so many tokens. `narrow` allows x in 16 bits, and `rounded` in 24.
Method choose_method(const Decoder& decoder, int64_t tokens, bool narrow, bool rounded = true) {
  narrow = narrow && decoder.integer_table.is_close;
  const bool by_rows = tokens <= kMaxRowTokens && (decoder.weight.bits == 2 || decoder.weight.bits == 4);
  if (by_rows && rounded) return narrow ? Method::kRow16 : Method::kRow24;
  return narrow ? Method::kTile16 : Method::kTileFloat;
}

const char* describe(const Weight& weight, DType dtype, int64_t tokens) {
  const Decoder decoder(weight);
  const Layout layout = layout_of(decoder, choose_method(decoder, tokens, dtype != DType::kFloat32));
  if (layout.method == Method::kRow16) return "row int16";
  if (layout.method == Method::kRow24) return layout.byte_fields ? "row int24" : "row float32";
  return layout.method == Method::kTile16 ? "tile int16" : "tile float32";
}

// Tokens are taken a block at a time, so that their prepared form stays in the last-level cache.
int64_t tokens_per_block(int64_t tokens, int64_t features) {
  const int64_t most = std::clamp<int64_t>((1 << 20) / features, 96, 384);
  return tokens <= most ? tokens : round_up(ceil_div(tokens, ceil_div(tokens, most)), kTileTokens);
}

Matrix token_block(const Matrix& matrix, int64_t first, int64_t tokens) {
  return {matrix.at(first), matrix.dtype, std::min(tokens, matrix.rows - first), matrix.columns};
}

std::vector<int> all_tokens(const Matrix& x) {
  std::vector<int> tokens(x.rows);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

// x as floats in its own column order.
void prepare_dense(const Matrix& x, Prepared& prepared) {
  prepared.layout = {Method::kTileFloat, kMaxSpan, x.columns, nullptr, 0, 0, 0, false, false};
  prepared.tokens = all_tokens(x);
  prepared.fill(x);
}

// One block of tokens through all projections.
class ForwardBlock {
 public:
  ForwardBlock(const Matrix& x, const std::vector<Projection>& projections,
               const std::vector<Decoder>& decoders)
      : x_(x), projections_(projections), decoders_(decoders), inputs_(projections.size()) {
    // Each weight takes three passes at most, and the pointers into this list must stay valid.
    prepared_.reserve(3 * projections.size());
    for (size_t i = 0; i < projections.size(); ++i) prepare(i);
    apply_lora_a();
  }

  void run(Activation activation, const std::vector<Matrix>& outputs, int64_t first_token) {
    int64_t tasks = 0, weights = 0;
    const int64_t task_rows = rows_per_task(outputs), task_sums = x_.rows * task_rows;
    for (const Matrix& y : outputs) tasks += ceil_div(y.columns, task_rows);
    for (const Decoder& decoder : decoders_) weights += decoder.weight.out_features * decoder.weight.width;
    in_parallel(tasks, weights * x_.rows, [&](TaskQueue& queue) {
      Worker worker;
      const SumRows sums{worker.sums.reserve(2 * task_sums), task_rows};
      queue.drain([&](int64_t task) {
        size_t i = 0;
        for (; task * task_rows >= outputs[i].columns; ++i) task -= ceil_div(outputs[i].columns, task_rows);
        const int64_t row = task * task_rows;
        const int rows = std::min(task_rows, outputs[i].columns - row);
        project(worker, i, row, rows, sums);
        if (activation != Activation::kNone) {
          project(worker, 1, row, rows, sums.from(task_sums));
          apply_gate(activation, task_sums, sums.first, sums.first + task_sums);
        }
        for (int64_t t = 0; t < x_.rows; ++t) {
          write_floats(sums.of(t), rows, outputs[i].dtype, outputs[i].at(first_token + t, row));
        }
      });
    });
  }

 private:
  struct Inputs {
    Layout first_choice;
    const Prepared *begin, *end;  // between them, these hold every token once
    Prepared hidden;              // lora_scale * x A^T
  };

  struct Worker {
    RowKernel by_rows;
    TileKernel by_tiles;
    Buffer<float> sums;
  };

  // The row kernel gains from long streams, as long as every thread still gets a few tasks.
  int64_t rows_per_task(const std::vector<Matrix>& outputs) const {
    int64_t rows = 0;
    for (const Matrix& y : outputs) rows += y.columns;
    if (x_.rows > kMaxRowTokens || rows <= kTaskRows) return kTaskRows;
    return kTaskRows * std::clamp<int64_t>(rows / (kTaskRows * 3 * thread_count()), 1, 8);
  }

  void prepare(size_t index) {
    const Decoder& decoder = decoders_[index];
    Inputs& inputs = inputs_[index];
    Method method = choose_method(decoder, x_.rows, x_.dtype != DType::kFloat32);
    inputs.first_choice = layout_of(decoder, method);
    for (size_t earlier = 0; earlier < index; ++earlier) {
      if (decoders_[earlier].weight.bits == decoder.weight.bits &&
          inputs_[earlier].first_choice == inputs.first_choice) {
        inputs.begin = inputs_[earlier].begin, inputs.end = inputs_[earlier].end;
        return;
      }
    }
    inputs.begin = prepared_.data() + prepared_.size();
    for (std::vector<int> tokens = all_tokens(x_); !tokens.empty();) {
      Prepared& prepared = prepared_.emplace_back();
      prepared.layout = layout_of(decoder, method);
      prepared.tokens = std::move(tokens);
      tokens = prepared.fill(x_);
      method = choose_method(decoder, tokens.size(), false, method != Method::kRow24);
    }
    inputs.end = prepared_.data() + prepared_.size();
  }

  // All A factors share one copy of x and one round of the threads.
  void apply_lora_a() {
    struct Task {
      size_t projection;
      int64_t row, column;  // of A, and of `hidden`
    };
    const int64_t task_rows = x_.rows <= kMaxRowTokens ? kDenseStreams : kPanelRows;
    std::vector<Task> tasks;
    int64_t stride = 0;
    for (size_t i = 0; i < projections_.size(); ++i) {
      for (int64_t row = 0; row < projections_[i].lora_a.rows; row += task_rows, stride += task_rows) {
        tasks.push_back({i, row, stride});
      }
    }
    if (tasks.empty()) return;
    Prepared x;
    prepare_dense(x_, x);
    std::vector<float> hidden(x_.rows * stride), scaled;
    // Reading a float from memory takes as long as sixteen multiply-adds on packed weights.
    in_parallel(tasks.size(), (x_.rows + 16) * stride * x_.columns, [&](TaskQueue& queue) {
      queue.drain([&](int64_t index) {
        const Task& task = tasks[index];
        const Matrix& a = projections_[task.projection].lora_a;
        multiply_dense(a, x, task.row, std::min(task_rows, a.rows - task.row),
                       {&hidden[task.column], stride});
      });
    });
    for (const Task& task : tasks) {
      if (task.row > 0) continue;
      const Projection& p = projections_[task.projection];
      const int64_t rank = p.lora_a.rows;
      scaled.resize(x_.rows * rank);
      for (int64_t t = 0; t < x_.rows; ++t) {
        for (int64_t r = 0; r < rank; ++r)
          scaled[t * rank + r] = p.lora_scale * hidden[t * stride + task.column + r];
      }
      prepare_dense({reinterpret_cast<char*>(scaled.data()), DType::kFloat32, x_.rows, rank},
                    inputs_[task.projection].hidden);
    }
  }

  void project(Worker& worker, size_t index, int64_t row, int rows, SumRows sums) const {
    const Projection& p = projections_[index];
    const Inputs& inputs = inputs_[index];
    start_sums(p.bias, row, rows, x_.rows, sums);
    for (const Prepared* x = inputs.begin; x != inputs.end; ++x) {
      if (x->tokens.empty()) continue;
      if (x->layout.method == Method::kRow16 || x->layout.method == Method::kRow24) {
        worker.by_rows.run(decoders_[index], *x, row, rows, sums);
      } else {
        worker.by_tiles.run(decoders_[index], *x, row, rows, sums);
      }
    }
    if (p.lora_b.data) multiply_dense(p.lora_b, inputs.hidden, row, rows, sums);
  }

  const Matrix x_;
  const std::vector<Projection>& projections_;
  const std::vector<Decoder>& decoders_;
  std::vector<Inputs> inputs_;
  std::vector<Prepared> prepared_;
};

// Calls `body(first_token, tokens)` for each block. Threads normally share a block's `tasks`; with too few of
// those, each thread takes whole blocks instead.
template <class Body>
void for_each_token_block(int64_t tokens, int64_t features, int64_t tasks, Body body) {
  const int64_t size = tokens_per_block(tokens, features), blocks = ceil_div(tokens, size);
  const bool split_tokens = blocks > 1 && blocks > tasks / 4 && tasks < 8 * thread_count();
  in_parallel(blocks, split_tokens ? blocks * kWorkPerThread : 0,
              [&](TaskQueue& queue) { queue.drain([&](int64_t block) { body(block * size, size); }); });
}

void forward(const Matrix& x, const std::vector<Projection>& projections, Activation activation,
             const std::vector<Matrix>& outputs) {
  std::vector<Decoder> decoders;
  decoders.reserve(projections.size());
  int64_t tasks = 0;
  for (const Projection& p : projections) decoders.emplace_back(p.weight);
  for (const Matrix& y : outputs) tasks += ceil_div(y.columns, kTaskRows);
  for_each_token_block(x.rows, x.columns, tasks, [&](int64_t first, int64_t tokens) {
    ForwardBlock(token_block(x, first, tokens), projections, decoders).run(activation, outputs, first);
  });
}
