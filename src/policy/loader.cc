#include "policy/loader.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/progress.h"
#include "base/thread_pool.h"

namespace zerodrift {
namespace {

constexpr int64_t kPieceElements = int64_t{1} << 20;
// Packing takes turns, so more threads would mostly wait.
constexpr int64_t kMostLoadingThreads = 8;

int64_t rows_in_piece(const Parameter& parameter) {
  return std::max<int64_t>(kPieceElements / parameter.cols / Packing::kRowStep, 1) *
         Packing::kRowStep;
}

// A thread has its piece, and may have the same again before it is quantised, with its codes.
int64_t bytes_on_thread(const Parameter& parameter) {
  const int64_t elements = std::min(rows_in_piece(parameter), parameter.rows) * parameter.cols;
  return elements * size_of(DType::kFloat32) * 5 / 2;
}

// A piece hashes the leaves that begin in its rows, so it also reads the rest of the last one.
int64_t rows_to_read(const Parameter& parameter, Range rows) {
  const int64_t end = std::min(round_up(rows.end * parameter.cols, kLeafSize), parameter.size());
  return ceil_div(end, parameter.cols) - rows.begin;
}

// A page's first touch can cost more than filling it, and packing would take those one at a time.
void touch_pages(const Device& device, const Packed& matrix) {
  constexpr int64_t kPage = 4096;
  if (!device.shares_host_memory() || !matrix.buffer) return;
  const Packed plain = matrix.coding ? matrix.code_matrix() : matrix;
  const int64_t bytes = device.packed_bytes(plain.outputs, plain.inputs, plain.format);
  for (int64_t i = 0; i < bytes; i += kPage) plain.buffer.get()[i] = {};
}

class Loader {
 public:
  Loader(Device& device, const Storage& storage, const TensorFiles& files)
      : device_(device), storage_(storage), files_(files) {}

  void load(const Parameter& parameter, const LoadTarget& target, Range rows,
            std::vector<float>& buffer, std::span<Digest> leaves) {
    const Range own{rows.begin * parameter.cols, rows.end * parameter.cols};
    const int64_t count = rows_to_read(parameter, rows) * parameter.cols;
    buffer.resize(std::max(count, std::ssize(buffer)));
    const std::span<float> values = std::span(buffer).first(count);
    const auto& [matrix, vector] = target.weight;
    QuantizedValues quantized;
    if (matrix.coding) {
      quantized = storage_.read_quantized(files_, target.id, rows.begin, values);
    } else {
      storage_.read(files_, target.id, own.begin, values);
    }
    for (int64_t leaf = ceil_div(own.begin, kLeafSize); leaf * kLeafSize < own.end; ++leaf) {
      const Range range = piece(leaf, kLeafSize, parameter.size()).shifted(-own.begin);
      leaves[leaf] = Digest::of(std::as_bytes(values.subspan(range.begin, range.size())));
    }

    if (target.master) device_.upload(values.first(own.size()), target.master.slice(rows));
    if (vector) device_.upload(values, vector);
    if (!matrix.buffer) return;
    const std::lock_guard turn(packing_);
    matrix.coding ? device_.pack_rows(quantized, matrix, rows)
                  : device_.pack_rows(values, matrix, rows);
  }

 private:
  Device& device_;
  const Storage& storage_;
  const TensorFiles& files_;
  std::mutex packing_;
};

}  // namespace

std::vector<Digest> load_parameters(Device& device, const Model& model, const Storage& storage,
                                    const TensorFiles& files, std::span<const LoadTarget> targets,
                                    int threads) {
  std::vector<std::pair<size_t, Range>> pieces;  // a target's index, and rows
  std::vector<std::vector<Digest>> leaves;
  for (const LoadTarget& target : targets) {
    const Parameter& parameter = model.parameters()[target.id];
    for (int64_t i = 0; i * rows_in_piece(parameter) < parameter.rows; ++i) {
      pieces.emplace_back(leaves.size(), piece(i, rows_in_piece(parameter), parameter.rows));
    }
    leaves.emplace_back(ceil_div(parameter.size(), kLeafSize));
  }

  Activity loading("loading", std::ssize(targets), "tensors");
  Loader loader(device, storage, files);
  ThreadPool pool(static_cast<int>(std::min<int64_t>(threads, kMostLoadingThreads)));
  pool.run(std::ssize(targets),
           [&](int64_t i, int) { touch_pages(device, targets[i].weight.matrix); });
  std::atomic<size_t> next = 0;  // pieces go in order, so the files are read front to back
  pool.run(pool.threads(), [&](int64_t, int) {
    // A thread that fails leaves no work for the others.
    const std::shared_ptr<void> finish(nullptr, [&](void*) { next = pieces.size(); });
    std::vector<float> buffer;
    for (size_t i = next++; i < pieces.size(); i = next++) {
      const auto [index, rows] = pieces[i];
      const Parameter& parameter = model.parameters()[targets[index].id];
      loader.load(parameter, targets[index], rows, buffer, leaves[index]);
      if (rows.end == parameter.rows) loading.advance();
    }
  });

  std::vector<Digest> digests;
  for (const std::vector<Digest>& own : leaves)
    digests.push_back(Digest::of(std::as_bytes(std::span(own))));
  return digests;
}

int64_t useful_loading_bytes(const Parameter& parameter, int64_t threads) {
  return std::min(std::min(threads, kMostLoadingThreads) * bytes_on_thread(parameter),
                  parameter.size() * size_of(DType::kFloat32));
}

int loading_threads(const Model& model, int threads, int64_t host_bytes) {
  int64_t largest = 1;
  for (const Parameter& parameter : model.parameters())
    largest = std::max(largest, bytes_on_thread(parameter));
  return static_cast<int>(std::clamp<int64_t>(host_bytes / largest, 1, threads));
}

}  // namespace zerodrift
