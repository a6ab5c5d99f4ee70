#include "model/model.h"

#include <utility>

#include "io/json.h"
#include "model/arch/architectures.h"

namespace zerodrift {
namespace {

// transformers holds a layer's routed experts fused, in one module, whatever their files' layout.
std::string experts_module(const ModelSpec& spec) {
  for (const WeightMap& map : spec.weight_maps) {
    for (const WeightRule& rule : map.rules) {
      const std::string& tensor = rule.tensor;
      if (tensor.ends_with(".gate_up_proj")) return tensor.substr(0, tensor.rfind('.'));
    }
  }
  return "mlp.experts";
}

}  // namespace

Model::Model(const std::string& config_text, const std::string& source, const AdapterSpec& adapter)
    : Model(config_text, read_architecture({parse_json(config_text, source), source}), adapter) {}

Model::Model(std::string config_text, ModelSpec spec, const AdapterSpec& adapter)
    : config_text_(std::move(config_text)),
      spec_(std::move(spec)),
      adapters_(adapter, experts_module(spec_), spec_.peft.targets_reach_experts) {
  const Scope root(parameters_, adapter ? &adapters_ : nullptr);
  embedding_ = root.in("model").linear("embed_tokens", spec_.vocabulary, spec_.hidden).weight;
  network_ = spec_.build(spec_, root.in("model"));
  head_ = spec_.tied ? embedding_ : root.linear("lm_head", spec_.vocabulary, spec_.hidden).weight;
  if (spec_.quantization && !adapter) {
    spec_.notices.push_back(fmt::format(
        "The model's {} weights are widened as they are read. They are trained and saved "
        "unquantised.",
        spec_.quantization.name()));
  }
  if (!adapter) return;
  adapters_.check_targets();
  if (adapters_.passed_over_experts()) {
    spec_.notices.emplace_back(
        "As in PEFT, these lora_target_modules leave this architecture's routed experts frozen. "
        "To adapt them, add experts.gate_up_proj and experts.down_proj.");
  }
  if (adapters_.passed_over_recurrent_layers()) {
    spec_.notices.emplace_back(
        "These lora_target_modules adapt attention, but not the recurrent layers that stand in its "
        "place. To adapt those too, use all-linear, or add the projections of linear_attn.");
  }
  for (Parameter& parameter : parameters_) parameter.trained = parameter.adapter;
  lowest_trained_layer_ = parameters_[adapters_.all().front().a].layer;
}

Model Model::read(const Path& folder, const AdapterSpec& adapter) {
  if (!std::filesystem::is_directory(folder))
    fail("there is no model folder '{}'", folder.string());
  const Path config = folder / "config.json";
  Model model(read_file(config), config.string(), adapter);
  if (const Path path = folder / "generation_config.json"; std::filesystem::exists(path)) {
    const Json generation = read_json(path);
    for (const int64_t id : ConfigReader(generation, path.string()).integers("eos_token_id")) {
      model.spec_.eos_tokens.push_back(id);
    }
  }
  for (const int64_t id : std::set(model.spec_.eos_tokens.begin(), model.spec_.eos_tokens.end())) {
    if (id < model.spec_.vocabulary) continue;
    model.spec_.notices.push_back(fmt::format(
        "The model's eos_token_id {} is outside its {} tokens, so no completion can end on it.", id,
        model.spec_.vocabulary));
  }
  return model;
}

void Model::quantize_base(const std::optional<std::string>& format) {
  quantizes_base_ = format == "nf4" && !is_stored_in_nf4();
  if (format && is_stored_in_nf4()) {
    spec_.notices.emplace_back(
        "quantize_base has no effect: the model's files are NF4 already, and as in transformers "
        "they decide which matrices are quantised.");
  }
  if (quantizes_base_ && spec_.experts() > 0 && spec_.quantization.codebook != Codebook::kE2m1) {
    spec_.notices.emplace_back(
        "quantize_base quantises the routed experts too, which transformers' load_in_4bit leaves "
        "as they are. To train on exactly its weights, save its 4-bit model and train that.");
  }
}

std::vector<ParameterId> Model::trained_parameters() const {
  std::vector<ParameterId> ids;
  for (ParameterId id = 0; id < std::ssize(parameters_); ++id) {
    if (parameters_[id].trained) ids.push_back(id);
  }
  return ids;
}

std::vector<ParameterId> Model::parameters_of(int64_t stage) const {
  std::vector<ParameterId> ids;
  if (stage == layers() && spec_.tied) ids.push_back(embedding_);
  int64_t outside = kEntry;  // parameters are declared in the order of their use
  for (ParameterId id = 0; id < std::ssize(parameters_); ++id) {
    const int64_t layer = parameters_[id].layer;
    if (layer >= 0) outside = layers();
    if ((layer >= 0 ? layer : outside) == stage) ids.push_back(id);
  }
  return ids;
}

std::set<const RopeSpec*> Model::ropes() const {
  std::set<const RopeSpec*> distinct;
  for (const LayerSpec& layer : spec_.layers) {
    if (layer.rope() != nullptr) distinct.insert(layer.rope());
  }
  return distinct;
}

RopeTables Model::rope_tables(Device& device, int64_t positions) const {
  RopeTables tables;
  for (const RopeSpec* rope : ropes()) {
    tables[rope] = device.from_host(rope->table(positions), 2 * std::ssize(rope->frequencies));
  }
  return tables;
}

int64_t Model::rope_bytes(int64_t positions) const {
  int64_t floats = 0;
  for (const RopeSpec* rope : ropes()) floats += 2 * std::ssize(rope->frequencies);
  return positions * floats * size_of(DType::kFloat32);
}

Var Model::logits(const Pass& pass, const Var& h) const {
  Var logits = linear(pass, network_.leave(pass, h), Linear{head_}, Precision::kFloat32);
  if (spec_.logit_cap == 0) return logits;
  Pass unrounded = pass;
  unrounded.precision = Precision::kFloat32;
  return gated_activation(unrounded, {Activation::kTanh, spec_.logit_cap, 1 / spec_.logit_cap},
                          logits);
}

}  // namespace zerodrift
