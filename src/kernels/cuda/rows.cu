// The kernels that give a team one row or one head.
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/quad.h"
#include "kernels/cuda/team.h"

namespace zerodrift::gpu {
namespace {

// Calls visit(first, left) for each of this thread's quads of a row.
template <class Visit>
__device__ void for_quads(int64_t width, const Visit& visit) {
  for (int64_t i = 4 * lane_id(); i < width; i += 4 * kTeam) visit(i, width - i);
}

struct NormView {
  explicit NormView(const Norm& norm)
      : x(norm.x.data()),
        gain(norm.gain.data()),
        epsilon(norm.epsilon),
        gain_offset(norm.gain_from_one ? 1.0F : kNothing),
        fixed_gain(norm.fixed_gain),
        rows(norm.x.rows()),
        width(norm.x.cols()) {}

  __device__ float scale(const float* row) const {
    return scalar::inverse_rms(dot(row, row, width), width, epsilon);
  }
  __device__ Quad gained(const Quad& quad, int64_t i) const {
    return quad *
           (gain != nullptr ? splat(gain_offset) + load(gain + i, width - i) : splat(fixed_gain));
  }
  __device__ float gained(float value, int64_t i) const {
    return value * (gain != nullptr ? gain_offset + gain[i] : fixed_gain);
  }

  const float* x;
  const float* gain;
  float epsilon;
  float gain_offset;
  float fixed_gain;
  int64_t rows;
  int64_t width;
};

__global__ void rms_norm_kernel(NormView norm, float* y, Precision precision) {
  if (team_item_id() >= norm.rows) return;
  const int64_t start = team_item_id() * norm.width;
  const float* x = norm.x + start;
  const Quad scale = splat(norm.scale(x));
  for_quads(norm.width, [&](int64_t i, int64_t left) {
    store(rounded(norm.gained(load(x + i, left) * scale, i), precision), y + start + i, left);
  });
}

// With few rows, one team's reads of a long row would be the whole time. Here a block reads the
// row at once, and each of its teams then takes the same sum from shared memory.
constexpr Range kSharedRowWidths{256, 8193};

__global__ void few_rows_norm_kernel(NormView norm, float* y, Precision precision) {
  float* row = &shared_memory<float>();
  const int64_t start = block_id() * norm.width;
#pragma unroll 8
  for (int64_t i = thread_id(); i < norm.width; i += kBlockThreads) row[i] = norm.x[start + i];
  __syncthreads();
  const float scale = norm.scale(row);
#pragma unroll 8
  for (int64_t i = thread_id(); i < norm.width; i += kBlockThreads) {
    y[start + i] = scalar::rounded(norm.gained(row[i] * scale, i), precision);
  }
}

__global__ void rms_norm_backward_kernel(NormView norm, const float* dy, float* dx,
                                         float* gain_terms) {
  if (team_item_id() >= norm.rows) return;
  const int64_t start = team_item_id() * norm.width;
  const float* x = norm.x + start;
  const float* d = dy + start;
  const float scale = norm.scale(x);
  const double sum =
      row_sum(norm.width, [&](int64_t i) { return norm.gained(d[i], i) * (x[i] * scale); });
  const float mean = scalar::mean(sum, norm.width);
  for_quads(norm.width, [&](int64_t i, int64_t left) {
    const Quad unit = load(x + i, left) * splat(scale);
    const Quad incoming = load(d + i, left);
    store(splat(scale) * fma(-mean, unit, norm.gained(incoming, i)), dx + start + i, left);
    if (gain_terms != nullptr) store(incoming * unit, gain_terms + start + i, left);
  });
}

// A matrix as `count` heads of `width`, of which every `group` belong together.
struct Heads {
  int64_t count;
  int64_t width;
  int64_t group;
};

struct Angles {
  const float* table;
  const int32_t* positions;
  int64_t pairs;
  bool inverse;
};

// A group is a row.
__global__ void rotate_kernel(Heads heads, Angles angles, const float* x, float* y,
                              Precision precision) {
  const int64_t head = team_item_id();
  if (head >= heads.count) return;
  const int64_t pairs = angles.pairs;
  const float* row = angles.table + angles.positions[head / heads.group] * 2 * pairs;
  const float* in = x + head * heads.width;
  float* out = y + head * heads.width;
  for_quads(pairs, [&](int64_t c, int64_t left) {
    const Quad cos = load(row + c, left);
    const Quad sin =
        each([&](float s) { return angles.inverse ? -s : s; }, load(row + pairs + c, left));
    const auto turned = [&](const Quad& own, const Quad& cross) {
      const auto one = [](float a, float b, float other) { return std::fma(a, b, other); };
      return rounded(each(one, own, cos, cross), precision);
    };
    const Quad low = load(in + c, left);
    const Quad high = load(in + pairs + c, left);
    store(turned(low, each([](float v) { return -v; }, high * sin)), out + c, left);
    store(turned(high, low * sin), out + pairs + c, left);
  });
  for_quads(heads.width - 2 * pairs, [&](int64_t c, int64_t left) {
    store(load(in + 2 * pairs + c, left), out + 2 * pairs + c, left);
  });
}

// A group shares a value vector.
Heads heads_of(const ValueComponent& component) {
  return {component.y.size() / component.head_dim, component.head_dim,
          component.y.cols() / component.v.cols()};
}

__global__ void remove_value_component_kernel(Heads heads, const float* ys, const float* vs,
                                              float* z, Precision precision) {
  const auto [count, width, group] = heads;
  const int64_t head = team_item_id();
  if (head >= count) return;
  const float* y = ys + head * width;
  const float* v = vs + head / group * width;
  float* out = z + head * width;
  const float alpha = scalar::along(dot(y, v, width), dot(v, v, width));
  for_quads(width, [&](int64_t i, int64_t left) {
    store(rounded(fma(-alpha, load(v + i, left), load(y + i, left)), precision), out + i, left);
  });
}

// A team has a whole group, whose heads add to dv in order.
__global__ void remove_value_component_backward_kernel(Heads heads, const float* ys,
                                                       const float* vs, const float* dz, float* dy,
                                                       float* dvs) {
  const int64_t width = heads.width;
  const int64_t first = team_item_id() * heads.group;
  if (first >= heads.count) return;
  const float* v = vs + team_item_id() * width;
  float* dv = dvs + team_item_id() * width;
  const double squares = dot(v, v, width);
  for (int64_t head = first; head < first + heads.group; ++head) {
    const float* y = ys + head * width;
    const float* d = dz + head * width;
    const float alpha = scalar::along(dot(y, v, width), squares);
    const float beta = scalar::along(dot(d, v, width), squares);
    for_quads(width, [&](int64_t i, int64_t left) {
      const Quad value = load(v + i, left);
      const Quad incoming = load(d + i, left);
      store(fma(-beta, value, incoming), dy + head * width + i, left);
      const Quad term =
          fma(-alpha, incoming, splat(-beta) * fma(-2.0F * alpha, value, load(y + i, left)));
      store((head == first ? Quad{} : load(dv + i, left)) + term, dv + i, left);
    });
  }
}

// Here a head is a slot's row, and a group is a token's slots.
__global__ void combine_backward_kernel(Heads slots, const float* source, const int32_t* rows,
                                        const float* weights, const float* dout, float* dsource,
                                        float* dweights) {
  const int64_t slot = team_item_id();
  if (slot >= slots.count) return;
  const float* d = dout + slot / slots.group * slots.width;
  const int64_t start = rows[slot] * slots.width;
  const auto dweight = static_cast<float>(dot(d, source + start, slots.width));
  if (lane_id() == 0) dweights[slot] = dweight;
  const Quad weight = splat(weights[slot]);
  for_quads(slots.width, [&](int64_t i, int64_t left) {
    store(weight * load(d + i, left), dsource + start + i, left);
  });
}

}  // namespace

void CudaDevice::rms_norm(const Norm& norm, const Tensor& y, Precision precision) {
  if (y.rows() <= 8 * multiprocessors_ && y.cols() >= kSharedRowWidths.begin &&
      y.cols() < kSharedRowWidths.end) {
    return launch(few_rows_norm_kernel, {y.rows(), kBlockThreads, y.cols() * sizeof(float)},
                  NormView(norm), y.data(), precision);
  }
  launch(rms_norm_kernel, team_each(y.rows()), NormView(norm), y.data(), precision);
}

void CudaDevice::rms_norm_backward(const Norm& norm, const Tensor& dy, const Tensor& dx,
                                   const Tensor& gain_terms) {
  launch(rms_norm_backward_kernel, team_each(dy.rows()), NormView(norm), dy.data(), dx.data(),
         gain_terms.data());
}

void CudaDevice::rotate(const Rotation& rotation, const Tensor& x, const Tensor& y,
                        Precision precision) {
  const Heads heads{x.size() / rotation.head_dim, rotation.head_dim, x.cols() / rotation.head_dim};
  const Array<int32_t> positions(rotation.positions);
  launch(rotate_kernel, team_each(heads.count), heads,
         {rotation.table.data(), positions.data(), rotation.table.cols() / 2, rotation.inverse},
         x.data(), y.data(), precision);
}

void CudaDevice::remove_value_component(const ValueComponent& component, const Tensor& z,
                                        Precision precision) {
  const Heads heads = heads_of(component);
  launch(remove_value_component_kernel, team_each(heads.count), heads, component.y.data(),
         component.v.data(), z.data(), precision);
}

void CudaDevice::remove_value_component_backward(const ValueComponent& component, const Tensor& dz,
                                                 const Tensor& dy, const Tensor& dv) {
  const Heads heads = heads_of(component);
  launch(remove_value_component_backward_kernel, team_each(heads.count / heads.group), heads,
         component.y.data(), component.v.data(), dz.data(), dy.data(), dv.data());
}

void CudaDevice::combine_backward(const Combination& combination, const Tensor& dout,
                                  const Tensor& dsource, const Tensor& dweights) {
  const Heads slots{std::ssize(combination.rows), dout.cols(), combination.terms};
  const Array<int32_t> rows(combination.rows);
  launch(combine_backward_kernel, team_each(slots.count), slots, combination.source.data(),
         rows.data(), combination.weights.data(), dout.data(), dsource.data(), dweights.data());
}

}  // namespace zerodrift::gpu
