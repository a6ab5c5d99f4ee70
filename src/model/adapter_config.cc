#include "model/adapter_config.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>
#include <utility>

#include "io/json.h"
#include "model/adapter_files.h"
#include "model/config_reader.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigFile = "adapter_config.json";
// A file of its own, since PEFT warns of keys that it does not know.
constexpr const char* kBaseFile = "base_model.json";
constexpr const char* kFusedPattern = R"(.*\.gate_up_proj)";
constexpr double kDefaultAlpha = 32;

// Variants that add tensors are also caught by those; these would otherwise pass for plain LoRA.
void refuse_variants(const ConfigReader& config) {
  config.support_only("peft_type", {R"("LORA")"});
  config.support_only("bias", {R"("none")"});
  for (const char* key : {"use_dora", "use_qalora", "lora_bias", "fan_in_fan_out"}) {
    config.support_only(key, {"false"});
  }
  for (const char* key : {"modules_to_save", "layer_replication", "trainable_token_indices",
                          "alora_invocation_tokens"}) {
    config.support_only(key, {"[]"});
  }
  for (const std::string& key : config.keys()) {
    if (key.ends_with("_config") && key != "eva_config") config.support_only(key.c_str(), {"{}"});
  }
  // The other initialisations also rewrite the base's weights.
  config.support_only("init_lora_weights",
                      {"true", "false", R"("gaussian")", R"("eva")", R"("orthogonal")"});
}

Json fused_pattern(int64_t multiple, const Json& value) {
  return multiple == 1 ? Json::object() : Json{{kFusedPattern, value}};
}

void read_scale(const Json& json, const ConfigReader& config, AdapterSpec& spec) {
  spec.rank = config.size("r");
  spec.alpha = config.positive("lora_alpha");
  const bool stabilised = config.flag("use_rslora", false);
  const auto pattern = [&](const char* key) {
    return config.has(key) ? json[key] : Json::object();
  };
  spec.fused_multiple = pattern("rank_pattern").empty() || stabilised ? 1 : 2;
  if (pattern("rank_pattern") != fused_pattern(spec.fused_multiple, 2 * spec.rank) ||
      pattern("alpha_pattern") != fused_pattern(spec.fused_multiple, 2 * spec.alpha)) {
    config.refuse("rank_pattern and alpha_pattern are not supported; merge the adapter with PEFT");
  }
  if (stabilised) spec.alpha *= std::sqrt(static_cast<double>(spec.rank));
}

// How others can find the base: by hub id and revision if it lies in the hub's cache, under
// models--OWNER--NAME/snapshots/REVISION, and else by its folder.
std::pair<std::string, Json> public_name(const Path& base) {
  constexpr std::string_view kRepository = "models--";
  const Path snapshot = base.has_filename() ? base : base.parent_path();
  std::string name = snapshot.parent_path().parent_path().filename().string();
  if (snapshot.parent_path().filename() != "snapshots" || !name.starts_with(kRepository)) {
    return {base.string(), Json()};
  }
  name.erase(0, kRepository.size());
  if (const size_t at = name.find("--"); at != std::string::npos) name.replace(at, 2, "/");
  return {name, Json(snapshot.filename().string())};
}

// The folder of the base that an adapter names. A hub id is no folder: it stands for the cached
// copy that the adapter was trained from, unless the config has been pointed elsewhere since.
Path named_base(const Path& folder, const ConfigReader& config) {
  Path named = config.text("base_model_name_or_path");
  if (fs::is_directory(named) || !fs::exists(folder / kBaseFile)) return named;
  const Json json = read_json(folder / kBaseFile);
  const ConfigReader record(json, (folder / kBaseFile).string());
  if (!record.has("folder") || !config.has("revision")) return named;
  Path cached = record.text("folder");
  const auto [name, revision] = public_name(cached);
  return name == named && revision == config.text("revision") ? cached : named;
}

AdapterSpec stored_spec(const Path& folder, const Options& options) {
  const Json json = read_json(folder / kConfigFile);
  const ConfigReader config(json, (folder / kConfigFile).string());
  refuse_variants(config);
  AdapterSpec spec{.folder = fs::absolute(folder)};
  read_scale(json, config, spec);

  spec.base = options.base_model ? Path(*options.base_model) : named_base(folder, config);
  if (!fs::is_directory(spec.base)) {
    fail("the adapter {} needs its base, but there is no folder '{}'; set base_model",
         folder.string(), spec.base.string());
  }
  if (holds_adapter(spec.base)) {
    fail("the base of {} is {}, which holds an adapter and not a model", folder.string(),
         spec.base.string());
  }
  spec.base = fs::absolute(spec.base);

  const std::vector<std::string> tensors = config.texts("target_parameters");
  const bool down = std::any_of(tensors.begin(), tensors.end(), [](const std::string& name) {
    return names_module("down_proj", name);
  });
  spec.targets =
      adapted_modules(TensorFiles(folder, kAdapterWeights), down ? "down_proj" : "gate_up_proj");
  return spec;
}

std::vector<std::string> modules_of(const Model& model) {
  std::vector<std::string> modules;
  for (const Adapter& adapter : model.adapters().all()) modules.push_back(adapter.module);
  return modules;
}

// The options may repeat what a stored adapter is, but not change it.
void check_agreement(const Model& model, const Options& options) {
  const AdapterSpec& stored = model.adapters().spec();
  const auto check = [&](const char* name, const auto& given, auto own) {
    if (!given || *given == own) return;
    fail("{} is {}, but the adapter {} has {}; leave it unset", name, *given,
         stored.folder.string(), own);
  };
  check("lora_r", options.lora_r, stored.rank);
  check("lora_alpha", options.lora_alpha, stored.alpha);
  if (options.lora_target_modules.empty()) return;
  const AdapterSpec wanted{.rank = 1, .targets = options.lora_target_modules};
  if (modules_of(Model::read(stored.base, wanted)) != modules_of(model)) {
    fail("lora_target_modules names other projections than the adapter {} has; leave it unset",
         stored.folder.string());
  }
}

// What the adapter's base was read with. PEFT's adapters do not say.
std::optional<std::string> recorded_quantization(const Path& adapter) {
  const Path path = adapter / kBaseFile;
  if (!fs::exists(path)) return std::nullopt;
  const Json json = read_json(path);
  const ConfigReader record(json, path.string());
  record.support_only("quantize_base", {R"("nf4")"});
  return record.text("quantize_base", "none");
}

void check_quantization(const Path& adapter, const Model& model) {
  const char* own = model.quantizes_base() ? "nf4" : "none";
  if (const std::string recorded = recorded_quantization(adapter).value_or(own); recorded != own) {
    fail("quantize_base is {}, but the adapter {} was trained with {}", own, adapter.string(),
         recorded);
  }
}

// A module's name within its layer, if that names adapted modules only; or else its whole name.
std::string shortest_name(const Model& model, const std::string& module,
                          const std::vector<std::string>& unadapted) {
  const std::string end = module.substr(module.find('.', std::strlen("model.layers.")) + 1);
  const bool exact =
      std::none_of(unadapted.begin(), unadapted.end(),
                   [&](const std::string& other) { return names_module(end, other); });
  return exact ? end : peft_name(model, module);
}

}  // namespace

bool holds_adapter(const Path& folder) { return fs::exists(folder / kConfigFile); }

Model read_model(const Path& folder, const Options& options) {
  if (holds_adapter(folder)) {
    const AdapterSpec spec = stored_spec(folder, options);
    Model model = Model::read(spec.base, spec);
    check_agreement(model, options);
    const bool recorded = recorded_quantization(folder) == "nf4";
    model.quantize_base(recorded ? options.quantize_base.value_or("nf4") : options.quantize_base);
    check_quantization(folder, model);
    return model;
  }
  if (options.base_model) fail("base_model is set, but '{}' holds no adapter", folder.string());
  if (!options.lora_r && (options.lora_alpha || !options.lora_target_modules.empty())) {
    fail("{} is set, but there are no adapters without lora_r",
         options.lora_alpha ? "lora_alpha" : "lora_target_modules");
  }
  Model model = Model::read(folder, {.rank = options.lora_r.value_or(0),
                                     .alpha = options.lora_alpha.value_or(kDefaultAlpha),
                                     .targets = options.lora_target_modules,
                                     .base = fs::absolute(folder),
                                     .seed = options.seed});
  model.quantize_base(options.quantize_base);
  return model;
}

void write_adapter_config(const Path& folder, const Model& model, const Digest& base) {
  const AdapterSpec& spec = model.adapters().spec();
  std::vector<std::string> unadapted = model.adapters().candidates();
  for (const Adapter& adapter : model.adapters().all()) std::erase(unadapted, adapter.module);
  std::set<std::string> modules;
  std::set<std::string> tensors;
  for (const Adapter& adapter : model.adapters().all()) {
    (adapter.experts > 0 ? tensors : modules)
        .insert(shortest_name(model, adapter.module, unadapted));
  }
  const auto [base_name, revision] = public_name(spec.base);
  Json record = {{"weights_digest", base.hex()}};
  if (!revision.is_null()) record["folder"] = spec.base.string();
  if (model.quantizes_base()) record["quantize_base"] = "nf4";
  write_json(folder / kBaseFile, record);
  Json config = {{"peft_type", "LORA"},
                 {"task_type", "CAUSAL_LM"},
                 {"base_model_name_or_path", base_name},
                 {"revision", revision},
                 {"r", spec.rank},
                 {"lora_alpha", spec.alpha},
                 {"lora_dropout", 0.0},
                 {"bias", "none"},
                 {"target_modules", modules},
                 {"target_parameters", tensors.empty() ? Json() : Json(tensors)},
                 {"rank_pattern", fused_pattern(spec.fused_multiple, 2 * spec.rank)},
                 {"alpha_pattern", fused_pattern(spec.fused_multiple, 2 * spec.alpha)}};
  if (const std::string& lookalikes = model.spec().peft.lookalikes; !lookalikes.empty()) {
    config["exclude_modules"] = lookalikes;
  }
  write_json(folder / kConfigFile, config);
}

void check_adapter_base(const Path& folder, const Model& model, const Digest& base) {
  check_quantization(folder, model);
  const Path path = folder / kBaseFile;
  if (!fs::exists(path)) return;
  const Json json = read_json(path);
  if (const std::string recorded = ConfigReader(json, path.string()).text("weights_digest");
      recorded != base.hex()) {
    fail("the adapter {} was trained on a base with the digest {}, but {} has the digest {}",
         folder.string(), recorded, model.adapters().spec().base.string(), base.hex());
  }
}

}  // namespace zerodrift
