#include "model/companion_files.h"

#include <array>

namespace zerodrift {

CompanionFiles::CompanionFiles(const Path& model_folder) {
  if (const Path path = model_folder / "generation_config.json"; std::filesystem::exists(path)) {
    generation_config_.emplace(path, File::Mode::kRead);
  }
  prefer_tokenizer(model_folder);
}

void CompanionFiles::prefer_tokenizer(const Path& folder) {
  constexpr std::array kNames = {
      "added_tokens.json", "chat_template.jinja",     "chat_template.json",
      "merges.txt",        "special_tokens_map.json", "tokenizer.json",
      "tokenizer.model",   "tokenizer_config.json",   "vocab.json"};
  const auto has = [&](const char* name) { return std::filesystem::exists(folder / name); };
  if (!has("tokenizer.json") && !has("tokenizer_config.json")) return;
  tokenizer_.clear();
  for (const char* name : kNames) {
    if (has(name)) tokenizer_.emplace_back(folder / name, File::Mode::kRead);
  }
}

void CompanionFiles::copy_to(const Path& folder) const {
  const auto copy = [&](const File& file) {
    copy_whole_file(file, folder / file.path().filename());
  };
  if (generation_config_) copy(*generation_config_);
  for (const File& file : tokenizer_) copy(file);
}

}  // namespace zerodrift
