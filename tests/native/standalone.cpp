// Runs the portable kernels without torch, so that they can be built for another machine.
// Usage: standalone bits group_size has_table dtype tokens inputs outputs < x qweight scales table > y
#include <cstdio>
#include <cstdlib>

#include "cpu/portable.cpp"

std::atomic<bool> ql::cpu::has_spare_adders;
int ql::cpu::thread_count() { return 1; }
void ql::cpu::run_on_threads(int, void (*work)(void*), void* context) { work(context); }

static char* read(int64_t bytes) {
  char* data = new char[bytes];
  if (std::fread(data, 1, bytes, stdin) != size_t(bytes)) std::abort();
  return data;
}

int main(int, char** arguments) {
  auto next = [&] { return std::atoi(*++arguments); };
  ql::Projection projection;
  ql::Weight& w = projection.weight;
  w.bits = next();
  w.group_size = next();
  const bool has_table = next();
  const ql::DType dtype = ql::DType(next());
  const int64_t tokens = next();
  w.in_features = w.width = next();
  w.out_features = next();
  w.groups = w.width / w.group_size;
  const ql::Matrix x{read(tokens * w.width * ql::size_of(dtype)), dtype, tokens, w.width};
  w.qweight = read(w.out_features * w.row_bytes());
  w.scales = read(w.out_features * w.groups * 2);
  if (has_table) w.table = reinterpret_cast<float*>(read(64));
  std::vector<char> y(tokens * w.out_features * ql::size_of(dtype));
  ql::cpu::kPortable.forward(x, {projection}, ql::Activation::kNone,
                             {{y.data(), dtype, tokens, w.out_features}});
  std::fwrite(y.data(), 1, y.size(), stdout);
}
