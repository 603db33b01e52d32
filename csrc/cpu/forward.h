// The op: chooses methods, prepares x once for all weights that can share it, and runs blocks of outputs on
// every thread.

constexpr int64_t kTaskRows = 32;  // the fewest outputs in a task: whole panels, on every instruction set

// The fewest bits that x may be rounded to. The first also allows weights to be folded.
enum class Precision { kFolded, k16, k24, kExact };

Precision first_precision(DType dtype) {
  return dtype == DType::kBFloat16  ? Precision::kFolded
         : dtype == DType::kFloat16 ? Precision::k16
                                    : Precision::k24;
}

// The tile kernel starts with the cost of decoding panels, and takes longer for each token on short spans.
// The ratios are where the two were measured to cross.
int64_t most_row_tokens(const Decoder& decoder) {
  if (!takes_byte_planes(decoder.weight) && decoder.weight.bits < 8) return kMostRowTokens * 2 / 3;
  return decoder.weight.group_size <= 16 ? kMostRowTokens * 8 / 5 : kMostRowTokens;
}

Layout choose_layout(const Decoder& decoder, int64_t tokens, Precision precision) {
  const Weight& w = decoder.weight;
  const bool narrow = precision <= Precision::k16 && decoder.integer_table.is_close;
  if (tokens <= most_row_tokens(decoder) && precision != Precision::kExact && (narrow || w.bits < 8)) {
    return layout_of(decoder, narrow ? Method::kRow16 : Method::kRow24);
  }
  if (precision == Precision::kFolded && can_fold(decoder, tokens))
    return rounded_weights_layout(w.width, w.columns);
  return layout_of(decoder, narrow ? Method::kTile16 : Method::kTileFloat);
}

const char* describe(const Weight& weight, DType dtype, int64_t tokens) {
  const Decoder decoder(weight);
  const Layout layout = choose_layout(decoder, tokens, first_precision(dtype));
  if (layout.method == Method::kRow16) return "row int16";
  if (layout.method == Method::kRow24) return "row int24";
  if (is_folded(decoder, layout)) return "tile int16 folded";
  return layout.method == Method::kTile16 ? "tile int16" : "tile float32";
}

// Tokens are taken a block at a time, so that their prepared form stays in the last-level cache. Each block
// decodes the weights anew.
int64_t tokens_per_block(int64_t tokens) {
  constexpr int64_t kMost = 576;
  return tokens <= kMost ? tokens : round_up(ceil_div(tokens, ceil_div(tokens, kMost)), kTileTokens);
}

Matrix token_block(const Matrix& matrix, int64_t first, int64_t tokens) {
  return {matrix.at(first), matrix.dtype, std::min(tokens, matrix.rows - first), matrix.columns};
}

struct Call {
  const std::vector<Projection>& projections;
  const std::vector<Decoder>& decoders;
  Activation activation;
};

// One block of tokens through all projections, at one precision.
class ForwardBlock {
 public:
  ForwardBlock(const Matrix& x, const Call& call, Precision precision)
      : x_(x),
        projections_(call.projections),
        decoders_(call.decoders),
        activation_(call.activation),
        inputs_(projections_.size()),
        lora_(x, projections_) {
    for (size_t i = 0; i < inputs_.size(); ++i) prepare(i, precision);
  }

  bool folds() const { return folds_; }

  // Returns the tokens whose results need a higher precision.
  std::vector<int64_t> run(const std::vector<Matrix>& outputs, int64_t first_token) {
    const int64_t task_rows = rows_per_task(outputs), task_sums = x_.rows * task_rows;
    int64_t tasks = 0, weights = 0, estimates = 0;
    for (const Matrix& y : outputs) tasks += ceil_div(y.columns, task_rows);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Weight& w = decoders_[i].weight;
      weights += w.out_features * w.width;
      inputs_[i].first_estimate = estimates;
      estimates += ceil_div(w.out_features, task_rows);
    }
    // Each task has entries of its own, so that they add up in a fixed order.
    std::vector<Energies> energies(estimates * x_.rows);
    in_parallel(tasks, weights * x_.rows + lora_.work(), [&](TaskQueue& queue) {
      lora_.apply_a();
      Worker worker;
      const SumRows sums{worker.sums.reserve(2 * task_sums), task_rows};
      int64_t expected = -1;
      queue.drain([&](int64_t task) {
        const bool follows = std::exchange(expected, task + 1) == task;
        size_t i = 0;
        for (; task * task_rows >= outputs[i].columns; ++i) task -= ceil_div(outputs[i].columns, task_rows);
        const int64_t row = task * task_rows;
        const int rows = std::min(task_rows, outputs[i].columns - row);
        worker.is_cold = !follows || row == 0;
        project(worker, i, row, rows, sums, &energies[(inputs_[i].first_estimate + task) * x_.rows]);
        if (activation_ != Activation::kNone) {
          project(worker, 1, row, rows, sums.from(task_sums),
                  &energies[(inputs_[1].first_estimate + task) * x_.rows]);
          apply_gate(activation_, task_sums, sums.first, sums.first + task_sums);
        }
        for (int64_t t = 0; t < x_.rows; ++t) {
          write_floats(sums.of(t), rows, outputs[i].dtype, outputs[i].at(first_token + t, row));
        }
      });
    });
    return imprecise_tokens(energies, task_rows);
  }

 private:
  struct Inputs {
    const Prepared* x;  // its own, or an earlier projection's
    Prepared own;
    int64_t first_estimate;
  };

  struct Worker {
    RowKernel by_rows;
    TileKernel by_tiles;
    ErrorEstimate estimate;
    Buffer<float> sums;
    bool is_cold;  // whether the task before this one has not prefetched for it
  };

  // Long tasks give the row kernel long streams, and spread the cost of each token's epilogue. Every thread
  // must still get a few, and a task's sums must stay in the cache.
  int64_t rows_per_task(const std::vector<Matrix>& outputs) const {
    int64_t rows = 0;
    for (const Matrix& y : outputs) rows += y.columns;
    if (rows <= kTaskRows) return kTaskRows;
    return kTaskRows * std::clamp<int64_t>(rows / (kTaskRows * 4 * thread_count()), 1, x_.rows <= 64 ? 8 : 4);
  }

  void prepare(size_t index, Precision precision) {
    const Layout layout = choose_layout(decoders_[index], x_.rows, precision);
    folds_ |= is_folded(decoders_[index], layout);
    Inputs& inputs = inputs_[index];
    for (size_t earlier = 0; earlier < index; ++earlier) {
      inputs.x = inputs_[earlier].x;
      if (inputs.x->layout == layout) return;
    }
    inputs.own = Prepared(x_, layout);
    inputs.x = &inputs.own;
  }

  void project(Worker& worker, size_t index, int64_t row, int rows, SumRows sums, Energies* energies) const {
    const Projection& p = projections_[index];
    const Prepared& x = *inputs_[index].x;
    start_sums(p.bias, row, rows, x_.rows, sums);
    if (x.layout.method == Method::kRow16 || x.layout.method == Method::kRow24) {
      if (p.lora_b.data) prefetch_dense_rows(p.lora_b, row, rows);
      if (worker.is_cold) prefetch_streams(decoders_[index].weight, row, rows);
      worker.by_rows.run(decoders_[index], x, row, rows, sums);
    } else {
      worker.by_tiles.run(decoders_[index], x, row, rows, sums);
    }
    if (p.lora_b.data) lora_.add(index, row, rows, sums);
    if (is_folded(decoders_[index], x.layout)) {
      const RoundedWeightError error(worker.by_tiles.squared_units(), x.spans(), 0);
      for (int64_t t = 0; t < x_.rows; ++t) {
        const float result = sum_of_squares(sums.of(t), rows, x.per_largest_step(t));
        energies[t] = {result, float(rows), result, error.of(x, t), 0};
      }
    } else if (x.layout.method != Method::kTileFloat) {
      worker.estimate.run(decoders_[index], x, row, rows, sums, energies);
    }
  }

  std::vector<int64_t> imprecise_tokens(std::vector<Energies>& energies, int64_t task_rows) const {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      Energies* totals = &energies[inputs_[i].first_estimate * x_.rows];
      for (int64_t task = 1; task * task_rows < decoders_[i].weight.out_features; ++task) {
        for (int64_t t = 0; t < x_.rows; ++t) totals[t] += totals[task * x_.rows + t];
      }
    }
    std::vector<int64_t> tokens;
    for (int64_t t = 0; t < x_.rows; ++t) {
      bool is_precise = !(folds_ && is_one_hot(x_, t));
      for (size_t i = 0; i < inputs_.size(); ++i) {
        const Energies& totals = energies[inputs_[i].first_estimate * x_.rows + t];
        is_precise &=
            inputs_[i].x->is_held(t) && totals.within_bound(decoders_[i].weight.out_features, x_.dtype);
      }
      if (!is_precise) tokens.push_back(t);
    }
    return tokens;
  }

  const Matrix x_;
  const std::vector<Projection>& projections_;
  const std::vector<Decoder>& decoders_;
  const Activation activation_;
  std::vector<Inputs> inputs_;
  LoraProducts lora_;
  bool folds_ = false;
};

// Tokens that come out too imprecise are gathered and run again, until the exact method takes what is left.
void run_block(const Matrix& x, const Call& call, Precision precision, const std::vector<Matrix>& outputs,
               int64_t first_token) {
  std::vector<int64_t> tokens;
  {
    ForwardBlock block(x, call, precision);
    tokens = block.run(outputs, first_token);
    if (!block.folds()) precision = std::max(precision, Precision::k16);  // which is what has just run
  }
  if (tokens.empty()) return;
  std::vector<Buffer<char>> memory(outputs.size() + 1);
  const auto gathered_like = [&](const Matrix& whole, size_t index) {
    const int64_t count = tokens.size();
    return Matrix{memory[index].reserve(count * whole.row_bytes()), whole.dtype, count, whole.columns};
  };
  const Matrix inputs = gathered_like(x, outputs.size());
  std::vector<Matrix> results;
  for (size_t i = 0; i < outputs.size(); ++i) results.push_back(gathered_like(outputs[i], i));
  for (int64_t t = 0; t < inputs.rows; ++t) std::memcpy(inputs.at(t), x.at(tokens[t]), x.row_bytes());
  run_block(inputs, call, Precision(int(precision) + 1), results, 0);
  for (size_t i = 0; i < outputs.size(); ++i) {
    for (int64_t t = 0; t < inputs.rows; ++t) {
      std::memcpy(outputs[i].at(first_token + tokens[t]), results[i].at(t), results[i].row_bytes());
    }
  }
}

// Calls `body(first_token, tokens)` for each block. Where the blocks go round, or have too few `tasks` to
// share, each thread takes whole ones, and so keeps x in its own cache.
template <class Body>
void for_each_token_block(int64_t tokens, int64_t tasks, Body body) {
  const int64_t size = tokens_per_block(tokens), blocks = ceil_div(tokens, size);
  if (blocks == 1) return body(0, size);
  const int threads = thread_count();
  const bool split_tokens =
      blocks % threads == 0 || blocks >= 4 * threads || (blocks > tasks / 4 && tasks < 8 * threads);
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
  for_each_token_block(x.rows, tasks, [&](int64_t first, int64_t tokens) {
    run_block(token_block(x, first, tokens), {projections, decoders, activation}, first_precision(x.dtype),
              outputs, first);
  });
}
