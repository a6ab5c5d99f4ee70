#include "model/companion_files.h"

#include <array>
#include <vector>

#include "io/json.h"
#include "model/config_reader.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kNamedTemplates = "additional_chat_templates";
constexpr std::array kProcessorFiles = {"preprocessor_config.json", "processor_config.json",
                                        "video_preprocessor_config.json"};

// The paths, within `folder`, of the files that it has for a tokenizer.
std::vector<Path> tokenizer_files(const Path& folder) {
  constexpr std::array kNames = {
      "added_tokens.json",       "chat_template.jinja", "chat_template.json", "merges.txt",
      "special_tokens_map.json", "tekken.json",         "tokenizer.json",     "tokenizer.model",
      "tokenizer_config.json",   "vocab.json"};
  std::vector<Path> found;
  for (const char* name : kNames) {
    if (fs::exists(folder / name)) found.emplace_back(name);
  }
  if (!fs::is_directory(folder / kNamedTemplates)) return found;
  for (const auto& entry : fs::directory_iterator(folder / kNamedTemplates)) {
    if (entry.path().extension() == ".jinja")
      found.push_back(kNamedTemplates / entry.path().filename());
  }
  return found;
}

std::set<int64_t> eos_tokens_of(const Json& config, const std::string& source) {
  const std::vector<int64_t> ids = ConfigReader(config, source).integers("eos_token_id");
  return {ids.begin(), ids.end()};
}

}  // namespace

CompanionFiles::CompanionFiles(const Path& model_folder) {
  Json ids = Json::object();
  if (const Path path = model_folder / "config.json"; fs::exists(path)) {
    const Json config = read_json(path);
    // transformers prefers a wrapper's own ids to its text model's. The engine stops on both.
    for (const Json& part : {config.value("text_config", Json()), config}) {
      for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
        if (part.contains(key) && !part[key].is_null()) ids[key] = part[key];
      }
      eos_tokens_.merge(eos_tokens_of(ids, path.string()));
    }
  }
  token_ids_ = ids.dump();
  read_generation_config(model_folder);
  prefer_tokenizer(model_folder);
}

void CompanionFiles::read_generation_config(const Path& folder) {
  const Path path = folder / kGenerationConfig;
  if (!fs::exists(path)) return;
  const std::string text = read_file(path);
  eos_tokens_.merge(eos_tokens_of(parse_json(text, path.string()), path.string()));
  generation_config_ = text;
}

void CompanionFiles::prefer_tokenizer(const Path& folder) {
  for (const char* name : kProcessorFiles) {
    if (!fs::exists(folder / name)) continue;
    processor_.erase(name);
    processor_.try_emplace(name, folder / name, File::Mode::kRead);
  }
  if (!fs::exists(folder / "tokenizer.json") && !fs::exists(folder / "tokenizer_config.json"))
    return;
  tokenizer_.clear();
  for (const Path& name : tokenizer_files(folder)) {
    tokenizer_.try_emplace(name, folder / name, File::Mode::kRead);
  }
}

void CompanionFiles::prefer_adapter(const Path& folder) {
  read_generation_config(folder);
  prefer_tokenizer(folder);
}

void CompanionFiles::add_eos_tokens(std::span<const int64_t> ids) {
  eos_tokens_.insert(ids.begin(), ids.end());
}

// transformers stops on the ids in generation_config.json, or on config.json's if there is none.
std::optional<std::string> CompanionFiles::generation_config() const {
  Json config = Json::parse(generation_config_.value_or(token_ids_));
  if (eos_tokens_of(config, kGenerationConfig) == eos_tokens_) return generation_config_;
  config["eos_token_id"] = eos_tokens_;
  config.erase("_from_model_config");  // with it, transformers may go back to config.json's ids
  return json_text(config);
}

void CompanionFiles::copy_to(const Path& folder, bool replaces_model) const {
  if (const std::optional<std::string> text = generation_config()) {
    write_file(folder / kGenerationConfig, *text);
  } else if (replaces_model) {
    fs::remove(folder / kGenerationConfig);
  }
  for (const char* name : kProcessorFiles) {
    if (processor_.contains(name)) {
      copy_whole_file(processor_.at(name), folder / name);
    } else if (replaces_model) {
      fs::remove(folder / name);
    }
  }
  for (const auto& [name, file] : tokenizer_) {
    make_folder((folder / name).parent_path());
    copy_whole_file(file, folder / name);
  }
  if (tokenizer_.empty() && !replaces_model) return;
  for (const Path& name : tokenizer_files(folder)) {
    if (!tokenizer_.contains(name)) fs::remove(folder / name);
  }
}

}  // namespace zerodrift
