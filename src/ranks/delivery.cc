#include "ranks/delivery.h"

#include <algorithm>
#include <vector>

namespace zerodrift {

void Delivery::run(std::span<const ParameterId> ids, int rank, const RankLayout& layout,
                   const Parameters& parameters, Device& device, Courier& courier) const {
  std::vector<Parcel> sends;
  std::vector<Parcel> receives;
  std::vector<ParameterId> arriving;
  std::vector<Tensor> values;
  std::vector<int64_t> filled(layout.size());  // by receiver
  const auto flush = [&] {
    courier.exchange(sends, receives);
    if (!arriving.empty()) install(arriving, values);
    sends.clear();
    receives.clear();
    arriving.clear();
    values.clear();
    std::fill(filled.begin(), filled.end(), 0);
  };

  for (const ParameterId id : ids) {
    const int owner = layout.owner(id);
    const int64_t bytes = parameters[id].size() * int64_t{sizeof(float)};
    if (*std::max_element(filled.begin(), filled.end()) + bytes > kTransferBytes) flush();
    for (int receiver = 0; receiver < layout.size(); ++receiver) {
      if (!wants(receiver, id)) continue;
      filled[receiver] += bytes;
      if (rank == owner && receiver != owner) sends.push_back({receiver, source(id)});
      if (rank != receiver) continue;
      arriving.push_back(id);
      values.push_back(rank == owner ? source(id)
                                     : device.empty(parameters[id].rows, parameters[id].cols));
      if (rank != owner) receives.push_back({owner, values.back()});
    }
  }
  flush();
}

}  // namespace zerodrift
