#include "policy/master.h"

#include <algorithm>
#include <numeric>

namespace zerodrift {
namespace {

std::vector<ParameterId> in_name_order(const Parameters& parameters) {
  std::vector<ParameterId> ids(parameters.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::sort(ids.begin(), ids.end(),
            [&](ParameterId a, ParameterId b) { return parameters[a].name < parameters[b].name; });
  return ids;
}

}  // namespace

std::vector<ParameterId> trained_in_name_order(const Parameters& parameters) {
  std::vector<ParameterId> ids = in_name_order(parameters);
  std::erase_if(ids, [&](ParameterId id) { return !parameters[id].trained; });
  return ids;
}

void read_tensor(Device& device, const Storage& storage, const TensorFiles& files, ParameterId id,
                 const Tensor& tensor) {
  std::vector<float> values;
  for (int64_t i = 0; i * Storage::kPiece < tensor.size(); ++i) {
    const Range range = piece(i, Storage::kPiece, tensor.size());
    values.resize(range.size());
    storage.read(files, id, range.begin, values);
    device.upload(values, tensor.elements(range));
  }
}

Master::Master(Device& device, const Model& model, const Path& folder)
    : device_(device),
      model_(model),
      files_(folder, "model"),
      storage_(model, files_),
      tensors_(model.parameters().size()),
      digests_(model.parameters().size()) {}

Tensor Master::value(ParameterId id) const {
  if (tensors_[id]) return tensors_[id];
  const Parameter& parameter = model_.parameters()[id];
  Tensor tensor = device_.empty(parameter.rows, parameter.cols);
  read_tensor(device_, storage_, files_, id, tensor);
  return tensor;
}

bool Master::fits_bfloat16(ParameterId id) const {
  return !tensors_[id] && files_.entries().at(storage_.name_of(id)).dtype == "BF16";
}

void Master::rehash(std::span<const ParameterId> ids, std::span<const Tensor> values) {
  const std::vector<Digest> leaves = device_.leaf_digests(values);
  int64_t first = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    const int64_t count = ceil_div(values[i].size(), kLeafSize);
    digests_[ids[i]] = Digest::of(std::as_bytes(std::span(leaves).subspan(first, count)));
    first += count;
  }
}

Digest Master::digest() const {
  Hasher hasher;
  for (const ParameterId id : in_name_order(model_.parameters())) {
    const Parameter& parameter = model_.parameters()[id];
    hasher.add(parameter.name);
    hasher.add(parameter.rows);
    hasher.add(parameter.cols);
    hasher.add(std::as_bytes(std::span(&digests_[id], 1)));
  }
  return hasher.finish();
}

void Master::write(const Path& folder, bool bfloat16) const {
  const auto source = [&](ParameterId id, int64_t first, std::span<float> out) {
    if (tensors_[id]) {
      device_.download(tensors_[id].elements({first, first + std::ssize(out)}), out);
    } else {
      storage_.read(files_, id, first, out);
    }
  };
  write_tensors(folder, "model", storage_.to_write(source, bfloat16));
}

}  // namespace zerodrift
