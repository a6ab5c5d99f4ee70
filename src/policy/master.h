#pragma once

#include <memory>
#include <span>
#include <vector>

#include "policy/loader.h"

namespace zerodrift {

// The FP32 weights, and their digest. A parameter that has never been given a tensor stays in the
// model's files and takes no memory; adapters are always held. Not thread-safe.
class MasterWeights {
 public:
  MasterWeights(Device& device, const Model& model, const Path& folder);

  const Storage& storage() const { return storage_; }
  // What an update may change: the adapters if there are any, or else the whole model.
  const std::vector<StoredTensor>& editable() const;

  // Absent while the parameter is only in the files.
  const Tensor& held(ParameterId id) const { return tensors_[id]; }
  // The held tensor, or else a temporary one.
  Tensor value(ParameterId id) const;
  void hold(ParameterId id, Tensor tensor) { tensors_[id] = std::move(tensor); }

  // Nothing is known of a held parameter's values.
  StoredForm form(ParameterId id) const { return tensors_[id] ? StoredForm() : storage_.form(id); }
  // Reads these parameters from the files, and notes their digests.
  void load(std::span<const LoadTarget> targets, int threads);

  // Notes that these parameters now have these values.
  void rehash(std::span<const ParameterId> ids, std::span<const Tensor> values);
  // Over names, shapes and contents, in name order.
  Digest digest() const;
  // The digest that the model has without its adapters.
  Digest base_digest() const;
  Digest digest_of(ParameterId id) const { return digests_[id]; }
  void set_digest(ParameterId id, Digest digest) { digests_[id] = digest; }

  // From now on, a trained parameter that is not held here is written from `source`.
  void read_elsewhere(Storage::Source source) { elsewhere_ = std::move(source); }

  // Reads any parameter, wherever it is.
  Storage::Source source() const;
  // The storage's tensors with the values of `source`, and then those that are carried along.
  std::vector<TensorToWrite> to_write(const Storage::Source& source, bool bfloat16) const;
  // The whole model, with any adapters merged into it.
  void write(const Path& folder, bool bfloat16) const;
  void write_adapter(const Path& folder, bool bfloat16) const;

 private:
  void load_adapters();

  Device& device_;
  const Model& model_;
  TensorFiles files_;
  Storage storage_;
  std::vector<StoredTensor> adapter_tensors_;
  std::vector<Tensor> tensors_;
  std::vector<Digest> digests_;
  Storage::Source elsewhere_;
};

// The trained parameters, in name order: the order of every fold over a whole model.
std::vector<ParameterId> trained_in_name_order(const Parameters& parameters);

// Streams a parameter's worth of elements from files into `tensor`.
void read_tensor(Device& device, const Storage& storage, const TensorFiles& files, ParameterId id,
                 const Tensor& tensor);

}  // namespace zerodrift
