#include "model/model.h"

#include <utility>

#include "io/json.h"
#include "model/arch/architectures.h"

namespace zerodrift {
namespace {

// transformers holds a layer's routed experts fused, in one module, whatever their files' layout.
std::string experts_module(const ModelSpec& spec) {
  for (const ExpertNames& names : spec.expert_names) {
    if (names.gate.ends_with(".gate_up_proj")) return names.gate.substr(0, names.gate.rfind('.'));
  }
  return "mlp.experts";
}

}  // namespace

Model::Model(std::string config_text, const std::string& source, const AdapterSpec& adapter)
    : config_text_(std::move(config_text)),
      spec_(read_architecture({parse_json(config_text_, source), source})),
      adapters_(adapter, experts_module(spec_)) {
  const Scope root(parameters_, adapter ? &adapters_ : nullptr);
  embedding_ = root.in("model").linear("embed_tokens", spec_.vocabulary, spec_.hidden).weight;
  network_ = spec_.build(spec_, root.in("model"));
  head_ = spec_.tied ? embedding_ : root.linear("lm_head", spec_.vocabulary, spec_.hidden).weight;
  if (!adapter) return;
  adapters_.check_targets();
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
  return model;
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

Tensor Model::rope_table(Device& device, int64_t positions) const {
  return device.from_host(spec_.rope.table(positions), 2 * std::ssize(spec_.rope.frequencies));
}

KvCache Model::empty_cache(Device& device, int64_t pages) const {
  return {device.empty(pages, spec_.heads.page_floats()), spec_.heads};
}

Heads Model::heads(const Pass& pass, int64_t index, const Var& h,
                   const LayerContext& context) const {
  const Rotation rotation{context.rope_table, context.rows.positions, spec_.heads.head_dim};
  return network_.blocks[index]->before_attention(pass, h, rotation);
}

Var Model::layer(const Pass& pass, int64_t index, const Var& h, const LayerContext& context) const {
  const Heads x = heads(pass, index, h, context);
  const Var y =
      attention(pass, x.q, x.k, x.v, context.rows, context.keys, spec_.layers[index].attention);
  return network_.blocks[index]->after_attention(pass, h, x, y, context.observer);
}

Var Model::logits(const Pass& pass, const Var& h) const {
  return linear(pass, network_.leave(pass, h), Linear{head_}, Precision::kFloat32);
}

void Model::store_keys(const Pass& pass, int64_t index, const Var& h,
                       const LayerContext& context) const {
  const Heads x = heads(pass, index, h, context);
  pass.device.store_kv(x.k.value, x.v.value, context.rows.slots, context.keys.cache);
}

}  // namespace zerodrift
