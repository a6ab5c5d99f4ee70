#pragma once

#include <list>
#include <optional>

#include "io/files.h"

namespace zerodrift {

// What transformers needs beside the weights and config.json. The files are held open, so a save
// has them even after their folder is gone, as a pruned checkpoint's is.
class CompanionFiles {
 public:
  explicit CompanionFiles(const Path& model_folder);

  // Takes the tokenizer from this folder instead, if it has one.
  void prefer_tokenizer(const Path& folder);
  void copy_to(const Path& folder) const;

 private:
  std::optional<File> generation_config_;
  std::list<File> tokenizer_;
};

}  // namespace zerodrift
