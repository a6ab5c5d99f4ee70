// How a model's parameters lie in its safetensors files.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "model/model.h"
#include "model/stored_tensor.h"

namespace zerodrift {

// Adapters are not part of it; see adapter_files.h.
class Storage {
 public:
  // The layout that a new model of this architecture is saved in.
  explicit Storage(const Model& model);
  // The layout of `files`. Throws InputError, naming it, for a missing, extra or misshapen tensor.
  Storage(const Model& model, const TensorFiles& files);

  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  // The tensor of the files that holds the parameter.
  const std::string& name_of(ParameterId id) const { return names_in_files_[places_[id].tensor]; }

  // Reads a parameter's elements from `first` on. Throws InputError if one is not finite.
  void read(const TensorFiles& files, ParameterId id, int64_t first, std::span<float> out) const;

  using Source = ParameterSource;
  // With `bfloat16`, everything is narrowed but what the model keeps in FP32 in that mode.
  std::vector<TensorToWrite> to_write(const Source& source, bool bfloat16) const;
  // The tensors of `files` that the weight map carries along.
  std::vector<TensorToWrite> carried_tensors(const TensorFiles& files) const;

 private:
  struct Place {
    size_t tensor = 0;
    ParameterView view;
  };

  void lay_out(const WeightMap& map);
  // Throws InputError for a tensor that is no parameter's, unless the map explains it.
  void sort_other_tensors(const TensorFiles& files, const WeightMap& map);

  const Model* model_;
  std::vector<StoredTensor> tensors_;
  std::vector<std::string> names_in_files_;  // like `tensors_`; empty for a new model
  std::vector<std::string> carried_;
  std::vector<Place> places_;  // by ParameterId
};

// By ParameterId, whether the model in `folder` stores the parameter in BF16. If its weights cannot
// be read, config.json's dtype decides.
std::vector<bool> stored_in_bfloat16(const Model& model, const Path& folder);

// Writes config.json, with its dtype set.
void write_config(const Path& folder, const Model& model, bool bfloat16);

// Writes a model with seeded random weights.
void create_model(const Path& folder, const std::string& config_text, int64_t seed);

}  // namespace zerodrift
