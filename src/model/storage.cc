#include "model/storage.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/random.h"
#include "base/text.h"
#include "io/json.h"
#include "model/exported_config.h"

namespace zerodrift {
namespace {

constexpr const char* kHeadName = "lm_head.weight";

// The name under which `files` hold a tensor. Like transformers, this finds it without the
// decoder's prefix, as a bare decoder is saved, and a tied embedding under the name of the head.
std::string name_in(const TensorFiles& files, const Model& model, const WeightMap& map,
                    const std::string& name) {
  if (files.contains(name) || !name.starts_with(map.decoder)) return name;
  if (std::string bare = name.substr(map.decoder.size()); files.contains(bare)) return bare;
  const bool tied =
      model.spec().tied && name == map.tensor_of(model.parameters()[model.embedding()]);
  return tied && files.contains(kHeadName) ? kHeadName : name;
}

// The family's spelling under which most tensors are found. One expert stands for all.
const WeightMap& find_map(const Model& model, const TensorFiles& files) {
  const auto found = [&](const WeightMap& map) {
    return std::count_if(
        model.parameters().begin(), model.parameters().end(), [&](const Parameter& parameter) {
          return parameter.expert <= 0 && !parameter.adapter &&
                 files.contains(name_in(files, model, map, map.tensor_of(parameter)));
        });
  };
  return *std::ranges::max_element(model.spec().weight_maps, {}, found);
}

// The tensor that holds the parameters `ids`, which are in the order of their experts.
StoredTensor lay_out_tensor(const std::string& name, const Parameters& parameters,
                            const std::vector<ParameterId>& ids, const WeightMap& map) {
  const Parameter& first = parameters[ids.front()];
  if (first.taps > 0) {
    const int64_t channels = first.size() / first.taps;
    return {
        name, {channels, 1, first.taps}, {{ids.front(), first.taps, channels, 0, 1, first.taps}}};
  }
  const bool stacked = map.stacks(first);
  const int64_t per_expert = stacked ? std::ssize(ids) / first.experts : 1;
  // A vector counts as a matrix with one input.
  const int64_t outputs = first.is_matrix() ? first.rows : first.cols;
  const int64_t inputs = first.size() / outputs;
  StoredTensor tensor{name, {per_expert * outputs}};
  const bool interleaved = map.interleaves(first);
  if (first.is_matrix()) {
    tensor.shape.insert(interleaved ? tensor.shape.begin() : tensor.shape.end(), inputs);
  }
  if (stacked) tensor.shape.insert(tensor.shape.begin(), first.experts);
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t turn = i % per_expert;
    tensor.parts.push_back(interleaved ? ParameterView{ids[i], outputs, inputs,
                                                       (i - turn) * first.size() + turn, per_expert,
                                                       per_expert * outputs}
                                       : ParameterView{ids[i], outputs, inputs, i * first.size()});
  }
  return tensor;
}

}  // namespace

Storage::Storage(const Model& model) : model_(&model) { lay_out(model.spec().weight_maps.front()); }

Storage::Storage(const Model& model, const TensorFiles& files) : model_(&model) {
  const WeightMap& map = find_map(model, files);
  lay_out(map);
  for (const StoredTensor& tensor : tensors_) {
    names_in_files_.push_back(name_in(files, model, map, tensor.name));
    StoredTensor{names_in_files_.back(), tensor.shape}.check_in(files, "config.json");
  }
  sort_other_tensors(files, map);
}

void Storage::lay_out(const WeightMap& map) {
  const Parameters& parameters = model_->parameters();
  std::map<std::string, std::vector<ParameterId>> parts_by_name;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    if (!parameters[id].adapter) parts_by_name[map.tensor_of(parameters[id])].push_back(id);
  }
  places_.resize(parameters.size());
  for (auto& [name, parts] : parts_by_name) {
    std::stable_sort(parts.begin(), parts.end(), [&](ParameterId a, ParameterId b) {
      return parameters[a].expert < parameters[b].expert;
    });
    tensors_.push_back(lay_out_tensor(name, parameters, parts, map));
    for (const ParameterView& view : tensors_.back().parts) {
      places_[view.id] = {tensors_.size() - 1, view};
    }
  }
}

void Storage::sort_other_tensors(const TensorFiles& files, const WeightMap& map) {
  const std::string folder = files.folder().string();
  const std::set<std::string> expected(names_in_files_.begin(), names_in_files_.end());
  for (const auto& [name, entry] : files.entries()) {
    if (expected.contains(name) || map.derives(name)) continue;
    if (map.carries(name)) {
      carried_.push_back(name);
    } else if (name != kHeadName) {
      fail("{}: the tensor {} is not part of the {} model that config.json describes", folder, name,
           model_->spec().type);
    } else if (const std::string& embedding = name_of(model_->embedding());
               !same_tensor(files, name, files, embedding)) {
      fail("{}: tie_word_embeddings is true, but {} differs from {}", folder, name, embedding);
    }
  }
}

std::vector<TensorToWrite> Storage::carried_tensors(const TensorFiles& files) const {
  std::vector<TensorToWrite> tensors;
  for (const std::string& name : carried_) {
    const TensorFiles::Entry& entry = files.entries().at(name);
    const auto produce = [&files, &name, &entry](const auto& emit) {
      for_pieces(element_count(entry.shape), [&](Range range, std::span<float> values) {
        files.read(name, range.begin, values);
        emit(values);
      });
    };
    tensors.push_back({name, entry.shape, entry.dtype == "BF16", produce});
  }
  return tensors;
}

void Storage::read(const TensorFiles& files, ParameterId id, int64_t first,
                   std::span<float> out) const {
  places_[id].view.read(files, name_of(id), first, out);
}

std::vector<TensorToWrite> Storage::to_write(const Source& source, bool bfloat16) const {
  const Parameters& parameters = model_->parameters();
  std::vector<TensorToWrite> tensors;
  for (const StoredTensor& tensor : tensors_) {
    const auto produce = [source, &tensor](const auto& emit) { tensor.stream(source, emit); };
    const bool narrowed = bfloat16 && parameters[tensor.parts.front().id].role == Role::kMatrix;
    tensors.push_back({tensor.name, tensor.shape, narrowed, produce});
  }
  return tensors;
}

std::vector<bool> stored_in_bfloat16(const Model& model, const Path& folder) {
  const Parameters& parameters = model.parameters();
  std::vector<bool> narrow(parameters.size());
  try {
    const TensorFiles files(folder, "model");
    const Storage storage(model, files);
    for (const StoredTensor& tensor : storage.tensors()) {
      for (const ParameterView& part : tensor.parts) {
        narrow[part.id] = files.entries().at(storage.name_of(part.id)).dtype == "BF16";
      }
    }
  } catch (const InputError&) {  // loading reports it; a plan needs no weights
    const Json config = Json::parse(model.config_text());
    const bool all = config.value("dtype", config.value("torch_dtype", Json())) == "bfloat16";
    for (size_t id = 0; id < narrow.size(); ++id) narrow[id] = all && !parameters[id].adapter;
  }
  return narrow;
}

void write_config(const Path& folder, const Model& model, bool bfloat16) {
  // transformers loads the weights in the dtype that the config names.
  Json config = exported_config(Json::parse(model.config_text()));
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = bfloat16 ? "bfloat16" : "float32";
  }
  write_json(folder / "config.json", config);
}

void create_model(const Path& folder, const std::string& config_text, int64_t seed) {
  const Model model(config_text, "the config");
  const Random random(seed, Purpose::kInitialisation);
  const auto initialise = [&](ParameterId id, int64_t first, std::span<float> out) {
    const Parameter& parameter = model.parameters()[id];
    if (parameter.starts_at_zero) {
      std::ranges::fill(out, 0.0F);
    } else if (parameter.is_matrix() || parameter.taps > 0) {
      random.normal(id, first, model.spec().initial_deviation, out);
    } else {
      std::ranges::fill(out, parameter.role == Role::kGain ? 1.0F : 0.0F);
    }
  };
  make_folder(folder);
  write_tensors(folder, "model", Storage(model).to_write(initialise, false));
  write_config(folder, model, false);
}

}  // namespace zerodrift
