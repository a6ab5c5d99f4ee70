// kernels/cuda/runtime.h for the executor, which counts its calls. Each allocation is one of the
// heap's, so ASan guards it.
#include <algorithm>
#include <map>
#include <mutex>

#include "base/check.h"
#include "cuda/executor.h"
#include "kernels/cuda/recording.h"

namespace zerodrift {
namespace {

using test::executor::Counts;
using test::executor::Signature;

std::mutex runtime_mutex;
std::map<const void*, Signature> signatures;

void count(int64_t Counts::* calls) {
  const std::lock_guard lock(runtime_mutex);
  ++(test::executor::counts.*calls);
}

const Signature& signature_of(const gpu::Launch& launch) {
  const std::lock_guard lock(runtime_mutex);
  return signatures.at(launch.kernel);
}

void execute(const gpu::Launch& launch) {
  if (!test::executor::settings.computes) return;
  const auto call = signature_of(launch).call;
  test::executor::run(launch.grid, [&] { call(launch.kernel, launch.arguments); });
}

gpu::Recording copy_of(const gpu::Launch& launch) {
  gpu::Recording copy;
  copy.add(launch, signature_of(launch).sizes);
  return copy;
}

void copy_bytes(void* to, const void* from, int64_t bytes, int64_t Counts::* kind) {
  if (bytes > 0) count(kind);
  std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
}

}  // namespace

void test::executor::declare(const void* kernel, const Signature& signature) {
  const std::lock_guard lock(runtime_mutex);
  signatures.try_emplace(kernel, signature);
}

namespace gpu {

int multiprocessors() { return test::executor::settings.multiprocessors; }

int64_t free_bytes() { return test::executor::settings.memory_bytes; }

void* allocate(int64_t bytes) {
  count(&Counts::allocations);
  auto* address = new unsigned char[bytes];
  std::fill_n(address, bytes, test::executor::settings.computes ? 0xFF : 0);
  return address;
}

void release(void* address) noexcept { delete[] static_cast<unsigned char*>(address); }

void* allocate_pinned(int64_t bytes) { return allocate(bytes); }
void release_pinned(void* address) noexcept { release(address); }

void copy_in(void* to, const void* from, int64_t bytes) {
  copy_bytes(to, from, bytes, &Counts::pageable_copies);
}

void copy_out(void* to, const void* from, int64_t bytes) {
  copy_bytes(to, from, bytes, &Counts::pageable_copies);
  synchronize();
}

void copy_within(void* to, const void* from, int64_t bytes) {
  copy_bytes(to, from, bytes, &Counts::device_copies);
}

void copy_pinned(void* to, const void* from, int64_t bytes) {
  copy_bytes(to, from, bytes, &Counts::pinned_copies);
}

void fill_zero(void* to, int64_t bytes) {
  count(&Counts::device_copies);
  std::fill_n(static_cast<std::byte*>(to), bytes, std::byte{});
}

void synchronize() { count(&Counts::host_waits); }

void enqueue(const Launch& launch) {
  count(&Counts::launches);
  execute(launch);
}

struct Graph::State {
  std::vector<Recording> nodes;  // a launch each
  bool launched = false;
};

Graph::Graph() : state_(std::make_unique<State>()) {}
Graph::~Graph() = default;

void Graph::add(const Launch& launch) {
  ZD_CHECK(!state_->launched);
  count(&Counts::graph_nodes);
  state_->nodes.push_back(copy_of(launch));
}

void Graph::update(size_t index, const Launch& launch) {
  ZD_CHECK(state_->launched && state_->nodes[index].kernels().front() == launch.kernel);
  count(&Counts::node_updates);
  state_->nodes[index] = copy_of(launch);
}

void Graph::launch() {
  count(&Counts::graph_launches);
  state_->launched = true;
  for (Recording& node : state_->nodes) execute(node.at(0));
}

}  // namespace gpu
}  // namespace zerodrift
