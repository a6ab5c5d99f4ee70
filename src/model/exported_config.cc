#include "model/exported_config.h"

namespace zerodrift {
namespace {

constexpr const char* kTextConfig = "text_config";
constexpr const char* kTied = "tie_word_embeddings";

// Code in another repository is named as in "owner/name--module.Class".
bool names_own_code(const Json& auto_map) {
  return auto_map.is_object() && auto_map.dump().find("--") == std::string::npos;
}

void mend(Json& config) {
  if (!config.value("quantization_config", Json()).is_null()) config.erase("quantization_config");
  // Given both blocks, transformers drops rope_parameters whole, and looks for the theta in
  // rope_scaling and then at the top level.
  const Json parameters = config.value("rope_parameters", Json());
  if (!config.value("rope_scaling", Json()).empty() && parameters.is_object() &&
      !parameters.value("rope_theta", Json()).is_null()) {
    config["rope_theta"] = parameters["rope_theta"];
  }
}

void set_own_dtype(Json& config, const Json& dtype) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (dtype.is_null()) config.erase(key);
    if (config.contains(key)) config[key] = dtype;
  }
}

Json own_dtype(const Json& config) {
  return config.is_object() ? config.value("dtype", config.value("torch_dtype", Json())) : Json();
}

}  // namespace

Json exported_config(Json config) {
  mend(config);
  // A repository's own code is not saved, so the config must name one of transformers' classes.
  if (config.value("model_type", Json()) == "kimi_k2") config["model_type"] = "deepseek_v3";
  if (names_own_code(config.value("auto_map", Json()))) config.erase("auto_map");
  if (config.value(kTextConfig, Json()).is_object()) {
    mend(config[kTextConfig]);
    // transformers ties a wrapper's embeddings by the wrapper's own flag alone.
    const Json tied = config[kTextConfig].value(kTied, Json());
    if (config.value(kTied, Json()).is_null() && !tied.is_null()) config[kTied] = tied;
  }
  return config;
}

void set_dtype(Json& config, const Json& dtype) {
  set_own_dtype(config, dtype);
  for (const char* part : {kTextConfig, "vision_config"}) {
    if (config.value(part, Json()).is_object()) set_own_dtype(config[part], dtype);
  }
}

bool declares_bfloat16(const Json& config) {
  const Json own = own_dtype(config);
  return (own.is_null() ? own_dtype(config.value(kTextConfig, Json())) : own) == "bfloat16";
}

}  // namespace zerodrift
