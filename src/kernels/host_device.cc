#include "kernels/host_device.h"

#include <numeric>

namespace zerodrift {

void HostDevice::route_and_sort(const Routing& routing, const SortedSlots& sorted,
                                Precision precision) {
  std::vector<int32_t> experts(routing.weights.size());
  Routing to_host = routing;
  to_host.experts = experts;
  route(to_host, precision);

  std::vector<int32_t> next(sorted.offsets.size());  // each expert's next sorted row
  for (const int32_t expert : experts) ++next[expert + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::ranges::copy(next, sorted.offsets.data<int32_t>());
  for (int64_t slot = 0; slot < std::ssize(experts); ++slot) {
    const int32_t row = next[experts[slot]]++;
    sorted.sorted_row.data<int32_t>()[slot] = row;
    sorted.token.data<int32_t>()[row] = static_cast<int32_t>(slot / routing.weights.cols());
  }
}

void HostDevice::grouped_linear(std::span<const GroupedProduct> products, const Tensor& offsets,
                                Precision precision) {
  std::vector<Product> by_expert;
  for (const auto& [x, weights, y, biases, adds] : products) {
    for (size_t e = 0; e < weights.size(); ++e) {
      const Range rows{offsets.data<int32_t>()[e], offsets.data<int32_t>()[e + 1]};
      if (rows.empty()) continue;
      by_expert.push_back(
          {x.slice(rows), weights[e], y.slice(rows), biases.empty() ? Tensor() : biases[e], adds});
    }
  }
  linear(by_expert, precision);
}

}  // namespace zerodrift
