#include <cuda_runtime.h>

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <vector>

#include "base/check.h"
#include "base/text.h"
#include "kernels/cuda/runtime.h"

namespace zerodrift::gpu {
namespace {

// A kernel that takes more shared memory than this must ask for it.
constexpr size_t kDefaultSharedBytes = size_t{48} << 10;

void check(cudaError_t status) {
  if (status != cudaSuccess) fail<RunError>("the GPU failed: {}", cudaGetErrorString(status));
}

// This process's place among those that Open MPI, MPICH, MVAPICH or Slurm started on its machine.
int local_rank() {
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                           "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
    const char* text = std::getenv(name);
    if (text == nullptr) continue;
    const char* end = text + std::strlen(text);
    int rank = -1;
    if (std::from_chars(text, end, rank).ptr != end || rank < 0) {
      fail("{} is '{}', but must be a rank", name, text);
    }
    return rank;
  }
  return 0;
}

int count_gpus() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    fail("device is 'cuda', but this machine has no NVIDIA driver");
  }
  // A driver runs every runtime of its own major version.
  if (driver / 1000 < CUDART_VERSION / 1000) {
    fail("device is 'cuda', but the NVIDIA driver is for CUDA {}, and this build needs CUDA {}",
         driver / 1000, CUDART_VERSION / 1000);
  }
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail("device is 'cuda', but no GPU can be used: {}", cudaGetErrorString(status));
  }
  return count;
}

// Never closed: tensors may be released while the process exits.
struct Context {
  Context() {
    const int count = count_gpus();
    // A launcher that binds GPUs shows each rank only its own.
    index = local_rank() % count;
    check(cudaSetDevice(index));
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index));
    if (properties.major < 8) {
      fail("device is 'cuda', but the {} has compute capability {}.{}, and 8.0 is the least",
           properties.name, properties.major, properties.minor);
    }
    multiprocessors = properties.multiProcessorCount;
    shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin);
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

    // The pool keeps what is freed, so a step that repeats the last one asks the driver for
    // nothing.
    cudaMemPoolProps kind{};
    kind.allocType = cudaMemAllocationTypePinned;
    kind.location.type = cudaMemLocationTypeDevice;
    kind.location.id = index;
    check(cudaMemPoolCreate(&pool, &kind));
    uint64_t everything = std::numeric_limits<uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &everything));
  }

  int index = 0;
  int multiprocessors = 0;
  int shared_bytes = 0;
  cudaStream_t stream = nullptr;
  cudaMemPool_t pool = nullptr;
};

// The current GPU belongs to the thread, and another library may have changed it.
const Context& context() {
  static const Context opened;
  check(cudaSetDevice(opened.index));
  return opened;
}

void copy(void* to, const void* from, int64_t bytes, cudaMemcpyKind kind) {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, kind, context().stream));
}

cudaKernelNodeParams prepared(const Launch& launch) {
  const Context& gpu = context();
  ZD_CHECK(launch.grid.blocks <= std::numeric_limits<int32_t>::max());
  if (launch.grid.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               gpu.shared_bytes));
  }
  cudaKernelNodeParams node{};
  node.func = const_cast<void*>(launch.kernel);
  node.gridDim = dim3(launch.grid.blocks);
  node.blockDim = dim3(launch.grid.threads);
  node.sharedMemBytes = launch.grid.shared_bytes;
  node.kernelParams = launch.arguments.data();
  return node;
}

}  // namespace

int multiprocessors() { return context().multiprocessors; }

int64_t free_bytes() {
  const cudaMemPool_t pool = context().pool;
  size_t free = 0;
  size_t total = 0;
  uint64_t reserved = 0;
  uint64_t used = 0;
  check(cudaMemGetInfo(&free, &total));
  check(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &reserved));
  check(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used));
  return static_cast<int64_t>(free + reserved - used);
}

void* allocate(int64_t bytes) {
  const Context& gpu = context();
  void* address = nullptr;
  const cudaError_t status =
      cudaMallocFromPoolAsync(&address, bytes > 0 ? bytes : 1, gpu.pool, gpu.stream);
  if (status == cudaErrorMemoryAllocation) {
    fail<RunError>("out of memory: the GPU refused {} more", format_bytes(bytes));
  }
  check(status);
  return address;
}

void release(void* address) noexcept {
  try {
    check(cudaFreeAsync(address, context().stream));
  } catch (const RunError&) {
    // A GPU that has failed says so again at the next call that can throw.
  }
}

void* allocate_pinned(int64_t bytes) {
  context();
  void* address = nullptr;
  check(cudaMallocHost(&address, bytes));
  return address;
}

void release_pinned(void* address) noexcept { cudaFreeHost(address); }

// CUDA has staged pageable memory by the time that an asynchronous copy returns.
void copy_in(void* to, const void* from, int64_t bytes) {
  copy(to, from, bytes, cudaMemcpyHostToDevice);
}

void copy_out(void* to, const void* from, int64_t bytes) {
  copy(to, from, bytes, cudaMemcpyDeviceToHost);
  synchronize();
}

void copy_within(void* to, const void* from, int64_t bytes) {
  copy(to, from, bytes, cudaMemcpyDeviceToDevice);
}

void fill_zero(void* to, int64_t bytes) {
  if (bytes > 0) check(cudaMemsetAsync(to, 0, bytes, context().stream));
}

void copy_pinned(void* to, const void* from, int64_t bytes) {
  copy(to, from, bytes, cudaMemcpyDefault);
}

void synchronize() { check(cudaStreamSynchronize(context().stream)); }

void enqueue(const Launch& launch) {
  const cudaKernelNodeParams node = prepared(launch);
  check(cudaLaunchKernel(node.func, node.gridDim, node.blockDim, node.kernelParams,
                         node.sharedMemBytes, context().stream));
}

struct Graph::State {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  std::vector<cudaGraphNode_t> nodes;
};

Graph::Graph() : state_(std::make_unique<State>()) {
  context();
  check(cudaGraphCreate(&state_->graph, 0));
}

Graph::~Graph() {
  if (state_->executable != nullptr) cudaGraphExecDestroy(state_->executable);
  cudaGraphDestroy(state_->graph);
}

void Graph::add(const Launch& launch) {
  const cudaKernelNodeParams parameters = prepared(launch);
  const cudaGraphNode_t* previous = state_->nodes.empty() ? nullptr : &state_->nodes.back();
  cudaGraphNode_t node = nullptr;
  check(cudaGraphAddKernelNode(&node, state_->graph, previous, previous != nullptr ? 1 : 0,
                               &parameters));
  state_->nodes.push_back(node);
}

void Graph::update(size_t index, const Launch& launch) {
  const cudaKernelNodeParams parameters = prepared(launch);
  check(cudaGraphExecKernelNodeSetParams(state_->executable, state_->nodes[index], &parameters));
}

void Graph::launch() {
  const cudaStream_t stream = context().stream;
  if (state_->executable == nullptr)
    check(cudaGraphInstantiate(&state_->executable, state_->graph, 0));
  check(cudaGraphLaunch(state_->executable, stream));
}

}  // namespace zerodrift::gpu
