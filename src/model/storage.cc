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

std::string head_name(const WeightMap& map) { return map.tensor_of({"lm_head.weight"}); }

bool is_stored(const TensorFiles& files, const Model& model, const std::string& name) {
  return EncodedTensor::is_in(files, name, model.spec().quantization);
}

// The name under which `files` hold a tensor. Like transformers, this finds it without the
// decoder's prefix, as a bare decoder is saved, and a tied embedding under the name of the head.
std::string name_in(const TensorFiles& files, const Model& model, const WeightMap& map,
                    const std::string& name) {
  if (is_stored(files, model, name) || !name.starts_with(map.decoder)) return name;
  if (std::string bare = name.substr(map.decoder.size()); is_stored(files, model, bare))
    return bare;
  const bool tied =
      model.spec().tied && name == map.tensor_of(model.parameters()[model.embedding()]);
  return tied && files.contains(head_name(map)) ? head_name(map) : name;
}

// The family's spelling under which most tensors are found. One expert stands for all.
const WeightMap& find_map(const Model& model, const TensorFiles& files) {
  const auto found = [&](const WeightMap& map) {
    return std::count_if(
        model.parameters().begin(), model.parameters().end(), [&](const Parameter& parameter) {
          return parameter.expert <= 0 && !parameter.adapter &&
                 is_stored(files, model, name_in(files, model, map, map.tensor_of(parameter)));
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

// What is in 4 bits already stays as it is.
bool is_requantized(const Model& model, const Parameter& parameter, Codebook in_files) {
  return model.quantizes_base() && parameter.is_projection() && in_files != Codebook::kE2m1;
}

// Given its form in the files.
StoredForm form_of(const Model& model, const Parameter& parameter, StoredForm form) {
  if (is_requantized(model, parameter, form.coding.codebook)) {
    form = {false, standard_nf4().coding(parameter.cols)};
  }
  if (!parameter.is_projection() || !form.coding.can_be_packed()) form.coding = {};
  return form;
}

// MXFP4 checkpoints quantise the routed experts, and the others every projection.
StoredForm likely_form(const Model& model, const Parameter& parameter, bool declares_bfloat16) {
  const Quantization& quantization = model.spec().quantization;
  const bool mxfp4 = quantization.codebook == Codebook::kE2m1;
  if (!quantization || (mxfp4 ? parameter.expert : parameter.layer) < 0) return {declares_bfloat16};
  return {mxfp4, quantization.coding(parameter.cols)};
}

// Keeps every `step`-th row.
template <class T>
void keep_rows(std::vector<T>& values, int64_t rows, int64_t width, int64_t step) {
  for (int64_t row = 1; step > 1 && row < rows; ++row) {
    std::copy_n(&values[row * step * width], width, &values[row * width]);
  }
  values.resize(rows * width);
}

}  // namespace

Storage::Storage(const Model& model) : model_(&model) { lay_out(model.spec().weight_maps.front()); }

Storage::Storage(const Model& model, const TensorFiles& files) : model_(&model) {
  const WeightMap& map = find_map(model, files);
  lay_out(map);
  for (const StoredTensor& tensor : tensors_) locate(files, map, tensor);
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

void Storage::locate(const TensorFiles& files, const WeightMap& map, const StoredTensor& tensor) {
  const EncodedTensor& found = in_files_.emplace_back(
      files, name_in(files, *model_, map, tensor.name), model_->spec().quantization);
  Shape shape = tensor.shape;
  // MXFP4's groups run along the inputs, so it stores interleaved experts without transposing them.
  const Parameter& first = model_->parameters()[tensor.parts.front().id];
  if (found.coding().codebook == Codebook::kE2m1 && first.is_matrix() && map.interleaves(first)) {
    std::swap(shape[1], shape[2]);
    for (ParameterView view : tensor.parts) {
      const int64_t turn = view.offset % view.row_stride;
      view.offset += turn * (view.cols - 1);
      view.row_stride *= view.cols;
      view.col_stride = 1;
      places_[view.id].view = view;
    }
  }
  check_shape(files, found.values(), found.shape(), shape, "config.json");
}

void Storage::sort_other_tensors(const TensorFiles& files, const WeightMap& map) {
  const std::string folder = files.folder().string();
  std::set<std::string> known;
  const auto note = [&](const EncodedTensor& tensor) {
    known.insert(tensor.values());
    known.insert(tensor.companions().begin(), tensor.companions().end());
  };
  std::ranges::for_each(in_files_, note);
  // In the order of their names, a tensor comes before its scales.
  for (const auto& [name, entry] : files.entries()) {
    if (known.contains(name)) continue;
    if (map.carries(name)) {
      note(carried_.emplace_back(files, name, model_->spec().quantization));
    } else if (map.derives(name)) {
      continue;
    } else if (name != head_name(map)) {
      fail("{}: the tensor {} is not part of the {} model that config.json describes", folder, name,
           model_->spec().type);
    } else if (const std::string& embedding = tensor_of(model_->embedding()).values();
               !same_tensor(files, name, files, embedding)) {
      fail("{}: tie_word_embeddings is true, but {} differs from {}", folder, name, embedding);
    }
  }
}

std::vector<TensorToWrite> Storage::carried_tensors(const TensorFiles& files, bool bfloat16) const {
  std::vector<TensorToWrite> tensors;
  for (const EncodedTensor& tensor : carried_) {
    TensorToWrite& saved = tensors.emplace_back(TensorToWrite{tensor.values(), tensor.shape()});
    if (!tensor.coding()) {
      saved.original = &files.entries().at(tensor.values());
      continue;
    }
    saved.bfloat16 = bfloat16;
    saved.produce = [&files, &tensor](const auto& emit) {
      for_pieces(element_count(tensor.shape()), [&](Range range, std::span<float> values) {
        tensor.read(files, range.begin, values);
        emit(values);
      });
    };
  }
  return tensors;
}

bool Storage::requantizes(ParameterId id) const {
  return is_requantized(*model_, model_->parameters()[id], tensor_of(id).coding().codebook);
}

StoredForm Storage::form(ParameterId id) const {
  const EncodedTensor& tensor = tensor_of(id);
  // Groups that run down the parameter's columns are of no use to a kernel.
  const Coding coding = places_[id].view.col_stride == 1 ? tensor.coding() : Coding();
  return form_of(*model_, model_->parameters()[id], {tensor.fits_bfloat16(), coding});
}

void Storage::read_stored(const TensorFiles& files, ParameterId id, int64_t first,
                          std::span<float> out) const {
  const EncodedTensor& tensor = tensor_of(id);
  places_[id].view.read(
      [&](int64_t from, std::span<float> values) { tensor.read(files, from, values); }, first, out);
  check_finite(files, tensor.values(), out);
}

QuantizedValues Storage::quantize(const TensorFiles& files, ParameterId id, Range elements) const {
  const Parameter& parameter = model_->parameters()[id];
  std::vector<float> blocks(std::min(round_up(elements.end, kNf4Block), parameter.size()) -
                            elements.begin);
  read_stored(files, id, elements.begin, blocks);
  return quantize_nf4(blocks, standard_nf4().coding(parameter.cols).group);
}

void Storage::read(const TensorFiles& files, ParameterId id, int64_t first,
                   std::span<float> out) const {
  if (!requantizes(id)) return read_stored(files, id, first, out);
  const int64_t start = first / kNf4Block * kNf4Block;
  quantize(files, id, {start, first + std::ssize(out)}).dequantize(first - start, out);
}

QuantizedValues Storage::read_quantized(const TensorFiles& files, ParameterId id, int64_t first_row,
                                        std::span<float> out) const {
  const ParameterView& view = places_[id].view;
  const int64_t rows = std::ssize(out) / view.cols;
  QuantizedValues values;
  if (requantizes(id)) {
    ZD_CHECK(first_row * view.cols % kNf4Block == 0);
    values = quantize(files, id, Range{0, std::ssize(out)}.shifted(first_row * view.cols));
  } else {
    const int64_t start = view.at(first_row, 0);
    values = tensor_of(id).read_quantized(files, {start, view.at(first_row + rows - 1, view.cols)});
    keep_rows(values.codes, rows, view.cols * values.coding.bits() / 8,
              view.row_stride / view.cols);
    keep_rows(values.scales, rows, view.cols / values.coding.group, view.row_stride / view.cols);
  }
  values.dequantize(0, out);
  check_finite(files, tensor_of(id).values(), out);
  return values;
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

std::vector<StoredForm> stored_forms(const Model& model, const Path& folder) {
  const Parameters& parameters = model.parameters();
  std::vector<StoredForm> forms(parameters.size());
  try {
    const TensorFiles files(folder, "model");
    const Storage storage(model, files);
    for (const StoredTensor& tensor : storage.tensors()) {
      for (const ParameterView& part : tensor.parts) forms[part.id] = storage.form(part.id);
    }
  } catch (const InputError&) {  // loading reports it; a plan needs no weights
    const bool declared = declares_bfloat16(Json::parse(model.config_text()));
    for (size_t id = 0; id < forms.size(); ++id) {
      if (parameters[id].adapter) continue;
      forms[id] = form_of(model, parameters[id], likely_form(model, parameters[id], declared));
    }
  }
  return forms;
}

void write_config(const Path& folder, const Model& model, bool bfloat16) {
  Json config = exported_config(Json::parse(model.config_text()));
  // transformers loads the weights in the dtype that the config names.
  set_dtype(config, bfloat16 ? "bfloat16" : "float32");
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
