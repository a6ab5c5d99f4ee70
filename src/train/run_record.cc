#include "train/run_record.h"

#include <set>

#include "base/check.h"
#include "base/text.h"
#include "io/options_json.h"
#include "model/exported_config.h"
#include "train/run_folder.h"

namespace zerodrift {
namespace {

constexpr const char* kObservationLength = "max_observation_length";
constexpr const char* kAgentLength = "agent_max_model_len";

Json differing_keys(const Json& first, const Json& second, const std::string& prefix = "") {
  Json differing = Json::object();
  for (const Json* side : {&first, &second}) {
    for (const auto& item : side->items()) {
      const Json values =
          Json::array({first.value(item.key(), Json()), second.value(item.key(), Json())});
      if (values[0] != values[1]) differing[prefix + item.key()] = values;
    }
  }
  return differing;
}

// A run may be extended.
Json differing_options(const Options& first, const Options& second) {
  Json differing = differing_keys(result_options(first), result_options(second));
  for (const char* name : {"max_steps", "num_train_epochs"}) differing.erase(name);
  return differing;
}

std::string in_words(const Json& differing) {
  std::vector<std::string> changes;
  for (const auto& [name, values] : differing.items()) {
    changes.push_back(
        fmt::format("{} was {} and is now {}", name, json_line(values[0]), json_line(values[1])));
  }
  return format_list(changes);
}

void refuse_changes(const Json& differing, const char* what) {
  if (!differing.empty()) fail("{}: {}", what, in_words(differing));
}

}  // namespace

Json RunRecord::to_json() const {
  Json lengths = Json::array();
  for (const auto& [from_step, total_steps] : length.history()) {
    lengths.push_back({{"from_step", from_step}, {"total_steps", total_steps}});
  }
  Json json = {{"format_version", kFormatVersion},
               {"numerics_version", numerics_version},
               {"config", config},
               {"options", result_options(options)},
               {"model", model_folder.string()},
               {"initial_digest", initial_digest},
               {"dataset_digest", dataset_digest},
               {"data", data},
               {"longest_prompt", longest_prompt},
               {"lengths", lengths}};
  if (!options.stop_strings.empty()) json[kTokenTexts] = token_texts_to_json(options);
  if (!hooks.empty()) json["hooks"] = hooks;
  if (observation_length) json[kObservationLength] = *observation_length;
  if (agent_length) json[kAgentLength] = *agent_length;
  if (parent) {
    json["parent"] = {{"checkpoint", parent->checkpoint.string()},
                      {"step", parent->step},
                      {"weights_digest", parent->weights_digest},
                      {"optimizer_steps", parent->optimizer_steps}};
  }
  return json;
}

RunRecord RunRecord::from_json(const Json& json, const std::string& source) {
  check_format(json, source);
  try {
    std::vector<RunLength::Span> history;
    for (const Json& span : json.at("lengths")) {
      history.push_back({span.at("from_step"), span.at("total_steps")});
    }
    if (history.empty()) fail("{} is damaged: it has no lengths", source);
    Json values = json.at("options");
    if (json.contains(kTokenTexts)) values[kTokenTexts] = json[kTokenTexts];
    std::optional<Parent> parent;
    if (const Json from = json.value("parent", Json()); !from.is_null()) {
      parent = {from.at("checkpoint").get<std::string>(), from.at("step"),
                from.at("weights_digest"), from.at("optimizer_steps")};
    }
    const auto length_of = [&](const char* key) {
      return json.contains(key) ? std::optional(json[key].get<int64_t>()) : std::nullopt;
    };
    return {options_from_json(values),
            json.at("model").get<std::string>(),
            json.at("config").get<Json::object_t>(),
            json.at("initial_digest"),
            json.at("dataset_digest"),
            json.at("data").get<Json::object_t>(),
            json.at("longest_prompt"),
            RunLength(history),
            json.at("numerics_version"),
            json.value("hooks", std::map<std::string, std::string>()),
            parent,
            length_of(kObservationLength),
            length_of(kAgentLength)};
  } catch (const Json::exception& error) {
    fail("{} is damaged: {}", source, error.what());
  }
}

RunRecord RunRecord::read(const Path& run_folder) {
  const Path path = run_folder / kRecordFile;
  if (!std::filesystem::exists(path))
    fail("'{}' holds no run: it has no {}", run_folder.string(), kRecordFile);
  return from_json(read_json(path), path.string());
}

void RunRecord::write(const Path& run_folder) const {
  write_json(run_folder / kRecordFile, to_json());
}

void RunRecord::check_arithmetic(const Json& model_config) const {
  if (numerics_version != kNumericsVersion) {
    fail(
        "the run has numerics_version {}, but this zerodrift has {}; use the release that wrote it",
        numerics_version, kNumericsVersion);
  }
  // A checkpoint may stand in for the model, and its files are those of a saved model.
  const auto as_saved = [&](const Json& source) {
    Json saved = exported_config(source);
    auto eos = saved.value("eos_token_id", std::set<int64_t>());
    eos.insert(options.eos_token_ids.begin(), options.eos_token_ids.end());
    saved["eos_token_id"] = eos;
    return saved;
  };
  refuse_changes(differing_keys(as_saved(config), as_saved(model_config)),
                 "the model's config has changed since the run began");
}

void check_format(const Json& stored, const std::string& source) {
  if (!stored.contains("format_version")) fail("{} is damaged: it has no format_version", source);
  if (stored["format_version"] != kFormatVersion) {
    fail("{} has format_version {}, but this zerodrift has {}; use the release that wrote it",
         source, json_line(stored["format_version"]), kFormatVersion);
  }
}

Json defining_config(const Model& model) {
  Json config = Json::parse(model.config_text());
  for (const char* key : {"_name_or_path", "transformers_version", "use_cache"}) config.erase(key);
  set_dtype(config, Json());
  config["eos_token_id"] = std::set(model.spec().eos_tokens.begin(), model.spec().eos_tokens.end());
  return config;
}

Json differing_settings(const RunRecord& first, const RunRecord& second) {
  Json differing = differing_keys(result_options(first.options), result_options(second.options));
  differing.update(differing_keys(first.config, second.config, "config."));
  differing.update(differing_keys(first.data, second.data));
  differing.update(differing_keys(first.hooks, second.hooks));
  return differing;
}

std::string data_changes(const RunRecord& before, const RunRecord& after) {
  return in_words(differing_keys(before.data, after.data));
}

bool same_origin(const RunRecord& first, const RunRecord& second) {
  return first.initial_digest == second.initial_digest && first.config == second.config &&
         first.dataset_digest == second.dataset_digest && first.hooks == second.hooks &&
         differing_options(first.options, second.options).empty();
}

void check_same_run(const RunRecord& stored, const RunRecord& wanted,
                    const std::string& stored_digest) {
  refuse_changes(differing_options(stored.options, wanted.options),
                 "cannot resume, since options that define the result have changed");
  refuse_changes(differing_keys(stored.hooks, wanted.hooks), "cannot resume with other hooks");
  if (!stored.options.stop_strings.empty() &&
      stored.options.token_texts != wanted.options.token_texts) {
    fail("cannot resume: the tokenizer now spells stop_strings with other tokens");
  }
  if (stored.dataset_digest != wanted.dataset_digest) {
    const std::string changes = data_changes(stored, wanted);
    fail("cannot resume: the dataset, its tokenisation or the reward functions have changed{}{}",
         changes.empty() ? "" : "; ", changes);
  }
  // The checkpoint itself may stand in for the model, unless that is needed as the KL reference.
  const bool stands_in = wanted.initial_digest == stored_digest && wanted.options.beta == 0;
  if (wanted.initial_digest != stored.initial_digest && !stands_in) {
    fail("cannot resume: the run began from the model {} (digest {}), but {} has the digest {}",
         stored.model_folder.string(), stored.initial_digest, wanted.model_folder.string(),
         wanted.initial_digest);
  }
  stored.check_arithmetic(wanted.config);
  if (wanted.length.total() < stored.length.total()) {
    fail(
        "cannot resume: the run has {} steps and max_steps now gives {}; to leave early, use "
        "stop_after_steps",
        stored.length.total(), wanted.length.total());
  }
}

}  // namespace zerodrift
