// A step's host code runs in full every time, but its launches are only recorded. Its tensors come
// from a workspace and its tables from a pinned buffer, both handed out in the same order each
// time, so a step of the same shape records the same launches. The recording is then compared with
// that of the graph, and any node that differs is updated: a graph can never be stale.
//
// A step that outgrows either buffer finishes launch by launch, and the next has larger ones.
#include <bit>
#include <limits>
#include <map>
#include <mutex>

#include "kernels/cuda/queue.h"
#include "kernels/cuda/recording.h"
#include "tensor/free_list.h"

namespace zerodrift::gpu {
namespace {

constexpr int64_t kSlotAlignment = 256;
constexpr size_t kMostGraphs = 8;

// The pool may give this memory to later work at once, so its last use must be queued first.
Buffer from_pool(int64_t bytes) {
  return {static_cast<std::byte*>(allocate(bytes)), [](std::byte* address) {
            try {
              stop_recording();
            } catch (const RunError&) {
              // A GPU that has failed says so again at the step's end.
            }
            release(address);
          }};
}

// One block of GPU memory for a step's tensors. Offsets go on past its end, where the pool stands
// in, so that it learns the size that it should have had.
class Workspace : public std::enable_shared_from_this<Workspace> {
 public:
  explicit Workspace(int64_t capacity) : capacity_(capacity), memory_(from_pool(capacity)) {}

  int64_t capacity() const { return capacity_; }
  int64_t needed() const { return needed_; }

  Buffer take(int64_t bytes) {
    const int64_t size = round_up(std::max<int64_t>(bytes, 1), kSlotAlignment);
    const std::lock_guard lock(mutex_);
    const int64_t offset = free_.first_fit(size).value();
    const Buffer outside = offset + size > capacity_ ? from_pool(bytes) : nullptr;
    free_.take(offset, size);
    needed_ = std::max(needed_, offset + size);
    return {outside ? outside.get() : memory_.get() + offset,
            [self = shared_from_this(), outside, offset, size](std::byte*) {
              const std::lock_guard held(self->mutex_);
              self->free_.give_back(offset, size);
            }};
  }

 private:
  int64_t capacity_;
  Buffer memory_;
  std::mutex mutex_;  // a tensor may outlive its step, and be freed by another thread
  FreeList free_{std::numeric_limits<int64_t>::max()};
  int64_t needed_ = 0;
};

// A step's tables and results, at the same offsets in pinned memory and on the GPU.
struct Tables {
  int64_t capacity = 0;
  Buffer host;
  Buffer gpu;
  int64_t used = 0;  // may pass the capacity

  // Slots are powers of two, so a table that grows a little seldom moves the later ones.
  std::optional<int64_t> take(size_t bytes) {
    const int64_t offset = used;
    used += static_cast<int64_t>(std::bit_ceil(std::max<size_t>(bytes, kSlotAlignment)));
    return used <= capacity ? std::optional(offset) : std::nullopt;
  }

  // Makes room for as much as was used last time.
  void reset() {
    if (used > capacity) {
      host = {static_cast<std::byte*>(allocate_pinned(2 * used)), release_pinned};
      gpu = from_pool(2 * used);
      capacity = 2 * used;
    }
    used = 0;
  }
};

class CudaStepGraph;
thread_local CudaStepGraph* running = nullptr;

class CudaStepGraph : public StepGraph {
 public:
  void run(const std::function<void()>& step) override {
    ZD_CHECK(running == nullptr);
    if (workspace_ && workspace_->needed() > workspace_->capacity()) release_memory();
    if (!workspace_) workspace_ = std::make_shared<Workspace>(workspace_bytes_);
    tables_.reset();
    running = this;
    recording_.emplace();
    try {
      step();
      finish();
    } catch (...) {
      running = nullptr;
      downloads_.clear();
      synchronize();  // The next step writes over the pinned tables.
      throw;
    }
  }

  void release_memory() override {
    if (workspace_) workspace_bytes_ = std::max(workspace_bytes_, workspace_->needed());
    workspace_ = nullptr;
  }

  bool is_recording() const { return recording_.has_value(); }
  void record(const Launch& launch, std::span<const size_t> sizes) {
    recording_.value().add(launch, sizes);
  }
  Buffer take_memory(int64_t bytes) { return workspace_->take(bytes); }

  void stop_recording() {
    Recording held = end_recording();
    for (size_t i = 0; i < held.size(); ++i) enqueue(held.at(i));
  }

  // Null if the table must be uploaded by itself.
  Buffer stage_table(std::span<const std::byte> values) {
    const std::optional<int64_t> offset = tables_.take(values.size());
    if (!offset || !is_recording()) return nullptr;
    std::ranges::copy(values, tables_.host.get() + *offset);
    return {tables_.gpu, tables_.gpu.get() + *offset};
  }

  bool download_at_end(const Buffer& from, std::span<std::byte> to) {
    const std::optional<int64_t> offset = tables_.take(to.size());
    if (offset) downloads_.push_back({from, tables_.host.get() + *offset, to});
    return offset.has_value();
  }

 private:
  struct Download {
    Buffer from;
    std::byte* pinned;
    std::span<std::byte> to;
  };
  struct Instance {
    std::unique_ptr<Graph> graph;
    Recording recording;
  };

  Recording end_recording() {
    Recording held = std::exchange(recording_, std::nullopt).value();
    copy_pinned(tables_.gpu.get(), tables_.host.get(), std::min(tables_.used, tables_.capacity));
    return held;
  }

  void launch_graph(Recording now) {
    if (graphs_.size() == kMostGraphs && !graphs_.contains(now.kernels())) graphs_.clear();
    // An instance that throws half way is dropped with this node.
    auto node = graphs_.extract(now.kernels());
    Instance instance = node ? std::move(node.mapped()) : Instance{std::make_unique<Graph>()};
    for (size_t i = 0; i < now.size(); ++i) {
      if (!node) {
        instance.graph->add(now.at(i));
      } else if (!now.same_launch(i, instance.recording)) {
        instance.graph->update(i, now.at(i));
      }
    }
    instance.graph->launch();
    instance.recording = std::move(now);
    Instance& kept = graphs_[instance.recording.kernels()];
    kept = std::move(instance);
  }

  void finish() {
    if (is_recording()) launch_graph(end_recording());
    running = nullptr;
    for (const Download& one : downloads_)
      copy_pinned(one.pinned, one.from.get(), std::ssize(one.to));
    synchronize();
    for (const Download& one : downloads_) std::copy_n(one.pinned, one.to.size(), one.to.begin());
    downloads_.clear();
  }

  std::shared_ptr<Workspace> workspace_;
  int64_t workspace_bytes_ = 0;
  Tables tables_;
  std::optional<Recording> recording_;
  std::vector<Download> downloads_;
  std::map<std::vector<const void*>, Instance> graphs_;  // by the kernels that they run
};

}  // namespace

std::unique_ptr<StepGraph> new_step_graph() { return std::make_unique<CudaStepGraph>(); }

bool is_recording() { return running != nullptr && running->is_recording(); }

void stop_recording() {
  if (is_recording()) running->stop_recording();
}

void submit(const Launch& launch, std::span<const size_t> sizes) {
  is_recording() ? running->record(launch, sizes) : enqueue(launch);
}

Buffer take_memory(int64_t bytes) {
  return running != nullptr ? running->take_memory(bytes) : from_pool(bytes);
}

Buffer upload_table(std::span<const std::byte> values) {
  if (Buffer staged = running != nullptr ? running->stage_table(values) : nullptr) return staged;
  Buffer table = from_pool(std::ssize(values));
  copy_in(table.get(), values.data(), std::ssize(values));
  return table;
}

void download_later(const Buffer& from, std::span<std::byte> to) {
  if (running != nullptr && running->download_at_end(from, to)) return;
  stop_recording();
  copy_out(to.data(), from.get(), std::ssize(to));
}

}  // namespace zerodrift::gpu
