// Turns products into jobs: one launch for all those whose weights are stored alike.
#include "kernels/cuda/linear.h"

#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/staging.h"

namespace zerodrift::gpu {
namespace {

bool suits(const LinearMode& mode, const Packed* weight) {
  return weight->format == mode.format && weight->coding == mode.coding;
}

// Appends a mode like `common` for this weight, unless one of `modes` suits it.
void add_mode(std::vector<LinearMode>& modes, LinearMode common, const Packed* weight) {
  if (std::ranges::any_of(modes, [&](const LinearMode& mode) { return suits(mode, weight); }))
    return;
  common.format = weight->format;
  common.coding = weight->coding;
  modes.push_back(common);
}

WeightAddresses addresses_of(const Packed* weight) {
  return {weight->buffer.get(), weight->scales.get()};
}

// The kernel for some products, and their inputs in the form that it reads.
class LinearCall {
 public:
  LinearCall(CudaDevice& device, const LinearMode& mode, std::span<const Tensor> inputs,
             std::span<const TileGrid> shapes) {
    if (device.arithmetic(mode.format) == Arithmetic::kPortable) {
      kernel = fma_linear_kernel(shapes, mode, device.multiprocessors());
      return;
    }
    kernel = mma_linear_kernel(shapes, mode, device.multiprocessors());
    staged_.emplace(device, inputs);
  }

  // Without its weight and bias.
  LinearJob job(const Tensor& in, const Tensor& out) const {
    return {.in = staged_ ? reinterpret_cast<const std::byte*>(staged_->of(in)) : in.address(),
            .out = out.data(),
            .shape = {out.rows(), out.cols()},
            .terms = in.cols()};
  }
  int64_t row_bytes(const Tensor& in) const {
    return staged_ ? staged_pitch(in.cols()) * size_of(DType::kBfloat16)
                   : in.cols() * size_of(DType::kFloat32);
  }

  LinearKernel kernel{};

 private:
  std::optional<Staging> staged_;
};

void multiply(CudaDevice& device, std::span<const Product> products, const LinearMode& common) {
  std::vector<LinearMode> modes;
  for (const Product& p : products) add_mode(modes, common, p.weight);
  for (const LinearMode& mode : modes) {
    std::vector<const Product*> chosen;
    std::vector<Tensor> inputs;
    std::vector<TileGrid> shapes;
    for (const Product& p : products) {
      if (!suits(mode, p.weight)) continue;
      chosen.push_back(&p);
      inputs.push_back(mode.backward ? p.y : p.x);
      shapes.push_back({p.x.rows(), mode.backward ? p.x.cols() : p.y.cols()});
    }
    const LinearCall call(device, mode, inputs, shapes);
    const LinearKernel& kernel = call.kernel;
    JobList<LinearJob> jobs;
    for (const Product* p : chosen) {
      LinearJob job = mode.backward ? call.job(p->y, p->x) : call.job(p->x, p->y);
      job.weight = addresses_of(p->weight);
      job.bias = mode.backward ? nullptr : p->bias.data();
      jobs.add(job, job.shape.count(kernel.tile_rows, kernel.tile_columns(job.terms)));
    }
    jobs.launch(kernel.entry, kernel.threads, kernel.shared_bytes, mode);
  }
}

// --- Experts whose rows only the GPU knows. It writes the table of jobs itself. ---

// A GroupedProduct, as if all its rows were one expert's.
struct GroupedJob {
  LinearJob whole;
  int64_t row_bytes;  // of the input
  int64_t tiles_across;
};

struct ExpertWeight {
  WeightAddresses weight;  // null if another launch has it
  const float* bias;
};

// A thread writes one job. The one after the last has no rows, and owns the blocks left over.
__global__ void plan_experts_kernel(const GroupedJob* products, const ExpertWeight* weights,
                                    int count, const int32_t* offsets, int experts, int tile_rows,
                                    Placed<LinearJob>* jobs) {
  const auto own = static_cast<int>(item_id());
  if (own > count) return;
  const auto rows_of = [&](int i, int expert) {
    return weights[i].weight.values != nullptr ? offsets[expert + 1] - offsets[expert] : 0;
  };
  int64_t block = 0;
  for (int first = 0; first < own; first += experts) {
    int down = 0;
#pragma unroll 8
    for (int e = 0; e < least(experts, own - first); ++e) {
      down += (rows_of(first + e, e) + tile_rows - 1) / tile_rows;
    }
    block += down * products[first / experts].tiles_across;
  }
  LinearJob job{};
  if (own < count) {
    const GroupedJob& product = products[own / experts];
    const int64_t row = offsets[own % experts];
    job = product.whole;
    job.in += row * product.row_bytes;
    job.weight = weights[own].weight;
    job.bias = weights[own].bias;
    job.out += row * job.shape.cols;
    job.shape.rows = rows_of(own, own % experts);
  }
  jobs[own] = {job, block};
}

}  // namespace

void CudaDevice::linear(std::span<const Product> products, Precision precision) {
  for (const Product& p : products) ZD_CHECK(!p.adds);
  multiply(*this, products, {.precision = precision});
}

void CudaDevice::linear_backward(std::span<const Product> products, bool onto) {
  multiply(*this, products, {.backward = true, .onto = onto});
}

void CudaDevice::grouped_linear(std::span<const GroupedProduct> products, const Tensor& offsets,
                                Precision precision) {
  const int64_t experts = offsets.size() - 1;
  std::vector<LinearMode> modes;
  for (const GroupedProduct& p : products) {
    ZD_CHECK(!p.adds);
    for (const Packed* weight : p.weights) add_mode(modes, {.precision = precision}, weight);
  }
  for (const LinearMode& mode : modes) {
    const auto in_launch = [&](const Packed* weight) { return suits(mode, weight); };
    std::vector<const GroupedProduct*> chosen;
    std::vector<Tensor> inputs;
    std::vector<TileGrid> even_shapes;  // if every expert had as many rows
    std::vector<ExpertWeight> weights;
    for (const GroupedProduct& p : products) {
      if (p.x.rows() == 0 || std::ranges::none_of(p.weights, in_launch)) continue;
      chosen.push_back(&p);
      inputs.push_back(p.x);
      even_shapes.insert(even_shapes.end(), least(experts, p.x.rows()),
                         {ceil_div(p.x.rows(), experts), p.y.cols()});
      for (int64_t e = 0; e < experts; ++e) {
        weights.push_back({in_launch(p.weights[e]) ? addresses_of(p.weights[e]) : WeightAddresses{},
                           p.biases.empty() ? nullptr : p.biases[e].data()});
      }
    }
    if (chosen.empty()) continue;
    const LinearCall call(*this, mode, inputs, even_shapes);
    const LinearKernel& kernel = call.kernel;
    std::vector<GroupedJob> wholes;
    int64_t most_blocks = 0;
    for (const GroupedProduct* p : chosen) {
      const int64_t across = ceil_div(p->y.cols(), kernel.tile_columns(p->x.cols()));
      wholes.push_back({call.job(p->x, p->y), call.row_bytes(p->x), across});
      most_blocks += across * least(p->x.rows(), p->x.rows() / kernel.tile_rows + experts);
    }
    const auto count = static_cast<int>(weights.size());
    const Array<Placed<LinearJob>> jobs(count + 1);
    launch(plan_experts_kernel, thread_each(count + 1), Array<GroupedJob>(wholes).data(),
           Array<ExpertWeight>(weights).data(), count, offsets.data<int32_t>(),
           static_cast<int>(experts), kernel.tile_rows, jobs.data());
    launch(kernel.entry, {most_blocks, kernel.threads, kernel.shared_bytes},
           {jobs.data(), count + 1}, mode);
  }
}

}  // namespace zerodrift::gpu
