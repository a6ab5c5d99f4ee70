// The kernels that only stream memory. A thread has one quad of the output.
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/quad.h"
#include "kernels/cuda/team.h"

namespace zerodrift::gpu {
namespace {

// A matrix whose rows are cut into quads.
struct Quads {
  int64_t rows;
  int64_t cols;

  Grid grid() const { return thread_each(rows * ceil_div(cols, 4)); }
};

struct Place {
  __device__ explicit Place(const Quads& shape)
      : row(item_id() / ceil_div(shape.cols, 4)),
        column((item_id() - row * ceil_div(shape.cols, 4)) * 4),
        cols(shape.cols) {}

  __device__ Quad read(const float* matrix, int64_t from) const {
    return load(matrix + from * cols + column, cols - column);
  }
  __device__ void write(const Quad& quad, float* matrix, int64_t to) const {
    store(quad, matrix + to * cols + column, cols - column);
  }

  int64_t row;
  int64_t column;
  int64_t cols;
};

Grid quad_each(int64_t size) { return thread_each(ceil_div(size, 4)); }

__global__ void convert_kernel(Elements from, Elements to, int64_t size) {
  const int64_t i = 4 * item_id();
  if (i >= size) return;
  const Quad quad = load(from + i, size - i);
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    if (i + e < size) (to + (i + e)).put(quad[e]);
  }
}

__global__ void add_kernel(const float* a, float scale, const float* b, float* out, int64_t size,
                           Precision precision) {
  const int64_t i = 4 * item_id();
  if (i >= size) return;
  const Quad start = a != nullptr ? load(a + i, size - i) : splat(kNothing);
  store(rounded(fma(scale, load(b + i, size - i), start), precision), out + i, size - i);
}

__global__ void copy_columns_kernel(Quads shape, const float* from, int64_t from_stride, float* to,
                                    int64_t to_stride) {
  const Place place(shape);
  if (place.row >= shape.rows) return;
  const int64_t left = shape.cols - place.column;
  store(load(from + place.row * from_stride + place.column, left),
        to + place.row * to_stride + place.column, left);
}

struct GatedView {
  GatedView(const GatedActivation& gated, const Tensor& y)
      : gate(gated.gate),
        g(gated.g.data()),
        x(gated.x.data()),
        size(y.size()),
        width(y.cols() / gated.g.cols()) {}

  __device__ Quad activations(const Quad& gs) const {
    return each([&](float one) { return scalar::activation(gate, one).value; }, gs);
  }
  __device__ Quad gated_values(const Quad& xs) const {
    return each([&](float one) { return scalar::gated(gate, one); }, xs);
  }

  Gate gate;
  const float* g;
  const float* x;
  int64_t size;
  int64_t width;  // of what one g gates
};

__global__ void gated_activation_kernel(GatedView gated, float* y, Precision precision) {
  const int64_t i = 4 * item_id();
  const int64_t left = gated.size - i;
  if (left <= 0) return;
  Quad g{};
  if (gated.width == 1) {
    g = load(gated.g + i, left);
  } else {
#pragma unroll
    for (int e = 0; e < 4; ++e) g[e] = gated.g[least(i + e, gated.size - 1) / gated.width];
  }
  Quad out = gated.activations(g);
  if (gated.x != nullptr) out = out * gated.gated_values(load(gated.x + i, left));
  store(rounded(out, precision), y + i, left);
}

__global__ void gated_activation_backward_kernel(GatedView gated, const float* dy, float* dg,
                                                 float* dx) {
  const int64_t i = 4 * item_id();
  const int64_t left = gated.size - i;
  if (left <= 0) return;
  const Quad g = load(gated.g + i, left);
  Quad d = load(dy + i, left);
  if (gated.x != nullptr) {
    const Quad x = load(gated.x + i, left);
    const auto unless_clamped = [&](float one, float gradient) {
      return scalar::is_clamped(gated.gate, one) ? 0.0F : gradient;
    };
    store(each(unless_clamped, x, gated.activations(g) * d), dx + i, left);
    d = d * gated.gated_values(x);
  }
  store(d * each([&](float one) { return scalar::activation(gated.gate, one).slope; }, g), dg + i,
        left);
}

// A wide gate's gradient is a row sum, so here a team has one g.
__global__ void wide_gate_backward_kernel(GatedView gated, const float* dy, float* dg, float* dx) {
  const int64_t j = team_item_id();
  const int64_t first = j * gated.width;
  if (first >= gated.size) return;
  float da = dy[first];
  if (gated.x != nullptr) {
    da = static_cast<float>(dot(dy + first, gated.x + first, gated.width));
    const float a = scalar::activation(gated.gate, gated.g[j]).value;
    for (int64_t i = first + lane_id(); i < first + gated.width; i += kTeam) dx[i] = a * dy[i];
  }
  if (lane_id() == 0) dg[j] = da * scalar::activation(gated.gate, gated.g[j]).slope;
}

__global__ void combine_kernel(Quads shape, const float* source, const int32_t* rows,
                               const float* weights, int64_t terms, float* out,
                               Precision precision) {
  const Place place(shape);
  if (place.row >= shape.rows) return;
  Quad sum = splat(kNothing);
  for (int64_t slot = place.row * terms; slot < (place.row + 1) * terms; ++slot) {
    sum = fma(weights != nullptr ? weights[slot] : 1.0F, place.read(source, rows[slot]), sum);
  }
  place.write(rounded(sum, precision), out, place.row);
}

__global__ void add_rows_kernel(Quads shape, const float* source, const int32_t* targets,
                                const int32_t* offsets, const int32_t* sources, float* out) {
  const Place place(shape);
  if (place.row >= shape.rows) return;
  Quad sum{};
  for (int32_t j = offsets[place.row]; j < offsets[place.row + 1]; ++j) {
    sum = sum + place.read(source, sources[j]);
  }
  place.write(place.read(out, targets[place.row]) + sum, out, targets[place.row]);
}

}  // namespace

void CudaDevice::convert(const Tensor& from, const Tensor& to) {
  ZD_CHECK(from.size() == to.size() && from.dtype() != to.dtype());
  launch(convert_kernel, quad_each(to.size()), Elements(from), Elements(to), to.size());
}

void CudaDevice::add(const Tensor& a, float scale, const Tensor& b, const Tensor& out,
                     Precision precision) {
  launch(add_kernel, quad_each(out.size()), a.data(), scale, b.data(), out.data(), out.size(),
         precision);
}

void CudaDevice::copy_columns(const ColumnCopy& copy) {
  const Quads shape{copy.to.rows(), copy.width};
  launch(copy_columns_kernel, shape.grid(), shape, copy.from.data() + copy.from_column,
         copy.from.cols(), copy.to.data() + copy.to_column, copy.to.cols());
}

void CudaDevice::gated_activation(const GatedActivation& gated, const Tensor& y,
                                  Precision precision) {
  launch(gated_activation_kernel, quad_each(y.size()), {gated, y}, y.data(), precision);
}

void CudaDevice::gated_activation_backward(const GatedActivation& gated, const Tensor& dy,
                                           const Tensor& dg, const Tensor& dx) {
  const GatedView view(gated, dy);
  if (view.width == 1) {
    launch(gated_activation_backward_kernel, quad_each(dg.size()), view, dy.data(), dg.data(),
           dx.data());
  } else {
    launch(wide_gate_backward_kernel, team_each(dg.size()), view, dy.data(), dg.data(), dx.data());
  }
}

void CudaDevice::combine(const Combination& combination, const Tensor& out, Precision precision) {
  const Quads shape{out.rows(), out.cols()};
  std::optional<Array<int32_t>> uploaded;
  const int32_t* rows = combination.rows_on_device ? combination.rows.data()
                                                   : uploaded.emplace(combination.rows).data();
  launch(combine_kernel, shape.grid(), shape, combination.source.data(), rows,
         combination.weights.data(), combination.terms, out.data(), precision);
}

void CudaDevice::add_rows(const Tensor& source, const RowLists& lists, const Tensor& out) {
  const Quads shape{std::ssize(lists.targets), out.cols()};
  const Array<int32_t> targets(lists.targets);
  const Array<int32_t> offsets(lists.offsets);
  const Array<int32_t> sources(lists.sources);
  launch(add_rows_kernel, shape.grid(), shape, source.data(), targets.data(), offsets.data(),
         sources.data(), out.data());
}

}  // namespace zerodrift::gpu
