// Runs the CPU's kernels for a process of another architecture: see __init__.py for the messages.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "common/backend.h"
#include "cpu/runtime/dispatch.h"

namespace {

using namespace vqcore;
using Bytes = std::vector<char>;

class OneThread final : public Runtime {
 public:
  std::shared_ptr<void> allocate(int64_t bytes) override { return {std::malloc(bytes), std::free}; }
  void* stream() override { return nullptr; }
  int threads() override { return 1; }
  void run_workers(int count, const std::function<void()>& worker) override {
    while (count--) worker();
  }
  bool interrupted() override { return false; }
};

void receive(void* to, size_t bytes) {
  if (bytes && std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

template <class T = int64_t>
T receive() {
  T value;
  receive(&value, sizeof(value));
  return value;
}

struct Operand {
  Operand() {
    rows.dtype = Dtype(receive());
    rows.batch = receive(), rows.count = receive(), rows.dim = receive();
    rows.row_stride = rows.dim, rows.batch_stride = rows.count * rows.dim;
    bytes.resize(rows.batch * rows.batch_stride * element_size(rows.dtype));
    receive(bytes.data(), bytes.size());
    rows.data = bytes.data();
  }

  Bytes bytes;
  Rows rows;
};

template <class... T>
void send(const std::vector<T>&... results) {
  ((results.empty() || std::fwrite(results.data(), sizeof(T), results.size(), stdout)), ...);
  std::fflush(stdout);
}

void search(const Rows& x, const Rows& codes, Runtime& runtime) {
  const int64_t k = receive(), metric = receive();
  std::vector<int64_t> indices(x.batch * x.count * k);
  Bytes distances(indices.size() * element_size(working_dtype(x.dtype, codes.dtype)));
  backend().nearest(
      {x, {codes}, {MetricKind(metric), int32_t(k)}, indices.data(), distances.data()}, runtime);
  send(indices, distances);
}

// Unweighted. The seed replaces the centroids with seeded ones first, unless it is negative.
void cluster(const Rows& x, Operand& centroids, Runtime& runtime) {
  const int64_t k = centroids.rows.count, seed = receive(), max_iters = receive();
  if (seed >= 0) {
    backend().seed_centroids({x, nullptr, k, uint64_t(seed), 5, 2, centroids.bytes.data()},
                             runtime);
  }
  std::vector<int64_t> labels(x.batch * x.count), iterations(x.batch);
  std::vector<double> counts(x.batch * k), inertia(x.batch);
  backend().lloyd({x, nullptr, k, max_iters, 0, centroids.rows.dtype, centroids.bytes.data(),
                   labels.data(), counts.data(), inertia.data(), iterations.data()},
                  runtime);
  send(centroids.bytes, labels, inertia);
}

}  // namespace

int main(int, char** arguments) {
  cpu::limit_isa(arguments[1]);
  std::puts(cpu::current_isa());
  std::fflush(stdout);
  for (OneThread runtime;;) {
    const bool is_search = receive();
    const int64_t forced = receive();
    cpu::always_screens = forced >= 1, cpu::always_sketches = forced == 2;
    Operand x, codes;
    is_search ? search(x.rows, codes.rows, runtime) : cluster(x.rows, codes, runtime);
  }
}
