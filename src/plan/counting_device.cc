#include "plan/counting_device.h"

#include <algorithm>
#include <array>

namespace zerodrift {

Buffer CountingDevice::allocate(int64_t bytes) {
  use_.live += bytes;
  use_.peak = std::max(use_.peak, use_.live);
  most_buffers_ = std::max(most_buffers_, ++buffers_);
  return {&nowhere_, [this, bytes](std::byte*) {
            use_.live -= bytes;
            --buffers_;
          }};
}

std::string CountingDevice::name() const { return "counting"; }

void CountingDevice::route(const Routing& routing, Precision /*precision*/) {
  for (int64_t slot = 0; slot < std::ssize(routing.experts); ++slot) {
    routing.experts[slot] = static_cast<int32_t>(slot % routing.logits.cols());
  }
}

template <class Items, class Operands>
void CountingDevice::stage(const Items& items, const Operands& operands) {
  if (!stages_operands_) return;
  int64_t bytes = 0;
  for (const auto& item : items) {
    for (const Tensor& operand : operands(item)) bytes += staged_bytes(operand);
  }
  allocate(bytes);
}

void CountingDevice::linear(std::span<const Product> products, Precision /*precision*/) {
  stage(products, [](const Product& p) { return std::array{p.x}; });
}

void CountingDevice::grouped_linear(std::span<const GroupedProduct> products,
                                    const Tensor& /*offsets*/, Precision /*precision*/) {
  stage(products, [](const GroupedProduct& p) { return std::array{p.x}; });
}

void CountingDevice::linear_backward(std::span<const Product> products, bool /*onto*/) {
  stage(products, [](const Product& p) { return std::array{p.y}; });
}

void CountingDevice::weight_gradient(std::span<const WeightGradient> sums) {
  stage(sums, [](const WeightGradient& s) { return std::array{s.dy, s.dy ? s.x : Tensor()}; });
}

void CountingDevice::attend(const Attention& attention, Precision /*precision*/) {
  stage(std::array{attention.q},
        [&](const Tensor& x) { return std::array{x.reshaped(attention.cache.shape.head_dim)}; });
}

void CountingDevice::attend_backward(const Attention& attention, const AttentionGradients& grads) {
  stage(std::array{attention.q, grads.dy},
        [&](const Tensor& x) { return std::array{x.reshaped(attention.cache.shape.head_dim)}; });
}

// NOLINTBEGIN(readability-named-parameter)
void CountingDevice::convert(const Tensor&, const Tensor&) {}
int64_t CountingDevice::packed_bytes(int64_t, int64_t, WeightFormat) const { return {}; }
void CountingDevice::pack(std::span<const Packing>) {}
void CountingDevice::lookup(const Packed&, Indices, const Tensor&) {}
void CountingDevice::add(const Tensor&, float, const Tensor&, const Tensor&, Precision) {}
void CountingDevice::copy_columns(const ColumnCopy&) {}
void CountingDevice::rms_norm(const Norm&, const Tensor&, Precision) {}
void CountingDevice::rms_norm_backward(const Norm&, const Tensor&, const Tensor&, const Tensor&) {}
void CountingDevice::gated_activation(const GatedActivation&, const Tensor&, Precision) {}
void CountingDevice::gated_activation_backward(const GatedActivation&, const Tensor&, const Tensor&,
                                               const Tensor&) {}
void CountingDevice::rotate(const Rotation&, const Tensor&, const Tensor&, Precision) {}
void CountingDevice::remove_value_component(const ValueComponent&, const Tensor&, Precision) {}
void CountingDevice::remove_value_component_backward(const ValueComponent&, const Tensor&,
                                                     const Tensor&, const Tensor&) {}
void CountingDevice::store_kv(const Tensor&, const Tensor&, std::span<const KvSlot>,
                              const KvCache&) {}
void CountingDevice::add_sinks(const Sinks&, Precision) {}
void CountingDevice::sinks_backward(const Sinks&, const Tensor&, const Tensor&) {}
void CountingDevice::convolve(const Convolution&, const Tensor&, Precision) {}
void CountingDevice::convolve_backward(const Convolution&, const Tensor&, const Tensor&,
                                       const Tensor&) {}
void CountingDevice::decay(const Decay&, const Tensor&) {}
void CountingDevice::decay_backward(const Decay&, const Tensor&, const Tensor&, const Tensor&) {}
void CountingDevice::delta_rule(const DeltaRule&, const Tensor&, Precision) {}
void CountingDevice::delta_rule_backward(const DeltaRule&, const DeltaRuleGradients&) {}
void CountingDevice::rank_experts(const Tensor&, const Tensor&, const ExpertGroups&,
                                  const Tensor&) {}
void CountingDevice::route_backward(const Routing&, const Tensor&, const Tensor&) {}
void CountingDevice::softmax_mean(const Tensor&, const Tensor&, const Tensor&, const Tensor&) {}
void CountingDevice::combine(const Combination&, const Tensor&, Precision) {}
void CountingDevice::combine_backward(const Combination&, const Tensor&, const Tensor&,
                                      const Tensor&) {}
void CountingDevice::add_rows(const Tensor&, const RowLists&, const Tensor&) {}
void CountingDevice::sample(const Tensor&, const Filter&, std::span<const double>,
                            std::span<TokenScore>) {}
void CountingDevice::score(const Tensor&, const Filter&, Indices, std::span<TokenScore>) {}
void CountingDevice::score_backward(const Tensor&, const Filter&, std::span<const TokenScore>,
                                    std::span<const ScoreGradient>) {}
std::vector<Digest> CountingDevice::leaf_digests(std::span<const Tensor>) { return {}; }
std::vector<double> CountingDevice::leaf_squares(std::span<const Tensor>) { return {}; }
std::vector<double> CountingDevice::try_adamw(const AdamStep&, std::span<const AdamTensors>) {
  return {};
}
void CountingDevice::adamw(const AdamStep&, std::span<const AdamTensors>) {}
// NOLINTEND(readability-named-parameter)

}  // namespace zerodrift
