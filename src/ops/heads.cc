#include "ops/heads.h"

#include <algorithm>
#include <numeric>

namespace zerodrift {
namespace {

// How heads are cut.
struct HeadParts {
  std::vector<int64_t> widths;
  int64_t heads = 0;

  int64_t head_width() const { return std::accumulate(widths.begin(), widths.end(), int64_t{0}); }

  std::vector<Tensor> split(Device& device, const Tensor& whole) const {
    std::vector<Tensor> parts;
    int64_t column = 0;
    for (const int64_t width : widths) {
      parts.push_back(device.empty(whole.rows(), heads * width));
      device.copy_columns(
          {whole.reshaped(head_width()), column, parts.back().reshaped(width), 0, width});
      column += width;
    }
    return parts;
  }

  // An absent part is zeros.
  Tensor join(Device& device, const std::vector<Tensor>& parts, int64_t rows) const {
    Tensor whole = device.empty(rows, heads * head_width());
    if (std::ranges::any_of(parts, [](const Tensor& part) { return !part; })) device.clear(whole);
    int64_t column = 0;
    for (size_t i = 0; i < parts.size(); column += widths[i++]) {
      if (!parts[i]) continue;
      device.copy_columns(
          {parts[i].reshaped(widths[i]), 0, whole.reshaped(head_width()), column, widths[i]});
    }
    return whole;
  }
};

// 0, 1, 2, ... up to `count`, each `copies` times.
std::vector<int32_t> repeated_indices(int64_t count, int64_t copies) {
  std::vector<int32_t> indices(count * copies);
  for (int64_t i = 0; i < std::ssize(indices); ++i) indices[i] = static_cast<int32_t>(i / copies);
  return indices;
}

}  // namespace

std::vector<Var> split_heads(const Pass& pass, const Var& x, const std::vector<int64_t>& widths) {
  HeadParts cut{widths};
  cut.heads = x.value.cols() / cut.head_width();
  std::vector<Var> parts;
  std::vector<GradientSlot> slots;
  for (Tensor& part : cut.split(pass.device, x.value)) {
    parts.push_back(pass.track(std::move(part), x.precision));
    slots.push_back(parts.back().gradient);
  }
  if (pass.tape == nullptr) return parts;
  pass.tape->record([pass, cut, slots, rows = x.value.rows(), slot = x.gradient] {
    std::vector<Tensor> dparts;
    dparts.reserve(slots.size());
    for (const GradientSlot& part : slots) dparts.push_back(std::exchange(*part, Tensor()));
    pass.add_gradient(slot, cut.join(pass.device, dparts, rows));
  });
  return parts;
}

Var join_heads(const Pass& pass, const std::vector<Var>& parts, int64_t heads) {
  HeadParts cut{.heads = heads};
  std::vector<Tensor> values;
  std::vector<GradientSlot> slots;
  Precision precision = Precision::kBfloat16;
  for (const Var& part : parts) {
    cut.widths.push_back(part.value.cols() / heads);
    values.push_back(part.value);
    slots.push_back(part.gradient);
    if (part.precision == Precision::kFloat32) precision = part.precision;
  }
  Var y = pass.track(cut.join(pass.device, values, values.front().rows()), precision);
  pass.on_backward(y, [cut, slots](const Pass& p, const Tensor& dy) {
    std::vector<Tensor> dparts = cut.split(p.device, dy);
    for (size_t i = 0; i < slots.size(); ++i) p.add_gradient(slots[i], std::move(dparts[i]));
  });
  return y;
}

Var repeat_heads(const Pass& pass, const Var& x, int64_t heads, int64_t copies) {
  if (copies == 1) return x;
  const int64_t width = x.value.cols() / heads;
  const auto repeat = [&device = pass.device, heads, copies, width](const Tensor& once) {
    Tensor out = device.empty(once.rows(), copies * once.cols());
    device.combine({once.reshaped(width), repeated_indices(once.rows() * heads, copies)},
                   out.reshaped(width), Precision::kFloat32);
    return out;
  };
  Var y = pass.track(repeat(x.value), x.precision);
  if (pass.tape == nullptr) return y;
  pass.on_backward(y, [copies, width, slot = x.gradient](const Pass& p, const Tensor& dy) {
    Tensor dx = p.device.empty(dy.rows(), dy.cols() / copies);
    p.device.combine({dy.reshaped(width), repeated_indices(dy.size() / width, 1), copies},
                     dx.reshaped(width), Precision::kFloat32);
    p.add_gradient(slot, std::move(dx));
  });
  return y;
}

Var resize_heads(const Pass& pass, const Var& x, int64_t heads, int64_t width) {
  const int64_t old_width = x.value.cols() / heads;
  if (width == old_width) return x;
  if (width < old_width) return split_heads(pass, x, {width, old_width - width}).front();
  const Tensor zeros = pass.device.zeros(x.value.rows(), heads * (width - old_width));
  return join_heads(pass, {x, pass.track(zeros, x.precision)}, heads);
}

}  // namespace zerodrift
