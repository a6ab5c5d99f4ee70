#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/packed.h"
#include "kernels/cuda/quad.h"

namespace zerodrift::gpu {
namespace {

struct PackJob {
  const float* source;
  std::byte* target;
  int64_t outputs;  // of the piece, like `target`
  int64_t inputs;
  int64_t pitch;
  WeightFormat format;
};

// The odd pitch puts a column's values in different banks.
using Square = float[kWarp][kWarp + 1];

// A block transposes one square, so that it both reads and writes whole lines.
__global__ void pack_kernel(JobTable<PackJob> jobs) {
  const auto [job, block] = jobs.find();
  Square& square = shared_memory<Square>();
  const int64_t across = ceil_div(job.inputs, kWarp);
  const int64_t output = block / across * kWarp;
  const int64_t input = block % across * kWarp;
  const int x = thread_id() % kWarp;
  for (int y = thread_id() / kWarp; y < kWarp; y += kBlockThreads / kWarp) {
    const bool inside = output + y < job.outputs && input + x < job.inputs;
    square[y][x] = inside ? job.source[(output + y) * job.inputs + input + x] : 0.0F;
  }
  __syncthreads();
  for (int y = thread_id() / kWarp; y < kWarp; y += kBlockThreads / kWarp) {
    if (output + x >= pitch_of(job.outputs) || input + y >= job.inputs) continue;
    const int64_t index = (input + y) * job.pitch + output + x;
    if (job.format == WeightFormat::kFloat32) {
      reinterpret_cast<float*>(job.target)[index] = square[x][y];
    } else {
      reinterpret_cast<uint16_t*>(job.target)[index] = math::to_bfloat16(square[x][y]);
    }
  }
}

template <class Element>
__global__ void lookup_kernel(const Element* table, int64_t pitch, int64_t inputs,
                              const int32_t* rows, float* out, int64_t size) {
  const int64_t i = item_id();
  if (i < size) out[i] = widen(table[i % inputs * pitch + rows[i / inputs]]);
}

}  // namespace

int64_t CudaDevice::packed_bytes(int64_t outputs, int64_t inputs, WeightFormat format) const {
  return pitch_of(outputs) * inputs * (format == WeightFormat::kFloat32 ? 4 : 2);
}

void CudaDevice::pack(std::span<const Packing> packings) {
  JobList<PackJob> jobs;
  for (const auto& [source, target, first_row] : packings) {
    const int64_t width = target.format == WeightFormat::kFloat32 ? 4 : 2;
    jobs.add({source.data(), target.buffer.get() + first_row * width, source.rows(), target.inputs,
              pitch_of(target.outputs), target.format},
             ceil_div(source.rows(), kWarp) * ceil_div(target.inputs, kWarp));
  }
  jobs.launch(pack_kernel, kBlockThreads, sizeof(Square));
}

void CudaDevice::lookup(const Packed& table, Indices rows, const Tensor& out) {
  const Array<int32_t> indices(rows);
  with_element(table.format, [&]<class Element>(Element) {
    launch(lookup_kernel<Element>, thread_each(out.size()),
           reinterpret_cast<const Element*>(table.buffer.get()), pitch_of(table.outputs),
           table.inputs, indices.data(), out.data(), out.size());
  });
}

}  // namespace zerodrift::gpu
