#include "policy/master.h"

#include <algorithm>
#include <numeric>

#include "model/adapter_config.h"
#include "model/adapter_files.h"

namespace zerodrift {
namespace {

std::vector<ParameterId> in_name_order(const Parameters& parameters) {
  std::vector<ParameterId> ids(parameters.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::sort(ids.begin(), ids.end(),
            [&](ParameterId a, ParameterId b) { return parameters[a].name < parameters[b].name; });
  return ids;
}

Digest fold_digests(const Model& model, const std::vector<Digest>& digests, bool with_adapters) {
  Hasher hasher;
  for (const ParameterId id : in_name_order(model.parameters())) {
    const Parameter& parameter = model.parameters()[id];
    if (parameter.adapter && !with_adapters) continue;
    hasher.add(parameter.name);
    hasher.add(parameter.rows);
    hasher.add(parameter.cols);
    hasher.add(std::as_bytes(std::span(&digests[id], 1)));
  }
  if (with_adapters && model.adapters()) {
    const float scale = model.adapters().spec().scale();
    hasher.add(std::as_bytes(std::span(&scale, 1)));
  }
  return hasher.finish();
}

}  // namespace

std::vector<ParameterId> trained_in_name_order(const Parameters& parameters) {
  std::vector<ParameterId> ids = in_name_order(parameters);
  std::erase_if(ids, [&](ParameterId id) { return !parameters[id].trained; });
  return ids;
}

void read_tensor(Device& device, const Storage& storage, const TensorFiles& files, ParameterId id,
                 const Tensor& tensor) {
  for_pieces(tensor.size(), [&](Range range, std::span<float> values) {
    storage.read(files, id, range.begin, values);
    device.upload(values, tensor.elements(range));
  });
}

MasterWeights::MasterWeights(Device& device, const Model& model, const Path& folder)
    : device_(device),
      model_(model),
      files_(folder, "model"),
      storage_(model, files_),
      adapter_tensors_(adapter_tensors(model)),
      tensors_(model.parameters().size()),
      digests_(model.parameters().size()) {
  if (model.adapters()) load_adapters();
}

void MasterWeights::load_adapters() {
  const AdapterSpec& spec = model_.adapters().spec();
  const auto keep = [&](ParameterId id, std::span<const float> values) {
    tensors_[id] = device_.from_host(values, model_.parameters()[id].cols);
  };
  if (!spec.folder.empty()) return read_adapter_weights(model_, spec.folder, keep);
  for (const ParameterId id : trained_in_name_order(model_.parameters())) {
    keep(id, initial_values(model_.parameters()[id], spec.seed));
  }
}

const std::vector<StoredTensor>& MasterWeights::editable() const {
  return model_.adapters() ? adapter_tensors_ : storage_.tensors();
}

Tensor MasterWeights::value(ParameterId id) const {
  if (tensors_[id]) return tensors_[id];
  const Parameter& parameter = model_.parameters()[id];
  Tensor tensor = device_.empty(parameter.rows, parameter.cols);
  read_tensor(device_, storage_, files_, id, tensor);
  return tensor;
}

void MasterWeights::load(std::span<const LoadTarget> targets, int threads) {
  const std::vector<Digest> digests =
      load_parameters(device_, model_, storage_, files_, targets, threads);
  for (size_t i = 0; i < targets.size(); ++i) digests_[targets[i].id] = digests[i];
}

void MasterWeights::rehash(std::span<const ParameterId> ids, std::span<const Tensor> values) {
  const std::vector<Digest> digests = device_.digests(values);
  for (size_t i = 0; i < ids.size(); ++i) digests_[ids[i]] = digests[i];
}

Digest MasterWeights::digest() const { return fold_digests(model_, digests_, true); }

Digest MasterWeights::base_digest() const { return fold_digests(model_, digests_, false); }

Storage::Source MasterWeights::source() const {
  return [this](ParameterId id, int64_t first, std::span<float> out) {
    if (tensors_[id]) {
      device_.download(tensors_[id].elements({first, first + std::ssize(out)}), out);
    } else if (elsewhere_ && model_.parameters()[id].trained) {
      elsewhere_(id, first, out);
    } else {
      storage_.read(files_, id, first, out);
    }
  };
}

std::vector<TensorToWrite> MasterWeights::to_write(const Storage::Source& source,
                                                   bool bfloat16) const {
  std::vector<TensorToWrite> tensors = storage_.to_write(source, bfloat16);
  for (TensorToWrite& carried : storage_.carried_tensors(files_, bfloat16))
    tensors.push_back(std::move(carried));
  return tensors;
}

void MasterWeights::write(const Path& folder, bool bfloat16) const {
  // Each tensor's writer copies its source, so they share this one.
  const Storage::Source merged = with_adapters_merged(model_, source());
  write_tensors(folder, "model", to_write(std::cref(merged), bfloat16));
}

void MasterWeights::write_adapter(const Path& folder, bool bfloat16) const {
  write_adapter_weights(model_, folder, source(), bfloat16);
  write_adapter_config(folder, model_, base_digest());
}

}  // namespace zerodrift
