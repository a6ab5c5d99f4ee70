#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "io/files.h"

namespace zerodrift {

// What transformers needs beside the weights and config.json. The files are held open, so a save
// has them even after their folder is gone, as a pruned checkpoint's is.
class CompanionFiles {
 public:
  explicit CompanionFiles(const Path& model_folder);

  // Takes the tokenizer from this folder instead, if it has one, and likewise the processor.
  void prefer_tokenizer(const Path& folder);
  // Takes whichever of the tokenizer and the generation config this adapter's folder has.
  void prefer_adapter(const Path& folder);
  // Saved models stop on these tokens too.
  void add_eos_tokens(std::span<const int64_t> ids);

  // Also removes the companion files that would override these. With `replaces_model`, the folder
  // held another model, and none of that one's companion files stays.
  void copy_to(const Path& folder, bool replaces_model) const;

 private:
  void read_generation_config(const Path& folder);
  // Absent if transformers finds all that it needs in config.json.
  std::optional<std::string> generation_config() const;

  std::string token_ids_;  // config.json's, as a JSON object
  std::optional<std::string> generation_config_;
  std::set<int64_t> eos_tokens_;
  std::map<Path, File> tokenizer_;  // by path within the folder
  // The settings for images and video, without which a multimodal model cannot be served.
  std::map<Path, File> processor_;
};

}  // namespace zerodrift
