// How a model's parameters lie in its safetensors files.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "model/encoded_tensor.h"
#include "model/model.h"
#include "model/stored_tensor.h"

namespace zerodrift {

// What is known of a parameter's values as long as no update changes them.
struct StoredForm {
  bool bfloat16 = false;  // each is a BF16 value
  Coding coding;          // if kernels can read them quantised
};

// Adapters are not part of it; see adapter_files.h.
class Storage {
 public:
  // The layout that a new model of this architecture is saved in.
  explicit Storage(const Model& model);
  // The layout of `files`. Throws InputError, naming it, for a missing, extra or misshapen tensor.
  Storage(const Model& model, const TensorFiles& files);

  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  StoredForm form(ParameterId id) const;

  // Reads a parameter's elements from `first` on, as they are after any `quantize_base`. Throws
  // InputError if one is not finite.
  void read(const TensorFiles& files, ParameterId id, int64_t first, std::span<float> out) const;
  // The same for whole rows of one whose form has a coding, which it also returns in that coding.
  QuantizedValues read_quantized(const TensorFiles& files, ParameterId id, int64_t first_row,
                                 std::span<float> out) const;

  using Source = ParameterSource;
  // With `bfloat16`, everything is narrowed but what the model keeps in FP32 in that mode.
  std::vector<TensorToWrite> to_write(const Source& source, bool bfloat16) const;
  // The tensors of `files` that the weight map carries along, byte for byte. A saved model has no
  // quantization_config, so those that are quantised are widened instead, like any other matrix.
  std::vector<TensorToWrite> carried_tensors(const TensorFiles& files, bool bfloat16) const;

 private:
  struct Place {
    size_t tensor = 0;
    ParameterView view;  // of the tensor as the files encode it
  };

  const EncodedTensor& tensor_of(ParameterId id) const { return in_files_[places_[id].tensor]; }
  // Whether `quantize_base` applies to the parameter.
  bool requantizes(ParameterId id) const;
  void read_stored(const TensorFiles& files, ParameterId id, int64_t first,
                   std::span<float> out) const;
  // The elements begin with a block of NF4.
  QuantizedValues quantize(const TensorFiles& files, ParameterId id, Range elements) const;

  void lay_out(const WeightMap& map);
  // Finds a tensor in the files, checks its shape, and appends it to `in_files_`.
  void locate(const TensorFiles& files, const WeightMap& map, const StoredTensor& tensor);
  // Throws InputError for a tensor that is no parameter's, unless the map explains it.
  void sort_other_tensors(const TensorFiles& files, const WeightMap& map);

  const Model* model_;
  std::vector<StoredTensor> tensors_;
  std::vector<EncodedTensor> in_files_;  // like `tensors_`; empty for a new model
  std::vector<EncodedTensor> carried_;
  std::vector<Place> places_;  // by ParameterId
};

// By ParameterId, for the model in `folder`. If its weights cannot be read, config.json's dtype and
// quantisation decide.
std::vector<StoredForm> stored_forms(const Model& model, const Path& folder);

// Writes config.json, with its dtype set and without quantisation.
void write_config(const Path& folder, const Model& model, bool bfloat16);

// Writes a model with seeded random weights.
void create_model(const Path& folder, const std::string& config_text, int64_t seed);

}  // namespace zerodrift
